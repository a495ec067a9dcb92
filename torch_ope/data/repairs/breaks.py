"""Rows that do not follow from the one before, though no flag ends an episode there.

Such a break is a reset only where the log shows it. Leaving out a true start costs a sample, but counting a
false one biases the value.
"""

import numpy as np

from torch_ope.data.repairs.states import ages, coordinates
from torch_ope.data.transitions import Doubt, Transitions
from torch_ope.observations import Array, thinned

_ENOUGH_STARTS = 10
_LOST = "breaks in the chain of rows were read as lost rows, and open no episode"


def _at_time_limit(log: Transitions, rows: Array, limit: int | None) -> Array:
    """Which breaks come after `limit` steps. With none given, it is the length that most chains end at."""
    lengths = ages(log.ends | np.append(log.breaks, False))
    if not limit:
        limit = int(lengths.max())
        from_starts = rows[lengths[rows] == ages(log.ends)[rows]]
        # Rows that are lost at a steady beat leave equal chains too, but not from the episodes' starts.
        usual = (lengths[from_starts if len(from_starts) >= 3 else rows] == limit).mean() >= 0.2
        if not usual or (lengths[rows] == limit).sum() < 2:
            return np.zeros(len(rows), bool)
    return np.asarray(lengths[rows] == limit)


def _into_start_states(log: Transitions, rows: Array, starts: Array) -> Array:
    """Which breaks lead into the range of the known `starts`, if few lost rows would do so by chance."""
    known = coordinates(log, thinned(starts, 4096))
    margin = np.ptp(known, axis=0) / 4 + 1e-6

    def inside(some: Array) -> Array:
        found = coordinates(log, some)
        return np.asarray(((found >= known.min(0) - margin) & (found <= known.max(0) + margin)).all(1))

    resets, chance = inside(rows + 1), inside(thinned(np.flatnonzero(~log.ends[:-1]), 4096) + 1).mean()
    by_chance = ((~resets).sum() + 1) * chance / max(1 - chance, 1e-9)
    return resets & (by_chance <= resets.sum() / 10)


def with_resets(log: Transitions, limit: int | None, reading: str) -> tuple[Transitions, list[Doubt]]:
    """The log with a timeout at each break that is a reset, and any doubt about the others."""
    rows = np.flatnonzero(log.breaks)
    if not len(rows) or reading == "lost" or (reading == "auto" and not log.ordered):
        return log, []
    resets = _at_time_limit(log, rows, limit) | (reading == "resets")
    starts = np.concatenate([[0], np.flatnonzero(log.ends[:-1]) + 1, rows[resets] + 1])
    resets |= _into_start_states(log, rows, starts)
    unclear = rows[~resets]
    if len(starts) < min(_ENOUGH_STARTS, len(unclear)) and not log.truncated[:-1].any():
        cause = f"{len(unclear):,} rows, such as row {unclear[0] + 1}, do not follow from the row before"
        remedy = (
            "Pass --breaks resets if episodes begin there, --breaks lost if rows are missing, or --starts"
        )
        return log, [Doubt("breaks", cause, remedy)]
    if resets.any():
        note = f"{resets.sum():,} breaks in the chain of rows were read as resets"
        log = log.only(
            slice(None), note, truncated=log.truncated | np.isin(np.arange(len(log)), rows[resets])
        )
    return log, []


def noting_lost_rows(log: Transitions) -> Transitions:
    """The log with a note of how many breaks are left in it."""
    if not log.breaks.any() or not log.ordered or any(_LOST in note for note in log.notes):
        return log
    return log.noting(notes=(*log.notes, f"{log.breaks.sum():,} {_LOST}"))
