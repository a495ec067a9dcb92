"""`.npz` and HDF5 files as mappings, which read an array only when it is asked for and fits in memory."""

import io
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.data.streaming import on_disk
from torch_ope.errors import InputError, reading
from torch_ope.limits import Budget

_MOST_COMPRESSED = 2000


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
            return on_disk(h5py.File(self._path, "r")[dataset.name], self._path)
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


def npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npy"))


def open_npy(path: Path) -> Any:
    """A memory map, which never holds a pickle."""
    with reading(path, "an array"):
        return np.lib.format.open_memmap(path, "r")
