"""From the arrays that a reader found to `Transitions`: the rows' order, their end flags and successors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_ope.data.columns import as_columns, flags, scalars
from torch_ope.data.names import END_FLAGS, NAME_THEM
from torch_ope.data.repairs import Origin
from torch_ope.data.repairs.labels import KEYS, TRANSITION, Episodes, episodes_of, time_order
from torch_ope.data.repairs.states import after_first, ages
from torch_ope.data.streaming import picked
from torch_ope.data.transitions import Doubt, Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array
from torch_ope.options.logs import LogOptions
from torch_ope.spaces import Spaces

if TYPE_CHECKING:
    from torch_ope.data.tables.codebook import Codebook

_FLAGS = (*END_FLAGS, "episode_starts", "ends", "headless")


@dataclass(frozen=True)
class Recording:
    """A log as its format stores it: arrays under the names of their roles, with one row a step.

    A reader may add two flags: `ends` where the recording stops, and `headless` on the rows of an episode
    whose start is missing. `trusted` and `real_successors` are as in `Origin`, and the other
    fields as in `Transitions`.
    """

    arrays: dict[str, Any]
    notes: tuple[str, ...] = ()
    spaces: Spaces | None = None
    start_observations: Any = None
    real_successors: bool = False
    trusted: bool = False
    doubts: tuple[Doubt, ...] = ()
    codebook: Codebook | None = None
    table: Any = None


def _check_last_rewards(rewards: Array, cut: Array, source: str) -> None:
    """Refuse to drop the `cut` rows for want of successors, if they earn what no other row does."""
    if cut.all() or cut.sum() < 5:
        return
    others = rewards[~cut]
    if (np.abs(rewards[cut] - others.mean()) > np.ptp(others) + 3 * others.std() + 1e-9).mean() > 0.02:
        cause = "the rows at the time limit earn what no other row does, as if the task ended there"
        remedy = "If it did, pass --time_limit 0 and observe the step; if not, add next_observations"
        raise InputError(source, cause, remedy)


def _timeouts_by_length(columns: dict[str, Any], episodes: Episodes, limit: int | None, source: str) -> Array:
    """For a log with no end flag: the last rows of the episodes that reach the time `limit`."""
    lengths = episodes.ages * episodes.ends
    longest = int(lengths.max())
    remedy = f"Pass --time_limit N if those of N steps were cut (the longest has {longest}), or 0 if none was"
    if limit is None:
        raise InputError(source, "no flag says which episodes terminated, and which were cut", remedy)
    timeouts = episodes.ends & (lengths == limit)
    if longest > limit:
        # Longer episodes show that the limit cut none, unless so many end at it that it must have.
        if timeouts.sum() > 2 * (episodes.ends & (abs(lengths - limit) == 1)).sum() + 5:
            cause = f"{timeouts.sum():,} episodes stop at the limit, but one has {longest} steps"
            raise InputError(source, cause, "Check that no two episodes have one label, or add end flags")
        return np.zeros_like(timeouts)
    # Where nothing else terminates, the last episode is short because the recording stopped.
    timeouts[-1] |= timeouts.any() and (timeouts == episodes.ends)[:-1].all()
    if "next_observations" not in columns:
        _check_last_rewards(columns["rewards"].ravel(), timeouts, source)
    return timeouts


def _end_flags(
    columns: dict[str, Any], episodes: Episodes, limit: int | None, source: str
) -> tuple[Array, Array]:
    """`terminated` and `truncated`, from whichever flags there are, and the time limit if it is known."""
    if not columns.keys() & {"terminals", "dones"}:
        if not episodes.complete:
            remedy = f"{NAME_THEM}. If each row is an episode, pass --horizon 1 or --time_limit 1"
            raise InputError(source, "it lacks terminals, or a column of episodes", remedy)
        cut = (
            columns["timeouts"]
            if "timeouts" in columns
            else _timeouts_by_length(columns, episodes, limit, source)
        )
        return episodes.ends & ~cut, cut
    never = np.zeros_like(episodes.ends)
    timeouts, dones = columns.get("timeouts", never), columns.get("dones", never)
    terminated = columns.get("terminals", dones & ~timeouts)
    truncated = timeouts | ((dones | episodes.ends) & ~terminated)
    if episodes.complete or columns.keys() & {"next_observations", "timeouts", "dones"}:
        return terminated, truncated
    if limit is None:
        cause = "with neither 'timeouts' nor 'next_observations', a reset at a time limit looks like a step"
        remedy = "Add either array, or give the limit with --env or --time_limit (0 for none)"
        raise InputError(source, cause, remedy)
    at_limit = ages(terminated | truncated) % limit == 0 if limit else never
    return terminated, truncated | (at_limit & ~terminated)


def _checked(recording: Recording, source: str) -> dict[str, Any]:
    known = (*TRANSITION, *_FLAGS, *KEYS, "propensity", "table_rows")
    columns = as_columns({name: recording.arrays[name] for name in known if name in recording.arrays}, source)
    if recording.table is not None:
        rows = np.arange(len(columns["rewards"]))
        columns.setdefault("table_rows", np.column_stack([rows, np.full_like(rows, -1)]))
    if "step" in columns:
        steps = scalars(columns["step"], "step", source)
        columns["step"] = steps if steps.dtype.kind == "f" else steps.astype(np.int64)
    return columns | {name: flags(columns[name], name, source) for name in _FLAGS if name in columns}


def _in_order(columns: dict[str, Any], one_step: bool) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The columns in time order, and notes. With `one_step` and no end flag, each row is an episode."""
    if one_step and not columns.keys() & set(END_FLAGS):
        ends = np.ones(len(columns["rewards"]), bool)
        kept = {name: column for name, column in columns.items() if name not in (*KEYS, "episode_starts")}
        kept.setdefault("next_observations", kept["observations"])
        return kept | {"terminals": ends}, ("each row is an episode",)
    if not columns.keys() & set(KEYS) or (order := time_order(columns)) is None:
        return columns, ()
    notes = ["the rows were sorted by episode and step"] if (np.diff(order) < 0).any() else []
    if repeats := len(columns["rewards"]) - len(order):
        notes.append(f"{repeats:,} repeated rows were dropped")
    return {name: picked(column, order) for name, column in columns.items()}, tuple(notes)


def _with_next_rows_as_successors(columns: dict[str, Any], unknown: Array) -> dict[str, Any]:
    """The rows where that is `unknown` get a filler, which repairs drop unless it follows a termination."""
    following = np.roll(np.arange(len(unknown)), -1)
    columns = columns | {"next_observations": picked(columns["observations"], following)}
    if "table_rows" in columns:
        rows = columns["table_rows"][:, 0]
        columns["table_rows"] = np.column_stack([rows, np.where(unknown, -1, rows[following])])
    return columns


def _usable(log: Transitions, episodes: Episodes, shifted: bool, starts_given: bool) -> Transitions:
    """The log without the rows that its labels show to be of no use."""
    unusable = {
        "their episode's start is missing": episodes.headless & (not starts_given),
        "the next step is missing": episodes.gaps & ~log.terminated & shifted,
    }
    if episodes.headless.all() and not starts_given:
        raise InputError(log.source, "every episode's start is missing or overwritten", "Give --starts")
    # Rows that are all terminal are episodes of one step, whatever groups them.
    if episodes.complete and not log.terminated.all():
        unusable["their episode had terminated"] = after_first(log.terminated, episodes.ends | log.truncated)
    if not (reasons := [reason for reason, rows in unusable.items() if rows.any()]):
        return log
    dropped = np.logical_or.reduce(list(unusable.values()))
    return log.only(~dropped, f"{dropped.sum():,} rows were dropped, since {', or '.join(reasons)}")


def assembled(
    recording: Recording, source: str, options: LogOptions, limit: int | None, horizon: int | None
) -> tuple[Transitions, Origin]:
    """The log as it stands, before any repair. `limit` is the time limit: 0 for none, or None if unknown."""
    columns, notes = _in_order(_checked(recording, source), one_step=(limit or horizon) == 1)
    shifted = "next_observations" not in columns
    starts_given = options.gives_starts or recording.start_observations is not None
    episodes = episodes_of(columns, source, any_order=starts_given and not shifted)
    terminated, truncated = _end_flags(columns, episodes, limit, source)
    if shifted:
        columns = _with_next_rows_as_successors(columns, terminated | truncated)
    steps: dict[str, Any] = {name: columns[name] for name in TRANSITION}
    log = Transitions(
        **steps,
        terminated=terminated,
        truncated=truncated,
        start_observations=recording.start_observations,
        spaces=recording.spaces,
        source=source,
        notes=recording.notes + notes,
        propensities=columns.get("propensity"),
        codebook=recording.codebook,
        table=recording.table,
        table_rows=columns.get("table_rows"),
    )
    origin = Origin(
        shifted=shifted,
        real_successors=recording.real_successors,
        both_flags="timeouts" in columns,
        delimited=episodes.complete,
        numbered=episodes.complete and "step" in columns,
        trusted=recording.trusted,
    )
    return _usable(log, episodes, shifted, starts_given), origin
