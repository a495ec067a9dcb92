"""Rows and episodes that a log holds more than once. Copies would pass for independent evidence."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torch_ope.data.columns import same_rows
from torch_ope.data.repairs.states import ages, fingerprints, mixed
from torch_ope.data.transitions import Transitions
from torch_ope.observations import Array, thinned

# So many episodes in a row, half of them different, do not come again in that order by chance.
_RUN = 16
# Fewer different rows than this may be a balanced design, and fewer episodes a deterministic task.
_FEWEST_ROWS, _FEWEST_EPISODES = 100, 10


def without_repeated_rows(log: Transitions, shifted: bool) -> Transitions:
    """Drop each row that only repeats the one before. If `shifted`, the successors are the next rows."""
    alike = (log.rewards[:-1] == log.rewards[1:]) & (log.ends[:-1] == log.ends[1:])
    rows = np.flatnonzero(alike & (shifted | log.breaks | log.ends[:-1]))
    rows = rows[same_rows(log.actions[rows], log.actions[rows + 1])]
    columns = (log.observations,) if shifted else (log.observations, log.next_observations)
    rows = rows[fingerprints(rows, *columns) == fingerprints(rows + 1, *columns)]
    inner, last = rows[~log.ends[rows]], rows[log.ends[rows]]
    if shifted and len(inner):
        # Where states recur or stand still, a repeat may be a step that changed nothing.
        states = fingerprints(thinned(np.arange(len(log)), 4096), log.observations)
        stands_still = (np.diff(inner) == 1).mean() > 0.1 if len(inner) > 1 else False
        inner = inner[: 0 if stands_still or len(np.unique(states)) < 0.9 * len(states) else None]
    # An episode of one step can repeat the last one's end by chance.
    single = log.ends & np.append(True, log.ends[:-1])
    if not len(inner) and single.sum() > len(last):
        return log
    repeats = np.concatenate([inner, last[~single[last]]])
    if not len(repeats) or (log.breaks.sum() - len(inner) > len(log) / 4):
        return log
    return log.only(np.delete(np.arange(len(log)), repeats), f"{len(repeats):,} repeated rows were dropped")


def _earlier(keys: Array) -> Array:
    """How many times each key has come before."""
    order = keys.argsort(kind="stable")
    return np.asarray(ages(np.append(np.diff(keys[order]) != 0, True))[order.argsort()] - 1)


def _repeated_runs(keys: Array) -> Array:
    """Whether each episode is in a run of varied ones that has come before, as where two logs overlap."""
    if len(keys) <= _RUN:
        return np.zeros(len(keys), bool)
    runs = sliding_window_view(keys, _RUN)
    again = _earlier(runs @ (mixed(np.arange(_RUN, dtype=np.uint64)) | np.uint64(1))) > 0
    again[again] = np.count_nonzero(np.diff(np.sort(runs[again])), axis=1) >= _RUN // 2
    return np.convolve(again, np.ones(_RUN)) > 0


def _copies(log: Transitions) -> Array:
    """Whether each episode repeats an earlier one, in a way that chance would not."""
    firsts, rows = log.first_rows, np.arange(len(log))
    openings = fingerprints(firsts, log.observations, log.actions)
    if not _earlier(openings).any():
        return np.zeros(len(firsts), bool)
    lasts = np.append(firsts[1:], len(log)) - 1
    steps = fingerprints(rows, log.actions, log.rewards, rows - firsts[log.episodes])
    outcomes = fingerprints(lasts, log.rewards, log.next_observations)
    keys = mixed(mixed(np.add.reduceat(steps, firsts) + outcomes) + openings)
    _, originals, kinds, counts = np.unique_all(keys)
    earlier, several_steps = _earlier(keys), len(log) > 1.1 * len(firsts)
    if several_steps and len(np.unique(outcomes)) >= max(0.9 * len(counts), _FEWEST_EPISODES):
        # Episodes that differ at all end differently, so equal ones are no accident.
        return earlier > 0
    # Where the whole log is there several times, one copy gives the same estimate.
    times = int(np.gcd.reduce(counts))
    if times > 1 and len(counts) > 2 and (lasts - firsts + 1)[originals].sum() >= _FEWEST_ROWS:
        return np.asarray(earlier >= counts[kinds] // times)
    periods = (len(keys) // part for part in range(times, 0, -1) if times % part == 0)
    period = next(size for size in periods if np.array_equal(keys[size:], keys[:-size]))
    if _FEWEST_ROWS <= period < len(keys):
        return np.arange(len(keys)) >= period
    return _repeated_runs(keys) & several_steps


def without_repeated_episodes(log: Transitions) -> Transitions:
    """Keep one of each episode that was copied. Those that a small task repeats by chance all stay."""
    if not (log.ordered or log.start_observations is not None) or not (copies := _copies(log)).any():
        return log
    note = f"{copies.sum():,} episodes were dropped as copies of others (--repeats keep counts them all)"
    return log.only(~copies[log.episodes], note)
