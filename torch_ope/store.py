"""The store of saved work, which lets a job resume, or repeat only the part that changed."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from torch_ope.errors import InputError, reading
from torch_ope.files import atomic, writing
from torch_ope.results import plain

_SUFFIX = ".torch_ope_work"


def digest(text: object, tensors: Iterable[Tensor] = ()) -> str:
    """A short hash of `text`'s repr and the tensors' bytes."""
    found = hashlib.sha256(repr(text).encode())
    for tensor in tensors:
        found.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()[:24]


class Saved(NamedTuple):
    """One piece of work: anything that JSON can hold, and named tensors."""

    fields: Any
    tensors: dict[str, Tensor]


def _read(path: Path) -> Any:
    with reading(path, "saved work"), safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return Saved(json.loads(file.metadata()["fields"]), tensors)


def _write(work: Any, path: Path) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in work.tensors.items()}
    with atomic(path) as partial:
        partial.write_bytes(
            safetensors.torch.save(tensors, {"fields": json.dumps(work.fields, default=plain)})
        )


class Store[T = Saved]:
    """Pieces of work in `folder`, a file each. With no folder nothing is kept.

    `context` is all that they depend on besides their keys: saving one removes those of any other context.
    `read` and `write` are for work that has a file format of its own.
    """

    def __init__(
        self,
        folder: Path | None,
        context: object = None,
        read: Callable[[Path], T] = _read,
        write: Callable[[T, Path], None] = _write,
    ) -> None:
        self._folder, self._prefix, self._read, self._write = folder, f"{digest(context)}-", read, write

    def _path(self, key: str) -> Path | None:
        return self._folder and self._folder / f"{self._prefix}{key}{_SUFFIX}"

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"*{_SUFFIX}")) if self._folder else []

    def _is_current(self, file: Path) -> bool:
        return file.name.startswith(self._prefix)

    def get(self, key: str) -> T | None:
        """None for work that is missing or damaged, and so has to be done again."""
        with suppress(InputError):
            return self._read(path) if (path := self._path(key)) else None
        return None

    def keys(self) -> list[str]:
        return [file.stem.removeprefix(self._prefix) for file in self._files() if self._is_current(file)]

    def put(self, key: str, work: T) -> None:
        if path := self._path(key):
            self._write(work, path)
            _remove(file for file in self._files() if not self._is_current(file))

    def drop(self, *keys: str) -> None:
        _remove(filter(None, map(self._path, keys)))

    def once(self, key: str, make: Callable[[], T]) -> T:
        """The work under `key`, which is made and saved if there is none."""
        if (work := self.get(key)) is None:
            self.put(key, work := make())
        return work


def _remove(files: Iterable[Path]) -> None:
    for file in files:
        with writing(file):
            file.unlink(missing_ok=True)
