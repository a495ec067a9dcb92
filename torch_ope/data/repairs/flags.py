"""End flags that do not mean what they say: autoreset rows, time limits, and ends that reset nothing."""

import numpy as np

from torch_ope.data.columns import same_rows
from torch_ope.data.repairs.states import after_first, distances, fingerprints, is_continuous
from torch_ope.data.transitions import Doubt, Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array, thinned

# Where a log has both flags, shorter episodes of one length are taken to be the task's own.
_SHORTEST_LIMIT = 50
_SAMPLE = 4096
_GIVE_STARTS = "Give --starts a file of states or env, or pass --starts first if episodes do begin there"


def _runs_on(log: Transitions, ends: Array) -> Array:
    """Whether the row after each of `ends` starts at its successor."""
    # In a small discrete space, a few episodes can end in a start state by chance.
    constant = (thinned(log.observations, _SAMPLE) == log.observations[:1]).all()
    if constant or (len(ends) < 20 and not is_continuous(log)):
        return np.zeros(len(ends), bool)
    return same_rows(log.next_observations[ends], log.observations[ends + 1])


def _most_of(log: Transitions, ends: Array, shifted: bool) -> float:
    """How many of `ends` must show a sign for it to be the recorder's doing. Its very last ones never do."""
    return len(ends) * (0.4 if not shifted and is_continuous(log) else 0.8)


def stores_resets(log: Transitions) -> bool:
    """Whether each episode's last successor is the next episode's start."""
    ends = np.flatnonzero(log.ends[:-1])
    return bool(_runs_on(log, ends).sum() > _most_of(log, ends, False))


def _resets_come_late(log: Transitions, after: Array) -> bool:
    """Whether the rows `after` the ends look like last observations, and not like start states."""
    some = thinned(after[after < len(log) - 1], _SAMPLE)
    if len(some) < 2:
        return False
    before, later = distances(log, some - 1, some), distances(log, some, some + 1)
    if (later > before).sum() > 2 * (later < before).sum() + 1:
        return True
    # States may be labels, with no distance. Terminal ones recur, but no episode acts in them.
    final = fingerprints(some[log.terminated[some - 1]], log.observations)
    others = fingerprints(thinned(np.delete(np.arange(len(log)), after), _SAMPLE), log.observations)
    return 0 < 2 * len(np.unique(final)) <= len(final) and not np.isin(final, others).any()


def autoreset_rows(log: Transitions, shifted: bool, told: bool | None) -> Array:
    """The rows that lead from an episode's last observation to the next one's first, and earn 0."""
    ends = np.flatnonzero(log.ends[:-1])
    after = ends + 1
    runs_on = same_rows(log.next_observations[ends], log.observations[after]) if told else _runs_on(log, ends)
    rows = after[runs_on & (log.rewards[after] == 0) & ~log.terminated[after]]
    if len(rows) <= _most_of(log, ends, shifted):
        if told:
            cause = "its episodes are not followed by rows that start at their last observation and earn 0"
            raise InputError(log.source, cause, "Leave out --autoreset")
        return rows[:0]
    # The first row is a real first step, so it shows whether those earn anything.
    zeros = (np.count_nonzero(log.rewards == 0) - len(rows)) / (len(log) - len(rows))
    if told or (log.rewards[0] != 0 and zeros < 0.5 and zeros ** len(rows) < 1e-3):
        return rows
    if log.rewards[after].any() or (shifted and not _resets_come_late(log, after)):
        return rows[:0]
    raise InputError(
        log.source,
        f"the row after each episode, such as row {rows[0]}, starts where that one ended and earns 0",
        "Pass --autoreset true if these are a vector environment's reset rows, or else --autoreset false",
    )


def _stays_near(log: Transitions, ends: Array, starts: Array) -> float:
    """The share of `ends` from which the next row is a mere step away, and one of the `starts` is far."""
    ends, inner = thinned(ends, _SAMPLE), thinned(np.flatnonzero(~log.ends[:-1]), _SAMPLE)
    if not len(ends) or not len(inner):
        return 0
    step, jumps = np.quantile(distances(log, inner, inner + 1), 0.95), distances(log, ends, ends + 1)
    far = distances(log, ends, np.resize(thinned(starts, _SAMPLE), len(ends)))
    return float(((jumps <= 2 * step) & (3 * jumps < far)).mean())


def without_rows_past_termination(log: Transitions) -> tuple[Transitions, list[Doubt]]:
    """Drop the rows between a termination and the reset, as at antmaze's goal or in padded episodes."""
    ends = np.flatnonzero(log.terminated[:-1] & ~log.truncated[:-1])
    starts = np.append(0, np.flatnonzero(log.truncated[:-1]) + 1)
    if len(ends) < 5 or log.terminated[starts].mean() > 0.1:
        return log, []
    # The flag may stay on for several rows.
    held, last = ends[log.terminated[ends + 1]], ends[~log.terminated[ends + 1]]
    padded = len(held) >= 5 and len(last) and _runs_on(log, held).mean() > 0.9 > _runs_on(log, last).mean()
    mostly_held = len(held) > len(last) and (len(starts) >= 10 or _stays_near(log, held, starts) > 0.8)
    if not (padded or mostly_held or _stays_near(log, ends, starts) > 0.8):
        return log, []
    if not padded and len(starts) < 10:
        cause = f"the rows after its terminations, such as row {ends[0] + 1}, seem to go on with no reset"
        return log, [Doubt("starts", cause, _GIVE_STARTS)]
    resets = log.truncated.copy()
    if padded or not ((log.terminated & log.truncated)[:-1].any() or _stays_near(log, last, starts) > 0.5):
        resets[last] = True
    past = after_first(log.terminated, resets)
    note = f"{past.sum():,} rows were dropped, since they follow a termination and no reset"
    return log.only(~past, note, truncated=log.truncated & ~log.terminated), []


def start_doubts(log: Transitions) -> list[Doubt]:
    """Any sign that timeouts reset nothing, as in maze2d, so that the rows after them are no start states."""
    ends = thinned(np.flatnonzero(log.truncated[:-1] & ~log.terminated[:-1]), _SAMPLE)
    if len(ends) < 8 or _stays_near(log, ends, np.roll(ends + 1, len(ends) // 2)) < 0.7:
        return []
    cause = "the rows go on through its timeouts with no reset, so the start states are unknown"
    return [Doubt("starts", cause, _GIVE_STARTS)]


def _terminations_at(log: Transitions, limit: int) -> Array:
    """The terminations after `limit` steps, unless an episode as long shows them to be real."""
    rows = np.flatnonzero(log.ends)
    lengths, whole, terminated = np.diff(rows, prepend=-1), _unbroken(log, rows), log.terminated[rows]
    if (whole & ((lengths > limit) | ((lengths == limit) & ~terminated & (rows < len(log) - 1)))).any():
        return rows[:0]
    # An episode that lost rows seems shorter than it was, and longer if it lost its end.
    slack = 0 if whole.all() else 2 + 3 * limit * log.breaks.mean()
    return rows[terminated & (lengths >= limit - slack)]


def _unbroken(log: Transitions, ends: Array) -> Array:
    """Whether the episode that closes at each of `ends` has no break in its chain of rows."""
    breaks = np.append(0, log.breaks.cumsum()) * log.ordered
    return np.asarray(np.diff(breaks[ends], prepend=0) == 0)


def time_limit_rows(log: Transitions, limit: int | None) -> Array:
    """The terminations that are a known time limit's. Episodes of one step are a bandit's, and do end."""
    return _terminations_at(log, limit) if limit and limit > 1 and log.ends.any() else np.zeros(0, int)


def time_limit_doubts(log: Transitions, both_flags: bool) -> list[Doubt]:
    """Any sign of an unknown time limit: terminations that pile up at the greatest length."""
    rows = np.flatnonzero(log.ends)
    lengths = np.diff(rows, prepend=-1)[_unbroken(log, rows)]
    longest = int(lengths.max(initial=0))
    count, before = int((lengths == longest).sum()), int((lengths == longest - 1).sum())
    if longest < _SHORTEST_LIMIT and (both_flags or longest < 2 or count <= before + 2 * before**0.5):
        return []
    if (count := min(count, len(_terminations_at(log, longest)))) < 3 - (longest >= 200):
        return []
    cause = f"{count} episodes terminate at step {longest} and none is longer, as if a time limit cut them"
    remedy = f"Pass --time_limit {longest} if it did, or --time_limit 0 if nothing can be earned after that"
    return [Doubt("time_limit", cause, remedy)]
