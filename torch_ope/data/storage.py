"""Writing logs."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.data.arrays import new_hdf5
from torch_ope.data.formats.minari_writer import check_new_dataset, write_minari
from torch_ope.data.formats.named_arrays import to_arrays
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.files import atomic, check_folder


def _write_npz(path: Path, arrays: dict[str, Any]) -> None:
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _write_hdf5(path: Path, arrays: dict[str, Any]) -> None:
    with new_hdf5(path) as file:
        file.update(arrays)


_WRITERS = {".npz": _write_npz, ".hdf5": _write_hdf5, ".h5": _write_hdf5}


def check_log_path(path: Path) -> None:
    """Fail before any work is done if `save_log` could not write to `path`."""
    if not path.suffix:
        check_new_dataset(path)
    elif path.suffix.lower() not in _WRITERS:
        remedy = f"Give a {' or '.join(_WRITERS)} file, or a name with no suffix for a Minari dataset"
        raise InputError(path, "this is not a log's file name", remedy)
    check_folder(path.parent)


def save_arrays(arrays: dict[str, Any], path: Path) -> None:
    """Write named arrays atomically, as `.npz` or HDF5 by the path's suffix."""
    with atomic(path) as partial:
        _WRITERS[path.suffix.lower()](partial, arrays)


def save_log(log: Transitions, path: str | PathLike[str]) -> None:
    """Write `log` atomically, as `.npz` or `.hdf5` by the path's suffix, or with none as a Minari dataset."""
    path = Path(path).expanduser()
    check_log_path(path)
    for doubt in log.doubts or ():
        # A file would not show that its flags or successors were in doubt.
        raise InputError(log.source, doubt.cause, doubt.remedy)
    if path.suffix:
        save_arrays(to_arrays(log), path)
    else:
        write_minari(log, path)
