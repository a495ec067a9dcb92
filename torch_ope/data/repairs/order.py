"""Rows that are not in time order: shuffled, or from several environments in turn."""

import numpy as np

from torch_ope.data.columns import same_rows
from torch_ope.data.repairs.states import coordinates, distances, fingerprints, is_continuous, mixed
from torch_ope.data.transitions import Doubt, Transitions
from torch_ope.observations import Array, thinned

_MOST_ENVS = 1024
_FEWEST_ROWS, _SAMPLE = 100, 4096
# In standard deviations of what shuffled rows would give.
_CLEARLY = 4


def by_environment(log: Transitions) -> Transitions:
    """A vector environment's rows, which take turns, with each environment's together."""
    rows = thinned(np.arange(len(log) // 2), 256)
    rows = rows[~log.ends[rows]]
    if len(rows) < 16:
        return log
    for stride in range(1, min(_MOST_ENVS, len(log) // 2) + 1):
        follows = same_rows(log.next_observations[rows], log.observations[rows + stride]).mean()
        # Rows that were written twice follow at a stride of 1 half of the time, and of 2 always.
        if stride == 1 and (follows > 0.75 or same_rows(*log.observations[np.stack([rows, rows ^ 1])]).all()):
            break
        if follows > 0.9:
            last = np.arange(len(log)) >= len(log) - stride
            order = np.argsort(np.arange(len(log)) % stride, kind="stable")
            note = f"the rows of {stride} environments took turns, and were put apart"
            return log.only(order, note, truncated=log.truncated | (last & ~log.terminated))
    return log


def _moves_smoothly(log: Transitions, rows: Array) -> bool:
    """Whether some coordinate tends to be nearer in the next row than three rows on, or further."""
    now, following, later = (coordinates(log, rows + lag) for lag in (0, 1, 3))
    signs = np.sign(np.abs(later - now) - np.abs(following - now))
    return bool(not signs.any() or (signs.sum(0) ** 2 > _CLEARLY**2 * np.abs(signs).sum(0)).any())


def _predicts_successors(log: Transitions, rows: Array) -> bool:
    """Whether equal states and actions share their next states more than by chance: a permutation G-test."""
    pairs = fingerprints(rows, log.observations, *[log.actions] * (log.actions.dtype.kind != "f"))
    following, rng = fingerprints(rows + 1, log.observations), np.random.default_rng(0)

    def concentration(successors: Array) -> float:
        counts = np.unique_counts(mixed(pairs) + successors).counts
        return float(counts @ np.log(counts))

    chance = [concentration(rng.permutation(following)) for _ in range(32)]
    return bool(concentration(following) > np.mean(chance) + _CLEARLY * max(float(np.std(chance)), 1))


def _environments_in_turn(log: Transitions) -> int:
    """The stride at which continuous observations are far nearer than neighbours are, or else 1."""
    rows = thinned(np.arange(len(log) // 2), 64)
    strides = np.arange(1, min(len(log) // 2, 64) + 1)
    later = (rows + strides[:, None]).ravel()
    gaps = np.median(distances(log, np.tile(rows, len(strides)), later).reshape(len(strides), -1), 1)
    return int(strides[np.argmax(gaps < gaps[0] / 2)]) if gaps.all() else 1


def order_doubts(log: Transitions) -> list[Doubt]:
    """For a log whose successors are its next rows: any sign that those do not follow in time."""
    rows = thinned(np.flatnonzero(~log.ends[:-1]), _SAMPLE)
    if len(rows) < _FEWEST_ROWS:
        return []
    # Short episodes have few rows that three more follow.
    inner = thinned(np.flatnonzero(~(log.ends[:-3] | log.ends[1:-2] | log.ends[2:-1])), _SAMPLE)
    if is_continuous(log) and (count := _environments_in_turn(log)) > 1:
        sign = f"each row is most like the one {count} rows on, as if {count} environments took turns"
    elif len(inner) < _FEWEST_ROWS or _moves_smoothly(log, inner) or _predicts_successors(log, rows):
        return []
    else:
        sign = "each row is unrelated to the next, as if they were shuffled"
    remedy = "Put the rows in time order, or add successors; if they are in order, pass --observations as-is"
    return [Doubt("observations", f"it has no 'next_observations', and {sign}", remedy)]
