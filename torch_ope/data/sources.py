"""From what users pass as `data` to one checked log: read, assembled, repaired and joined."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_ope.data import formats
from torch_ope.data.arrays import holds_arrays, open_arrays, open_npy
from torch_ope.data.columns import checked_columns
from torch_ope.data.environment import Environment
from torch_ope.data.formats import named_arrays
from torch_ope.data.joining import are_copies, joined, shaped_like
from torch_ope.data.recording import assembled
from torch_ope.data.repairs import Origin, repaired
from torch_ope.data.repairs.duplicates import without_repeated_episodes
from torch_ope.data.streaming import STREAMED
from torch_ope.data.transitions import Doubt, Transitions
from torch_ope.errors import InputError, reading
from torch_ope.limits import memory
from torch_ope.options.logs import LogOptions
from torch_ope.options.signatures import takes

if TYPE_CHECKING:
    from torch_ope.data.tables.codebook import Codebook

LogLike = Any
"""A path, a Minari id, `Transitions`, a mapping of arrays, a data frame, a Minari dataset, a replay buffer,
or a list of those."""

_STARTS_DRAWN = 1024


def read_columns(
    data: Any, options: LogOptions, codebook: Codebook | None = None, skip_unknown: bool = False
) -> dict[str, Any]:
    """The arrays of a file or a table of states by role, whether or not they make a log.

    A table is encoded by a log's `codebook`. With `skip_unknown`, rows that it cannot encode are left out.
    """
    if not isinstance(data, Path) or not holds_arrays(data):
        from torch_ope.data.tables.roles import state_columns

        source = str(data) if isinstance(data, Path) else "table"
        return checked_columns(state_columns(data, options.columns, codebook, skip_unknown, source), source)
    with open_arrays(data) as stored:
        for name in ("arr_0", "start_observations"):
            if name in stored:
                return checked_columns({"observations": stored[name]}, str(data))
        return checked_columns(named_arrays.by_role(stored, None, str(data)), str(data))


def _one_log(data: LogLike, options: LogOptions, environment: Environment | None) -> Transitions:
    env_limit = None if environment is None else environment.time_limit or 0
    doubts: tuple[Doubt, ...] = ()
    if isinstance(data, Transitions):
        log, origin = data, Origin(real_successors=True)
    else:
        path = Path(data).expanduser() if isinstance(data, str | PathLike) else None
        with reading(path, "a log", folder=True) if path else nullcontext():
            recording, source = formats.read(path or data, options, str(path) if path else None)
        limit = env_limit if options.time_limit is None else options.time_limit
        log, origin = assembled(recording, source, options, limit, getattr(options, "horizon", None))
        doubts = recording.doubts
    if log.spaces and log.spaces.env:
        # Only a recorder that ran the environment knows its id.
        origin = origin._replace(trusted=True)
    log = repaired(log, origin, options, env_limit)
    return log.noting(doubts=(*(log.doubts or ()), *doubts))


def _stored_starts(data: Any, log: Transitions, options: LogOptions) -> Any:
    """The states in an array, a table or a file, or those that another log's episodes start in."""
    if not isinstance(data, Path) and not hasattr(data, "columns"):
        return data
    if isinstance(data, Path) and data.suffix.lower() == ".npy":
        return open_npy(data)
    names = (options.columns or {}).get("observations")
    with reading(data, "start states") if isinstance(data, Path) else nullcontext():
        arrays = read_columns(data, LogOptions(columns=names and {"observations": names}), log.codebook)
    if "rewards" not in arrays:
        if "observations" not in arrays:
            raise InputError("--starts", "it has no observations", "Name its columns as the log's")
        return arrays["observations"]
    # Another table is laid out as the log's is.
    is_table = log.codebook and not (isinstance(data, Path) and holds_arrays(data))
    other = load_log(data, options.time_limit, columns=options.columns) if is_table else load_log(data)
    if log.codebook and log.codebook.encoded_names and other.codebook:
        return log.codebook.encode(other.codebook.decode(other.starts), other.source)
    return other.starts


def _starts(log: Transitions, options: LogOptions, environment: Environment | None, seed: int) -> Transitions:
    given, origin = options.starts, "those given"
    if isinstance(given, str) and given == "env":
        if environment is None:
            environment = Environment.of_log(log, "--starts")
        given, origin = (
            environment.starts(_STARTS_DRAWN, seed),
            f"{_STARTS_DRAWN:,} resets of {environment.id}",
        )
    else:
        if isinstance(given, str | PathLike):
            given = Path(given).expanduser()
            origin = f"those of {given}"
        given = _stored_starts(given, log, options)
    starts = checked_columns({"start_observations": given}, "--starts")["start_observations"]
    if starts[0].squeeze().shape == log.observations[0].squeeze().shape:
        starts = shaped_like(starts, log.observations[:1])
    return replace(log, start_observations=starts, notes=(*log.notes, f"the start states are {origin}"))


def read_log(
    data: LogLike, options: LogOptions, environment: Environment | None, seed: int = 0
) -> Transitions:
    """The log that a job works on. `environment` supplies a time limit, and start states if asked."""
    entries = list(data) if isinstance(data, list | tuple) else [data]
    if not entries:
        raise InputError("--data", "no log was given", "Name a file")
    logs = [_one_log(entry, options, environment) for entry in entries]
    if options.repeats == "auto":
        logs = [log for i, log in enumerate(logs) if not any(are_copies(log, other) for other in logs[:i])]
    log = logs[0] if len(logs) == 1 else joined(logs)
    if copies := len(entries) - len(logs):
        log = log.noting(notes=(*log.notes, f"{copies:,} logs were dropped as copies of others"))
    if options.gives_starts:
        log = _starts(log, options, environment, seed)
    return without_repeated_episodes(log) if options.repeats == "auto" else log


@dataclass(frozen=True)
class _Source:
    path: LogLike


@dataclass(frozen=True)
class LoadArguments(LogOptions, _Source):
    """Those of `load_log`."""

    time_limit: int | None = None


@takes(LoadArguments)
def load_log(given: LoadArguments) -> Transitions:
    """Read a log in any format, or a list of them as one. Nothing in it is run.

    Observations stay on disk only if they would fill half of the memory.
    """
    path, settings = given.path, given.only(LogOptions)
    if settings.actions != "auto":
        raise InputError("actions", "it depends on the policies' bounds", "Pass it to evaluate or train")
    log = read_log(path, settings, None if settings.env is None else Environment(settings.env))
    if 2 * log.observations.nbytes > memory() // 2:
        return log
    return log.noting(**{name: np.asarray(getattr(log, name)) for name in STREAMED})
