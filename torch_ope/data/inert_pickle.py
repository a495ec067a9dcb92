"""Reads the numbers in a pickle without importing or calling anything that it names."""

import io
import pickle
import pickletools
from collections.abc import Iterable
from functools import lru_cache
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from torch_ope.limits import MOST_PICKLE_STEPS, MOST_PICKLED_NESTING, MOST_PICKLED_TUPLE
from torch_ope.spaces import space_from_fields

# These leave their first operand on the stack, whatever it is.
_IN_PLACE = {"DUP", "BUILD", "APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "READONLY_BUFFER"}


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


@lru_cache(1024)
def _record_type(name: str) -> type[Record]:
    return type("Record", (Record,), {"name": name})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return _record_type(name)


def check(file: IO[bytes]) -> None:
    """Raise a ValueError for a pickle that would exhaust any unpickler. The file's position is kept.

    An unpickler allocates every memo slot up to the one named, and hashes tuples by unchecked recursion. So
    this follows the stack, with each value as the depth and the total size of the tuples in it.
    """
    start, plain = file.tell(), (0, 1)
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[int, tuple[int, int]] = {}
    for step, (op, argument, _) in enumerate(pickletools.genops(file)):
        name, before = op.name, op.stack_before
        if step > MOST_PICKLE_STEPS:
            raise ValueError(f"it has over {MOST_PICKLE_STEPS:,} instructions")
        if name == "MEMOIZE" or name.endswith("PUT"):
            slot: Any = len(memo) if argument is None else argument
            if slot > step:
                raise ValueError(f"it names memo slot {slot:,} after {step:,} instructions")
            memo[slot] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[cast(int, argument)])
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "POP" and marks[-1:] == [len(stack)]:
            marks.pop()
        elif not before:
            stack += [plain] * len(op.stack_after)
        else:
            marked = pickletools.markobject in before
            first = marks.pop() - before.index(pickletools.markobject) if marked else len(stack) - len(before)
            taken, stack[first:] = stack[first:], []
            made = plain
            if name.startswith("TUPLE") or name == "FROZENSET":
                made = 1 + max((depth for depth, _ in taken), default=0), 1 + sum(size for _, size in taken)
                if made[0] > MOST_PICKLED_NESTING or made[1] > MOST_PICKLED_TUPLE:
                    raise ValueError(f"it nests tuples {made[0]:,} deep, with {made[1]:,} values in all")
            elif name in _IN_PLACE:
                made = taken[0]
            stack += [made] * len(op.stack_after)
    file.seek(start)


def load(file: IO[bytes]) -> Any:
    """The pickle's plain values, with a `Record` for each object."""
    check(file)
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
