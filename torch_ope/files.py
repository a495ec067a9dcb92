"""Outputs appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from torch_ope.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's refusal to write `path` as an `InputError`."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        raise InputError(path, cause, "Choose another --out, or free the space") from error


def check_folder(folder: Path) -> None:
    """Fail before any work is done if `folder` could not be made or written to. Creates nothing."""
    with writing(folder):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(existing, "this is a file, where a folder is needed", "Choose another --out")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(existing, "no permission to write here", "Choose another --out")


def check_free(path: Path, overwrite: bool, cause: str = "it exists already") -> None:
    """Refuse to replace the file `path`, unless that was asked for."""
    if not overwrite and path.is_file():
        raise InputError(path, cause, "Choose another name, or pass --overwrite to replace it")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and wait for any other process that is in such a block. A killed one holds no lock."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".torch_ope.lock"):
            yield


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, so that renaming a file out of it is atomic."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
            yield Path(name)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    with scratch(path.parent) as folder, writing(path):
        yield folder / path.name
        (folder / path.name).replace(path)
