"""Reads the numbers in a pickle without importing or calling anything that it names."""

import io
import pickle
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from torch_ope.spaces import space_from_fields


class Record:
    """Stands in for any class or function, and keeps what the pickle would have passed to it."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Record:
        record = super().__new__(cls)
        record.args, record.entries = args, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        """A subclass of list, or a deque, is filled through this. Nothing here needs what it holds."""

    def items(self) -> Iterable[tuple[Any, Any]]:
        """Those of a mapping such as an OrderedDict."""
        return self.entries.items()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": name})


def load(file: IO[bytes]) -> Any:
    """The pickle's plain values, with a `Record` for each object."""
    return _Unpickler(file).load()


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def numbers(value: Any) -> NDArray[Any]:
    """Decode numbers, or the `Record` of a NumPy array or scalar.

    NumPy's own constructors are not used, since they would accept an array of raw object pointers.
    """
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, Record):
        return np.array([float(part) for part in value] if isinstance(value, tuple | list) else float(value))
    if value.name == "scalar":
        (dtype, data), shape, order = value.args, (), "C"
    elif value.name == "_frombuffer":
        data, dtype, shape, order = value.args[:4]
    else:
        _, shape, dtype, fortran, data = value.state
        order = "F" if fortran else "C"
    kind = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    if kind.kind not in "biuf":
        raise ValueError(f"it holds an array of {kind}")
    return np.frombuffer(data, kind).reshape(shape, order="F" if order == "F" else "C")


def space(record: Record, source: object) -> Any:
    """The Gymnasium space, or the name of a kind that is not known. Its Dicts hold no further ones."""

    def attributes(part: Record) -> dict[str, Any]:
        known = [key for key in ("low", "high", "n", "nvec", "start") if part.state.get(key) is not None]
        return {"type": part.name} | {key: numbers(part.state[key]) for key in known}

    if record.name != "Dict":
        return space_from_fields(attributes(record), source)
    parts = {key: attributes(part) for key, part in record.state["spaces"].items()}
    return space_from_fields({"parts": parts}, source)
