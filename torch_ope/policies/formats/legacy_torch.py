"""The format that `torch.save` wrote before torch 1.6, which torch itself reads only by running its pickle.

It is five pickles (a magic number, a version, the machine, the content, the keys of its storages), and then
each storage as a count and raw numbers.
"""

import pickle
import pickletools
from typing import IO, Any

import torch
from torch import Tensor

from torch_ope.data import inert_pickle
from torch_ope.data.inert_pickle import Record
from torch_ope.limits import MOST_CHECKPOINT_BYTES

_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)[2:-1]
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def is_legacy(head: bytes) -> bool:
    """Whether a file that opens with these bytes is in this format."""
    return _MAGIC in head[:32]


def _next_pickle(file: IO[bytes]) -> Any:
    """Without its BINPERSID opcodes, a pickle holds each storage's description in place of the storage."""
    start = file.tell()
    marks = [position or 0 for op, _, position in pickletools.genops(file) if op.name == "BINPERSID"]
    end, pieces = file.tell(), []
    file.seek(start)
    for mark in marks:
        pieces.append(file.read(mark + 1 - file.tell())[:-1])
    return inert_pickle.loads(b"".join([*pieces, file.read(end - file.tell())]))


def load_legacy(file: IO[bytes]) -> Any:
    """The tensors in the file, within their dicts and lists. Any other object is refused."""
    *_, content, keys = [_next_pickle(file) for _ in range(5)]
    storages: dict[str, Tensor] = {}
    views: list[tuple[Tensor, str, Any]] = []
    visited: dict[int, Any] = {}

    def rebuilt(value: Any) -> Any:
        if isinstance(value, dict) or (isinstance(value, Record) and value.name == "OrderedDict"):
            return {key: visit(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [visit(part) for part in value]
        if not isinstance(value, Record):
            return value
        if value.name == "_rebuild_parameter":
            return visit(value.args[0])
        if value.name != "_rebuild_tensor_v2":
            raise ValueError(f"it holds a {value.name}")
        (_, kind, key, *_), offset, shape, strides = value.args[:4]
        tensor = storages.setdefault(key, torch.empty(0, dtype=_DTYPES[kind.name])).new_empty(0)
        views.append((tensor, key, (shape, strides, offset)))
        return tensor

    def visit(value: Any) -> Any:
        # A short pickle can name one list a vast number of times.
        if id(value) not in visited:
            visited[id(value)] = rebuilt(value)
        return visited[id(value)]

    # The storages follow in the order of `keys`, but only the content tells their types.
    result = visit(content)
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * storages[key].itemsize
        data = file.read(min(size, MOST_CHECKPOINT_BYTES))
        if len(data) < size:
            raise EOFError("it ends early")
        if data:
            storages[key] = torch.frombuffer(bytearray(data), dtype=storages[key].dtype)
    for tensor, key, layout in views:
        tensor.data = storages[key].as_strided(*layout)
    return result
