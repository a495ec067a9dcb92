"""Observations that stay on disk, and are read a few rows at a time."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.errors import reading
from torch_ope.limits import MOST_NUMBERS_A_ROW, Budget, check_limit
from torch_ope.observations import Array

STREAMED = ("observations", "next_observations")
# One of those columns stays on disk if it has more bytes than this.
LARGEST_HELD = 2**28
_BATCH_BYTES, _WINDOW_BYTES, _GAP_BYTES = 2**24, 2**22, 2**15


class Stored:
    """A column that `read` gives any rows of. Indexing it gives an array, and `np.asarray` reads it all.

    It is `finite` once that has been checked.
    """

    def __init__(self, length: int, read: Callable[[Array], Array], finite: bool = False) -> None:
        self._length, self._read, self.finite = length, read, finite

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, str):
            return mapped(self, lambda batch: batch[rows])
        index = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        index = index.nonzero()[0] if index.dtype == bool else index
        found = self._read(index.ravel() % len(self)) if index.size else self._first[:0]
        found = np.require(found, found.dtype.newbyteorder("="), ["C", "W"])
        return found.reshape((*index.shape, *found.shape[1:]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        Budget("the log").take(self.nbytes)
        whole = np.empty(self.shape, dtype or self.dtype)
        for first, [batch] in batches(self):
            whole[first : first + len(batch)] = batch
        return whole

    @cached_property
    def _first(self) -> Array:
        return self[:1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._first.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._first.shape[1:]

    @property
    def ndim(self) -> int:
        return self._first.ndim

    @property
    def size(self) -> int:
        return len(self) * self._first.size

    @property
    def nbytes(self) -> int:
        return len(self) * self._first.nbytes


Column = Array | Stored


def derived(columns: Sequence[Column], length: int, read: Callable[[Any], Array]) -> Column:
    """The column that `read` makes from `columns`: all at once, unless one of them is on disk."""
    if not any(isinstance(column, Stored) for column in columns):
        return read(slice(None))
    return Stored(length, read, all(isinstance(column, Stored) and column.finite for column in columns))


def mapped(column: Column, function: Callable[[Array], Array]) -> Column:
    """The column with `function` applied to its rows, each of which it must treat by itself."""
    return derived([column], len(column), lambda rows: function(column[rows]))


def picked(column: Column, rows: Array | slice) -> Column:
    """As indexing, but what is on disk stays there."""
    if isinstance(rows, slice):
        if rows == slice(None) or not isinstance(column, Stored):
            return column if rows == slice(None) else column[rows].copy()
        rows = np.arange(*rows.indices(len(column)))
    index = np.flatnonzero(rows) if rows.dtype == bool else rows
    if isinstance(column, Stored):
        return derived([column], len(index), lambda some: column[index[some]])
    return column.take(index, 0)


def _in_order(rows: Array, cuts: Callable[[Array], Array], read: Callable[[Array], Array]) -> Array:
    """`read` each run of the sorted rows. `cuts` says which of them, after the first, open a run."""
    order = None if (rows[1:] >= rows[:-1]).all() else rows.argsort(kind="stable")
    ordered = rows if order is None else rows[order]
    edges = [0, *(cuts(ordered).nonzero()[0] + 1), len(rows)]
    runs = [read(ordered[first:end]) for first, end in pairwise(edges)]
    found = runs[0] if len(runs) == 1 else np.concatenate(runs)
    return found if order is None else found[order.argsort()]


def joined(columns: Sequence[Column]) -> Column:
    """One column after another. If any is on disk, so is the result."""
    if not any(isinstance(column, Stored) for column in columns):
        return np.concatenate(columns)
    firsts = np.cumsum([0, *map(len, columns)])

    def read_part(rows: Array) -> Array:
        part = firsts.searchsorted(rows[0], "right") - 1
        return columns[part][rows - firsts[part]]

    def read(rows: Array) -> Array:
        return _in_order(rows, lambda ordered: np.diff(firsts.searchsorted(ordered, "right")), read_part)

    return derived(columns, int(firsts[-1]), read)


def batches(*columns: Column) -> Iterator[tuple[int, list[Array]]]:
    """The columns side by side, each batch with its first row's number. Arrays are a single batch."""
    stored = [column for column in columns if isinstance(column, Stored)]
    size = max(_BATCH_BYTES // stored[0][:1].nbytes, 1) if stored else len(columns[0])
    for first in range(0, len(columns[0]), size):
        yield first, [column[first : first + size] for column in columns]


def on_disk(array: Any, path: Path | None) -> Stored:
    """An HDF5 dataset or a memory map. Rows that lie close together are read as one slice."""
    numbers = int(np.prod(array.shape[1:]))
    check_limit(path or "arrays", numbers, MOST_NUMBERS_A_ROW, "numbers in a row", "Use smaller rows")
    size = numbers * array.dtype.itemsize
    # Pages that were read count as the process's memory until they are given back.
    pages = getattr(array, "_mmap", None) if getattr(array, "mode", "c") != "c" else None

    def cuts(rows: Array) -> Array:
        return ((np.diff(rows) - 1) * size > _GAP_BYTES) | (
            np.diff(rows // max(_WINDOW_BYTES // size, 1)) > 0
        )

    def read_run(rows: Array) -> Array:
        found = np.asarray(array[rows[0] : rows[-1] + 1]).take(rows - rows[0], 0)
        if pages is not None and hasattr(pages, "madvise"):
            pages.madvise(mmap.MADV_DONTNEED)
        return found

    def read(rows: Array) -> Array:
        with reading(path, "a log") if path else nullcontext():
            return _in_order(rows, cuts, read_run)

    return Stored(len(array), read)


def streamed(values: Any) -> Any:
    """`values` as they are, unless they are a large memory map."""
    large = isinstance(values, np.memmap) and values.ndim and values.nbytes > LARGEST_HELD
    return on_disk(values, None) if large else values
