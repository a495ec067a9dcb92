"""From what users pass as `data` to one checked log. A file's format is told by its first bytes."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torch_ope.data import d4rl, replay_buffer, streaming
from torch_ope.data.arrays import npy_files, open_hdf5, open_npy, open_npz
from torch_ope.data.d3rlpy_log import is_d3rlpy, read_d3rlpy
from torch_ope.data.environment import Environment
from torch_ope.data.minari_log import find_minari, read_minari
from torch_ope.data.ordering import in_time_order
from torch_ope.data.repairs import Successors, repaired
from torch_ope.data.transitions import COLUMNS, STREAMED, Transitions, checked_columns
from torch_ope.errors import InputError, reading
from torch_ope.limits import Budget, memory
from torch_ope.observations import Array
from torch_ope.options.logs import LogOptions

LogLike = Any
"""A path, a Minari id, `Transitions`, a mapping of arrays, a data frame, a Minari dataset, a replay buffer,
or a list of those."""

_SIGNATURES = {b"PK\x03\x04": "npz", b"\x89HDF": "HDF5", b"PAR1": "Parquet", b"\x80": "pickle"}
_SUFFIXES = {".npz": "npz", ".hdf5": "HDF5", ".h5": "HDF5", ".parquet": "Parquet", ".pkl": "pickle"}
_SUFFIXES |= dict.fromkeys((".csv", ".tsv", ".txt"), "CSV")
_STARTS_DRAWN = 1024


class _Read(NamedTuple):
    log: Transitions
    successors: Successors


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


class _Reader:
    def __init__(self, options: LogOptions, env_limit: int | None) -> None:
        self._options = options
        self._limit = env_limit if options.time_limit is None else options.time_limit

    def _rows(self, arrays: dict[str, Any], source: str, notes: tuple[str, ...], **more: Any) -> _Read:
        if arrays.keys() & {"env", "episode", "step"}:
            any_gaps = self._options.starts is not None and "next_observations" in arrays
            arrays, sorting = in_time_order(arrays, source, any_gaps)
            notes += sorting
        return _Read(*d4rl.from_arrays(arrays, source, self._limit, notes=notes, **more))

    def _named(self, stored: Mapping[str, Any], source: str, kind: str) -> _Read:
        if is_d3rlpy(stored):
            return _Read(read_d3rlpy(stored, source), "stored")
        own, starts = "torch_ope_format" in stored, "start_observations"
        more = {
            "spaces": d4rl.own_spaces(stored, source),
            starts: stored.get(starts),
        }
        arrays = d4rl.by_role(stored, None if own else self._options.columns, source)
        read = self._rows(arrays, source, () if own else (f"named arrays in {kind}",), **more)
        return read._replace(successors="real") if own and read.successors == "stored" else read

    def _buffer(self, buffer: replay_buffer.Buffer, source: str) -> _Read:
        log, successors = self._rows(buffer.arrays, source, buffer.notes, spaces=buffer.spaces)
        if (headless := buffer.arrays.get("headless")) is not None and self._options.starts is None:
            if headless.all():
                raise InputError(source, "the buffer has overwritten every episode's start", "Give --starts")
            log = log.only(
                ~headless, f"{headless.sum():,} rows were dropped, since their start may be overwritten"
            )
        if "timeouts" in buffer.arrays:
            log = log.noting(doubts=())
        return _Read(log, "real" if successors == "stored" else successors)

    def _path(self, path: Path) -> _Read:
        if (folder := find_minari(path)) is not None:
            return _Read(read_minari(folder).noting(doubts=()), "real")
        if path.is_dir() and (files := npy_files(path)):
            with reading(path, "a log", folder=True):
                return self._named({file.stem: open_npy(file) for file in files}, str(path), ".npy files")
        with reading(path, "a log"):
            kind = _format(path)
            if kind == "pickle":
                return self._buffer(replay_buffer.read_buffer(path), str(path))
            if kind in ("CSV", "Parquet"):
                arrays, notes = _table(kind, path, self._options)
                return self._rows(arrays, str(path), (f"{kind} table", *notes))
            with open_npz(path) if kind == "npz" else open_hdf5(path, streaming.LARGEST_HELD) as stored:
                return self._named(stored, str(path), kind)

    def __call__(self, data: LogLike) -> _Read:
        if isinstance(data, str | PathLike):
            return self._path(Path(data).expanduser())
        if isinstance(data, Transitions):
            return _Read(data, "real")
        if isinstance(data, Mapping):
            return self._named(data, "arrays", "memory")
        if hasattr(data, "columns"):
            arrays, notes = _table("table", data, self._options)
            return self._rows(arrays, "table", ("table in memory", *notes))
        if hasattr(data, "episode_indices"):
            return _Read(read_minari(data.storage.data_path, data.episode_indices).noting(doubts=()), "real")
        if hasattr(data, "dones") and hasattr(data, "pos"):
            return self._buffer(replay_buffer.from_buffer(data, "replay buffer"), "replay buffer")
        remedy = "Give a path, Transitions, a mapping of arrays, a data frame or a replay buffer"
        raise InputError("data", f"a value of type {type(data).__name__} is not a log", remedy)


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
    reader, logs = _Reader(options, None if environment is None else environment.time_limit or 0), []
    for entry in entries:
        log, successors = reader(entry)
        if log.doubts is None and log.spaces and log.spaces.env:
            # Only a recorder that ran the environment knows its id, and then its flags are Gymnasium's own.
            log = log.noting(doubts=())
        logs.append(repaired(log, options, environment.time_limit if environment else None, successors))
    log = logs[0] if len(logs) == 1 else _joined(logs)
    return log if options.starts is None else _starts(log, options, environment, seed)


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
