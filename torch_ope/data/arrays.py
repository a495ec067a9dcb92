"""Files of arrays: telling their type, and opening them as mappings that read only what is asked for."""

import io
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.data import streaming
from torch_ope.errors import InputError, reading
from torch_ope.limits import Budget

_MOST_COMPRESSED = 2000
_NPY = "[!.]*.npy"
_SIGNATURES = {b"PK\x03\x04": "npz", b"\x89HDF": "HDF5", b"PAR1": "Parquet", b"\x80": "pickle", b'{"': "JSON"}
SUFFIXES = {".npz": "npz", ".hdf5": "HDF5", ".h5": "HDF5", ".parquet": "Parquet", ".pkl": "pickle"}
SUFFIXES |= {".json": "JSON", ".csv": "CSV", ".tsv": "CSV", ".txt": "CSV"}


def file_type(path: Path) -> str | None:
    """The type that a file's first bytes show, or else its suffix. None for any other file, or no file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(4)
    shown = (kind for signature, kind in _SIGNATURES.items() if head.startswith(signature))
    return next(shown, SUFFIXES.get(path.suffix.lower()))


def natural_order(name: object) -> list[Any]:
    """A key that sorts part-2 before part-10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def parts_in(folder: Path, kind: str) -> list[Path]:
    """The files of that type in a folder and its `key=value` subfolders, in order, but for hidden ones."""
    found = []
    for path in sorted(folder.glob("[!._]*"), key=natural_order):
        if path.is_dir() and "=" in path.name and not path.is_symlink():
            found += parts_in(path, kind)
        elif file_type(path) == kind:
            found.append(path)
    return found


class _Lazy(Mapping[str, Any]):
    def __init__(self, content: Any, budget: Budget) -> None:
        self._content, self._budget = content, budget

    def __iter__(self) -> Iterator[str]:
        return iter(self._content)

    def __len__(self) -> int:
        return len(self._content)

    def __contains__(self, name: object) -> bool:
        return name in self._content


class _Npz(_Lazy):
    def __getitem__(self, name: str) -> Any:
        self._budget.take(self._content.zip.getinfo(f"{name}.npy").file_size)
        return self._content[name]


class _Hdf5(_Lazy):
    """HDF5 can point at any other file on the machine, so links and outside storage are refused.

    An array of more than `largest` bytes stays on disk.
    """

    def __init__(self, content: Any, budget: Budget, path: Path, largest: float) -> None:
        super().__init__(content, budget)
        self._path, self._largest = path, largest

    def __getitem__(self, name: str) -> Any:
        import h5py

        # The low-level calls take half the time, which matters for a file of many small episodes.
        group, key = self._content.id, name.encode()
        if not group.links.exists(key):
            raise KeyError(name)
        item = h5py.h5o.open(group, key) if group.links.get_info(key).type == h5py.h5l.TYPE_HARD else None
        if isinstance(item, h5py.h5g.GroupID):
            return _Hdf5(h5py.Group(item), self._budget, self._path, self._largest)
        layout = None if item is None else item.get_create_plist()
        if (
            item is None
            or layout is None
            or layout.get_layout() == h5py.h5d.VIRTUAL
            or layout.get_external_count()
        ):
            cause = f"'{name}' is a link, or is stored in another file"
            raise InputError(self._budget.source, cause, "Copy the array itself into this file")
        dataset = h5py.Dataset(item, readonly=True)
        # A small file can declare any size, and streaming that would never end.
        if dataset.ndim and self._largest < dataset.nbytes <= _MOST_COMPRESSED * item.get_storage_size():
            # With a handle of its own, which outlives this one.
            return streaming.on_disk(h5py.File(self._path, "r")[dataset.name], self._path)
        self._budget.take(dataset.nbytes)
        return dataset[()]


@contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, Any]]:
    # np.load would take anything but a zip for a pickle, and advise the user to allow pickles.
    zipfile.ZipFile(path).close()
    with np.load(path, allow_pickle=False) as content:
        yield _Npz(content, Budget(path))


@contextmanager
def open_hdf5(
    path: Path, largest: float = math.inf, budget: Budget | None = None
) -> Iterator[Mapping[str, Any]]:
    import h5py

    with h5py.File(path, "r") as content:
        yield _Hdf5(content, budget or Budget(path), path, largest)


@contextmanager
def new_hdf5(path: Path) -> Iterator[Any]:
    """An HDF5 file to fill. It is built in memory, since the library crashes if the disk refuses a write."""
    import h5py

    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        yield file
    path.write_bytes(content.getbuffer())


def open_npy(path: Path) -> Any:
    """A memory map, which never holds a pickle."""
    with reading(path, "an array"):
        return np.lib.format.open_memmap(path, "r")


def holds_arrays(path: Path) -> bool:
    """Whether `open_arrays` can open it."""
    return file_type(path) in ("npz", "HDF5") or any(path.glob(_NPY))


def open_arrays(path: Path) -> AbstractContextManager[Mapping[str, Any]]:
    """An `.npz` file, an HDF5 file or a folder of `.npy` files. Large arrays stay on disk if they can."""
    if path.is_dir():
        return nullcontext({file.stem: open_npy(file) for file in sorted(path.glob(_NPY))})
    return open_npz(path) if file_type(path) == "npz" else open_hdf5(path, streaming.LARGEST_HELD)
