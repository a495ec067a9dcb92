"""From what users pass as `data` to one checked log. A file's format is told by its first bytes."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.data import d4rl, replay_buffer, streaming
from torch_ope.data.arrays import npy_files, open_hdf5, open_npy, open_npz
from torch_ope.data.d3rlpy_log import is_d3rlpy, read_d3rlpy
from torch_ope.data.environment import Environment
from torch_ope.data.minari_log import find_minari, read_minari
from torch_ope.data.recording import Recording, assembled
from torch_ope.data.repairs import Origin, repaired
from torch_ope.data.repairs.duplicates import without_repeated_episodes
from torch_ope.data.transitions import COLUMNS, STREAMED, Doubt, Transitions, as_columns, checked_columns
from torch_ope.errors import InputError, reading
from torch_ope.limits import Budget, memory
from torch_ope.observations import Array, thinned
from torch_ope.options.logs import LogOptions

LogLike = Any
"""A path, a Minari id, `Transitions`, a mapping of arrays, a data frame, a Minari dataset, a replay buffer,
or a list of those."""

_SIGNATURES = {b"PK\x03\x04": "npz", b"\x89HDF": "HDF5", b"PAR1": "Parquet", b"\x80": "pickle"}
_SUFFIXES = {".npz": "npz", ".hdf5": "HDF5", ".h5": "HDF5", ".parquet": "Parquet", ".pkl": "pickle"}
_SUFFIXES |= dict.fromkeys((".csv", ".tsv", ".txt"), "CSV")
_STARTS_DRAWN = 1024


def _format(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4)
    found = next((kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)), None)
    if found is None and path.suffix.lower() not in _SUFFIXES:
        remedy = f"Give a Minari dataset, or a file of {', '.join(_SUFFIXES)}"
        raise InputError(path, "this is not a log's format", remedy)
    return found or _SUFFIXES[path.suffix.lower()]


def _table(kind: str, table: Any, options: LogOptions) -> tuple[dict[str, Any], tuple[str, ...]]:
    # Arrow is loaded only where there is a table.
    from torch_ope.data import tables

    if kind == "table":
        return tables.from_frame(table, options.columns, kind)
    return (tables.from_csv if kind == "CSV" else tables.from_parquet)(table, options.columns)


def read_columns(path: Path, options: LogOptions) -> dict[str, Any]:
    """The arrays of a table, an `.npz` or an HDF5 file by role, whether or not they make a log."""
    kind = _format(path)
    if kind in ("CSV", "Parquet"):
        return _table(kind, path, options)[0]
    with (open_npz if kind == "npz" else open_hdf5)(path) as stored:
        if "start_observations" in stored or "arr_0" in stored:
            name = "arr_0" if "arr_0" in stored else "start_observations"
            return checked_columns({"observations": stored[name]}, str(path))
        return checked_columns(d4rl.by_role(stored, None, str(path)), str(path))


def _named(stored: Mapping[str, Any], source: str, kind: str, options: LogOptions) -> Recording:
    if is_d3rlpy(stored):
        return read_d3rlpy(stored, source)
    own, spaces = "torch_ope_format" in stored, d4rl.own_spaces(stored, source)
    arrays = d4rl.by_role(stored, None if own else options.columns, source)
    notes = () if own else (f"named arrays in {kind}",)
    return Recording(arrays, notes, spaces, stored.get("start_observations"), real_successors=own)


def _read_path(path: Path, options: LogOptions) -> tuple[Recording, str]:
    if (folder := find_minari(path)) is not None:
        return read_minari(folder), str(folder.parent)
    if path.is_dir() and (files := npy_files(path)):
        return _named({file.stem: open_npy(file) for file in files}, str(path), ".npy files", options), str(
            path
        )
    with reading(path, "a log"):
        kind = _format(path)
        if kind == "pickle":
            return replay_buffer.read_buffer(path, options), str(path)
        if kind in ("CSV", "Parquet"):
            arrays, notes = _table(kind, path, options)
            return Recording(arrays, (f"{kind} table", *notes)), str(path)
        with open_npz(path) if kind == "npz" else open_hdf5(path, streaming.LARGEST_HELD) as stored:
            found = _named(stored, str(path), kind, options)
            return replace(
                found, arrays={k: as_columns({k: v}, str(path))[k] for k, v in found.arrays.items()}
            ), str(path)


def _read(data: LogLike, options: LogOptions) -> tuple[Recording, str]:
    if isinstance(data, str | PathLike):
        return _read_path(Path(data).expanduser(), options)
    if isinstance(data, Mapping):
        return _named(data, "arrays", "memory", options), "arrays"
    if hasattr(data, "columns"):
        arrays, notes = _table("table", data, options)
        return Recording(arrays, ("table in memory", *notes)), "table"
    if hasattr(data, "episode_indices"):
        return read_minari(data.storage.data_path, data.episode_indices), str(data.storage.data_path.parent)
    if hasattr(data, "dones") and hasattr(data, "pos"):
        return replay_buffer.from_buffer(data, "replay buffer", options), "replay buffer"
    remedy = "Give a path, Transitions, a mapping of arrays, a data frame or a replay buffer"
    raise InputError("data", f"a value of type {type(data).__name__} is not a log", remedy)


def _one_log(data: LogLike, options: LogOptions, environment: Environment | None) -> Transitions:
    env_limit = None if environment is None else environment.time_limit or 0
    doubts: tuple[Doubt, ...] = ()
    if isinstance(data, Transitions):
        log, origin = data, Origin(real_successors=True)
    else:
        recording, source = _read(data, options)
        limit = env_limit if options.time_limit is None else options.time_limit
        log, origin = assembled(recording, source, options, limit, getattr(options, "horizon", None))
        doubts = recording.doubts
    if log.spaces and log.spaces.env:
        # Only a recorder that ran the environment knows its id.
        origin = origin._replace(trusted=True)
    log = repaired(log, origin, options, env_limit)
    return log.noting(doubts=(*(log.doubts or ()), *doubts))


def _are_equal(log: Transitions, other: Transitions) -> bool:
    """Short logs can be so by chance."""
    return len(log) == len(other) >= 100 and all(
        np.array_equal(thinned(getattr(log, name), most), thinned(getattr(other, name), most))
        for name, most in {"rewards": len(log), "actions": len(log), **dict.fromkeys(STREAMED, 4096)}.items()
    )


def _joined(logs: list[Transitions]) -> Transitions:
    source = f"{logs[0].source} and {len(logs) - 1} more"
    declared = [log for log in logs if log.spaces]
    for log in logs[1:]:
        if difference := log.difference(declared[0] if log.spaces else logs[0]):
            raise InputError(
                log.source, f"it does not match the other logs: {difference}", "Give logs of one task"
            )
    columns = {name: [getattr(log, name) for log in logs] for name in COLUMNS}
    held = (part for parts in columns.values() for part in parts if isinstance(part, np.ndarray))
    Budget(source).take(sum(part.nbytes for part in held))
    columns["truncated"] = [np.append(log.truncated[:-1], ~log.terminated[-1]) for log in logs]
    if any(log.start_observations is not None for log in logs):
        columns["start_observations"] = [log.starts for log in logs]
    whole: dict[str, Any] = {name: _one_column(parts) for name, parts in columns.items()}
    return Transitions(
        **whole,
        spaces=logs[0].spaces if len(declared) == len(logs) else None,
        source=source,
        notes=tuple(f"{log.source}: {note}" for log in logs for note in log.notes),
        doubts=tuple(
            d._replace(cause=f"in {log.source}, {d.cause}") for log in logs for d in log.doubts or ()
        ),
    )


def _shaped(part: Array, first: Array) -> Array:
    return part.reshape(len(part), *first.shape[1:])


def _one_column(parts: list[streaming.Column]) -> streaming.Column:
    like = np.concatenate([_shaped(part[:1], parts[0][:1]) for part in parts])

    def alike(rows: Array) -> Array:
        return _shaped(rows, like).astype(like.dtype, copy=False)

    return streaming.joined([streaming.mapped(part, alike) for part in parts])


def _starts(log: Transitions, options: LogOptions, environment: Environment | None, seed: int) -> Transitions:
    given, origin = options.starts, "those given"
    if isinstance(given, str) and given == "env":
        if environment is None:
            environment = Environment.of_log(log, "--starts")
        given, origin = (
            environment.starts(_STARTS_DRAWN, seed),
            f"{_STARTS_DRAWN:,} resets of {environment.id}",
        )
    elif isinstance(given, str | PathLike):
        path = Path(given).expanduser()
        with reading(path, "start states"):
            if path.suffix.lower() == ".npy":
                given = open_npy(path)
            else:
                names = (options.columns or {}).get("observations")
                arrays = read_columns(path, LogOptions(columns=names and {"observations": names}))
                given = load_log(path).starts if "rewards" in arrays else arrays["observations"]
        origin = f"those of {path}"
    starts = checked_columns({"start_observations": given}, "--starts")["start_observations"]
    if starts[0].squeeze().shape == log.observations[0].squeeze().shape:
        starts = _shaped(starts, log.observations[:1])
    return replace(log, start_observations=starts, notes=(*log.notes, f"the start states are {origin}"))


def read_log(
    data: LogLike, options: LogOptions, environment: Environment | None, seed: int = 0
) -> Transitions:
    entries = list(data) if isinstance(data, list | tuple) else [data]
    if not entries:
        raise InputError("--data", "no log was given", "Name a file")
    logs = [_one_log(entry, options, environment) for entry in entries]
    if options.repeats == "auto":
        logs = [log for i, log in enumerate(logs) if not any(_are_equal(log, other) for other in logs[:i])]
    log = logs[0] if len(logs) == 1 else _joined(logs)
    if copies := len(entries) - len(logs):
        log = log.noting(notes=(*log.notes, f"{copies:,} logs were dropped as copies of others"))
    if options.gives_starts:
        log = _starts(log, options, environment, seed)
    return without_repeated_episodes(log) if options.repeats == "auto" else log


def load_log(path: LogLike, time_limit: int | None = None, **options: Any) -> Transitions:
    """Read a log in any format, or a list of them as one. Nothing in it is run.

    `options` are those of `LogOptions`, such as `columns`, `starts` and `env`. Observations stay on disk only
    if they would fill half of the memory.
    """
    settings = LogOptions(time_limit=time_limit, **options)
    if settings.actions != "auto":
        raise InputError("actions", "it depends on the policies' bounds", "Pass it to evaluate or train")
    log = read_log(path, settings, None if settings.env is None else Environment(settings.env))
    if 2 * log.observations.nbytes > memory() // 2:
        return log
    return log.noting(**{name: np.asarray(getattr(log, name)) for name in STREAMED})
