"""Mistakes in a log that would silently give a wrong value.

One whose meaning is certain is repaired, with a note. Another becomes a doubt, which stops an evaluation
until the option that it names settles it.
"""

from typing import Literal

import numpy as np

from torch_ope.data.transitions import Doubt, Transitions, same_rows
from torch_ope.errors import InputError
from torch_ope.observations import Array, fields, thinned
from torch_ope.options.logs import LogOptions

Successors = Literal["real", "stored", "shifted"]
"""Known to be real, stored by another tool that may have put resets there, or taken from the next row."""

_MOST_ENVS = 1024
# Shorter episodes of one length are more likely to be a task's own than a time limit's.
_SHORTEST_LIMIT = 50


def ages(ends: Array) -> Array:
    """Each row's number in its episode, from 1."""
    rows = np.arange(len(ends))
    return rows + 1 - np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))


def _continuous(log: Transitions) -> list[Array]:
    return [part for part in fields(log.observations).values() if part.dtype.kind == "f" or part.ndim > 2]


def _apart(log: Transitions) -> Transitions:
    """A vector environment's rows, which take turns, with each environment's together."""
    rows = thinned(np.arange(len(log) // 2), 256)
    rows = rows[~log.ends[rows]]
    if len(rows) < 16:
        return log
    for stride in range(1, min(_MOST_ENVS, len(log) // 2) + 1):
        follows = same_rows(log.next_observations[rows], log.observations[rows + stride]).mean()
        if follows > 0.9 or (stride == 1 and follows > 0.75):
            if stride == 1:
                break
            last = np.arange(len(log)) >= len(log) - stride
            order = np.argsort(np.arange(len(log)) % stride, kind="stable")
            note = f"the rows of {stride} environments took turns, and were put apart"
            return log.only(order, note, truncated=log.truncated | (last & ~log.terminated))
    return log


def _runs_on(log: Transitions, ends: Array) -> Array:
    """Whether the row after each of `ends` starts at its successor."""
    # In a small discrete space, a few episodes can end in a start state by chance.
    if (len(ends) < 20 and not _continuous(log)) or (
        thinned(log.observations, 4096) == log.observations[:1]
    ).all():
        return np.zeros(len(ends), bool)
    return same_rows(log.next_observations[ends], log.observations[ends + 1])


def _most(log: Transitions, ends: Array, successors: Successors) -> float:
    """How many of `ends` make a habit. Those that close one environment's recording never show it."""
    return len(ends) * (0.4 if successors != "shifted" and _continuous(log) else 0.8)


def _autoresets(log: Transitions, ends: Array, successors: Successors, told: bool | None) -> Array:
    """The rows that lead from an episode's last observation to the next one's first, and earn 0."""
    after = ends + 1
    runs_on = same_rows(log.next_observations[ends], log.observations[after]) if told else _runs_on(log, ends)
    rows = after[runs_on & (log.rewards[after] == 0) & ~log.terminated[after]]
    if len(rows) <= _most(log, ends, successors):
        if told:
            cause = "its episodes are not followed by rows that start at their last observation and earn 0"
            raise InputError(log.source, cause, "Leave out --autoreset")
        return rows[:0]
    # The first row is a real first step, so it shows whether those earn anything.
    zeros = (np.count_nonzero(log.rewards == 0) - len(rows)) / (len(log) - len(rows))
    if told or (log.rewards[0] != 0 and zeros < 0.5 and zeros ** len(rows) < 1e-3):
        return rows
    if successors == "shifted" or log.rewards[after].any():
        return rows[:0]
    raise InputError(
        log.source,
        f"the row after each episode, such as row {rows[0]}, starts where that one ended and earns 0",
        "Pass --autoreset true if these are a vector environment's reset rows, or else --autoreset false",
    )


def _are_fillers(log: Transitions, rows: Array) -> bool:
    """Whether these rows' successors only fill a place, with their own observations or the next rows'."""
    following = log.next_observations[rows]
    return any(same_rows(following, log.observations[(rows + shift) % len(log)]).all() for shift in (0, 1))


def _time_limits(log: Transitions, limit: int | None, examine: bool) -> tuple[Array, list[Doubt]]:
    """The terminations at `limit` steps, unless the log tells the two apart there; or else any doubt."""
    rows = np.flatnonzero(log.ends)
    lengths, terminated = np.diff(rows, prepend=-1), log.terminated[rows]

    def suspects(length: int) -> Array:
        told_apart = ((lengths == length) & ~terminated & (rows < len(log) - 1)).any()
        told_apart |= (lengths > length).any()
        return rows[(lengths == length) & terminated & ~told_apart]

    if limit and len(cut := suspects(limit)):
        return cut, []
    longest = int(lengths.max(initial=0))
    if examine and longest >= _SHORTEST_LIMIT and (count := len(suspects(longest))) >= 3 - (longest >= 200):
        cause = (
            f"{count} episodes terminate at step {longest} and none is longer, as if a time limit cut them"
        )
        remedy = (
            f"Pass --time_limit {longest} if it did, or --time_limit 0 if nothing can be earned after that"
        )
        return rows[:0], [Doubt("time_limit", cause, remedy)]
    return rows[:0], []


def _without(log: Transitions, cut: Array) -> Transitions:
    """Drop the rows that were `cut` off, whose true successors are not in the log."""
    if cut.all():
        raise InputError(log.source, "no row has a successor", "Add an array 'next_observations'")
    if not cut.any():
        return log
    note = f"{cut.sum():,} last rows were dropped, since their successors are not stored"
    return log.only(~cut, note, truncated=(log.truncated | np.append(cut[1:], False)) & ~log.terminated)


def _looks_shuffled(log: Transitions) -> bool:
    """Whether no coordinate tends to be any nearer in the next row, or further, than three rows on."""
    rows = thinned(np.flatnonzero(~(log.ends[:-3] | log.ends[1:-2] | log.ends[2:-1])), 4096)
    if len(rows) < 1000 or not (parts := _continuous(log)):
        return False

    def at(lag: int) -> Array:
        sampled = (part[rows + lag].reshape(len(rows), -1)[:, :: part[0].size // 256 + 1] for part in parts)
        return np.concatenate(list(sampled), 1, dtype=float)

    signs = np.sign(np.abs(at(3) - at(0)) - np.abs(at(1) - at(0)))
    return bool(signs.any() and (signs.sum(0) ** 2 <= 4**2 * np.abs(signs).sum(0)).all())


def repaired(
    log: Transitions, options: LogOptions, env_limit: int | None, successors: Successors
) -> Transitions:
    """A log whose `doubts` are not None has been here before, or was recorded by a tool that makes none."""
    fresh, asked = log.doubts is None, {doubt.option for doubt in log.doubts or ()}
    doubts = [doubt for doubt in log.doubts or () if doubt.option == "observations"]
    if fresh and successors != "shifted":
        log = _apart(log)
    if successors == "shifted" and _looks_shuffled(log):
        cause = (
            "it has no 'next_observations', and each row is unrelated to the next, as if they were shuffled"
        )
        remedy = (
            "Put the rows in time order, or add successors; if they are in order, pass --observations as-is"
        )
        doubts.append(Doubt("observations", cause, remedy))

    ends = np.flatnonzero(log.ends[:-1])
    sought = options.autoreset or (fresh and options.autoreset is None)
    resets = _autoresets(log, ends, successors, options.autoreset) if sought else ends[:0]
    stored_resets = successors == "stored" and bool(_runs_on(log, ends).sum() > _most(log, ends, successors))
    false_successors = not len(resets) and (successors == "shifted" or stored_resets)
    if len(resets):
        log = log.only(np.delete(np.arange(len(log)), resets), f"{len(resets):,} autoreset rows were removed")

    examine = options.time_limit is None and (fresh or "time_limit" in asked)
    unknown = log.truncated & false_successors
    unknown[-1] = false_successors or successors == "shifted"
    unknown &= ~log.terminated
    marked, found = _time_limits(log, env_limit if examine else options.time_limit, examine)
    if len(marked):
        cut = np.isin(np.arange(len(log)), marked)
        note = f"{len(marked):,} terminations were read as the time limit"
        log = log.only(slice(None), note, terminated=log.terminated & ~cut, truncated=log.truncated | cut)
        unknown |= cut & (false_successors or _are_fillers(log, marked))
    log = _without(log, unknown)
    doubts = [doubt for doubt in doubts if options.observations == "auto"] + found
    return log.noting(doubts=tuple(doubts))
