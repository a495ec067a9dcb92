"""Comparing a log's observations with each other, whatever their space."""

import numpy as np

from torch_ope.data.streaming import Column
from torch_ope.data.transitions import Transitions
from torch_ope.observations import Array, fields, thinned

_MOST_COORDINATES = 256
_HASHED_AT_ONCE = 2**18


def coordinates(log: Transitions, rows: Array) -> Array:
    """Those rows' observations as floats [N, size], in standard deviations. Wide ones are thinned."""

    def flat(observations: Array) -> Array:
        parts = [part.reshape(len(part), -1) for part in fields(observations).values()]
        return np.concatenate([p[:, :: p.shape[1] // _MOST_COORDINATES + 1] for p in parts], 1, dtype=float)

    spread = flat(thinned(log.observations, 256)).std(0)
    return flat(log.observations[rows]) / np.where(spread > 1e-9, spread, 1)


def distances(log: Transitions, rows: Array, others: Array) -> Array:
    """How far each row's observation lies from the other row's."""
    first, second = np.split(coordinates(log, np.concatenate([rows, others])), 2)
    return np.asarray(np.linalg.norm(first - second, axis=1))


def mixed(hashes: Array) -> Array:
    """64-bit numbers with their bits scrambled, so that sums of them do not collide."""
    hashes = (hashes ^ (hashes >> 32)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return np.asarray(hashes ^ (hashes >> 29))


def fingerprints(rows: Array, *columns: Column) -> Array:
    """A 64-bit hash of each of those rows, over all of `columns`."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in columns:
        size = max(_HASHED_AT_ONCE // column[:1].nbytes, 16)
        for first in range(0, len(rows), size):
            batch = slice(first, first + size)
            for part in fields(column[rows[batch]]).values():
                bits = mixed((part.reshape(len(part), -1).astype(float) + 0.0).view(np.uint64))
                places = mixed(np.arange(bits.shape[1], dtype=np.uint64)) | np.uint64(1)
                hashes[batch] = mixed(hashes[batch] + bits @ places)
    return hashes


def is_continuous(log: Transitions) -> bool:
    """Whether the observations are floats or images, which are seldom equal by chance."""
    return any(part.dtype.kind == "f" or part.ndim > 2 for part in fields(log.observations[:1]).values())


def ages(ends: Array) -> Array:
    """Each row's number in its episode, from 1."""
    rows = np.arange(len(ends))
    return rows + 1 - np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))


def after_first(flags: Array, ends: Array) -> Array:
    """Whether each row comes after a flagged row of its own episode."""
    before = flags.cumsum() - flags
    return np.asarray(before > before[np.arange(len(ends)) + 1 - ages(ends)])
