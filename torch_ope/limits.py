"""Limits on what is read, set above real use. Each is checked before the memory is asked for."""

import os

from torch_ope.errors import InputError

MOST_LEVELS = 8
MOST_PARTS = 1024
MOST_NUMBERS_A_ROW = 2**24
MOST_ACTIONS, MOST_JOINT_ACTIONS = 16_384, 1024
MOST_EMBEDDED = 2**22
MOST_COLUMNS = 16_384
MOST_CATEGORIES, MOST_ONE_HOT = 16_384, 1024
MOST_FEATURES = 16_384
MOST_FRAMES = 64
MOST_CHECKPOINT_BYTES = 2**32
MOST_PICKLE_STEPS, MOST_PICKLED_NESTING, MOST_PICKLED_TUPLE = 2**25, 100, 2**20


def memory() -> int:
    """The machine's, in bytes. Windows has no `sysconf`, and is taken to have 64 GiB."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36


def check_limit(source: object, found: int, most: int, what: str, remedy: str) -> None:
    if found > most:
        raise InputError(source, f"it has {found:,} {what}, and the limit is {most:,}", remedy)


class Budget:
    """What one log's arrays may still take. Reading needs about twice their size.

    Arrays that are not `kept` are each held to the limit alone.
    """

    def __init__(self, source: object, kept: bool = True) -> None:
        self.source, self._kept, self._taken, self._most = source, kept, 0, memory() // 2

    def take(self, size: int) -> None:
        self._taken = self._taken * self._kept + size
        remedy = (
            "Give a part of it, or save it as HDF5, Minari or .npy files, whose observations are streamed"
        )
        check_limit(self.source, self._taken, self._most, "bytes of arrays", remedy)
