"""Reading and writing log files."""

import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torch_ope.data import d4rl
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError, reading
from torch_ope.files import atomic, check_folder


class _Container(NamedTuple):
    open: Callable[[Path], AbstractContextManager[Mapping[str, Any]]]
    write: Callable[[Path, dict[str, Any]], None]


def _open_npz(path: Path) -> AbstractContextManager[Mapping[str, Any]]:
    # np.load would take anything but a zip for a pickle, and advise the user to allow pickles.
    zipfile.ZipFile(path).close()
    return np.load(path, allow_pickle=False)


def _write_npz(path: Path, arrays: dict[str, Any]) -> None:
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _open_hdf5(path: Path) -> AbstractContextManager[Mapping[str, Any]]:
    import h5py

    return h5py.File(path, "r")


def _write_hdf5(path: Path, arrays: dict[str, Any]) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.update(arrays)


_HDF5 = _Container(_open_hdf5, _write_hdf5)
_CONTAINERS = {".npz": _Container(_open_npz, _write_npz), ".hdf5": _HDF5, ".h5": _HDF5}


def _container(path: Path) -> _Container:
    if path.suffix.lower() not in _CONTAINERS:
        raise InputError(path, "this is not a log's file name", f"Give a {' or '.join(_CONTAINERS)} file")
    return _CONTAINERS[path.suffix.lower()]


def load_log(path: str | PathLike[str], time_limit: int | None = None) -> Transitions:
    """Read a D4RL-style `.npz` or `.hdf5` file. Nothing in it is unpickled."""
    path = Path(path).expanduser()
    with reading(path, "a log"), _container(path).open(path) as arrays:
        return d4rl.from_arrays(arrays, str(path), time_limit)


def check_log_path(path: Path) -> None:
    """Fail before any work is done if `save_log` could not write to `path`."""
    _container(path)
    check_folder(path.parent)


def save_log(log: Transitions, path: str | PathLike[str]) -> None:
    """Write `log` atomically, as `.npz` or `.hdf5` by the path's suffix."""
    path = Path(path).expanduser()
    container = _container(path)
    with atomic(path) as partial:
        container.write(partial, d4rl.to_arrays(log))
