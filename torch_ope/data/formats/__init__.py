"""The formats that logs are stored in. Each is one module here, and one entry of `FORMATS`."""

from pathlib import Path
from typing import Any, Protocol

from torch_ope.data.arrays import SUFFIXES, holds_arrays, open_arrays
from torch_ope.data.formats import (
    d3rlpy,
    imitation,
    minari,
    named_arrays,
    replay_buffer,
    rllib,
    robomimic,
    table,
)
from torch_ope.data.recording import Recording
from torch_ope.errors import InputError
from torch_ope.options.logs import LogOptions


class Format(Protocol):
    """A reader. `data` is a path, a user's object, or the mapping that a file of arrays was opened as."""

    NAME: str

    def recognises(self, data: Any) -> bool: ...

    def read(self, data: Any, source: str, options: LogOptions) -> Recording: ...


# The first to recognise a log reads it.
FORMATS: tuple[Format, ...] = (
    minari,
    imitation,
    replay_buffer,
    rllib,
    table,
    d3rlpy,
    robomimic,
    named_arrays,
)


def _format_of(data: Any) -> Format | None:
    return next((each for each in FORMATS if each.recognises(data)), None)


def is_log(path: Path) -> bool:
    """Whether a reader would take that file or folder."""
    return holds_arrays(path) or _format_of(path) is not None


def read(data: Any, options: LogOptions, source: str | None = None) -> tuple[Recording, str]:
    """What is stored in `data`, and the name that messages give it."""
    if found := _format_of(data):
        return found.read(data, source or found.NAME, options), source or found.NAME
    if not isinstance(data, Path):
        remedy = "Give a path, Transitions, a mapping of arrays, a data frame or a replay buffer"
        raise InputError("data", f"a value of type {type(data).__name__} is not a log", remedy)
    if holds_arrays(data):
        with open_arrays(data) as arrays:
            return read(arrays, options, source)
    cause = "this is a folder with no log in it" if data.is_dir() else "this is not a log's format"
    remedy = f"Give a Minari dataset, a folder of parts, or a file of {', '.join(SUFFIXES)}"
    raise InputError(data, cause if data.exists() else "no such file", remedy)
