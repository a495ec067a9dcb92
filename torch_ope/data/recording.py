"""From the arrays that a reader found to `Transitions`: the rows' order, their end flags and successors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_ope.data.columns import as_columns, flags, scalars
from torch_ope.data.names import END_FLAGS, LABELS, NAME_THEM, listed
from torch_ope.data.repairs import Origin
from torch_ope.data.repairs.states import after_first, ages, fingerprints
from torch_ope.data.streaming import picked
from torch_ope.data.transitions import Doubt, Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array
from torch_ope.options.logs import LogOptions
from torch_ope.spaces import Spaces

if TYPE_CHECKING:
    from torch_ope.data.tables.codebook import Codebook

_STEP = ("observations", "actions", "rewards", "next_observations")
_FLAGS = (*END_FLAGS, "episode_starts", "ends", "headless")
_KEYS = (*LABELS, "step")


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


def _labels(columns: dict[str, Any]) -> Array:
    return np.column_stack([columns[role] for role in LABELS if role in columns] or [0 * columns["step"]])


def _same(labels: Array) -> Array:
    """Whether each row but the last has the next one's labels."""
    return np.asarray((labels[1:] == labels[:-1]).all(1))


def _time_order(columns: dict[str, Any]) -> Array | None:
    """The rows by environment, episode and step, each once. None if they stand so already."""
    labels, steps = _labels(columns), columns.get("step")
    going_on = _same(labels) if steps is None else _same(labels) & (np.diff(steps) > 0)
    openings = labels[np.append(True, ~going_on)]
    if len(np.unique(fingerprints(np.arange(len(openings)), openings))) == len(openings):
        return None
    if steps is not None:
        order = np.lexsort([steps, *labels.T[::-1]])
        ties = np.flatnonzero(_same(labels[order]) & (np.diff(steps[order]) == 0))
        content = [columns[name] for name in _STEP if name in columns]
        if (fingerprints(order[ties], *content) == fingerprints(order[ties + 1], *content)).all():
            return np.delete(order, ties + 1)
    # Steps that repeat under one label count the episodes' own, so only the file can tell their order.
    return np.lexsort(labels.T[::-1]) if np.ptp(labels, axis=0).any() else None


def _by_steps(columns: dict[str, Any], same: Array, source: str, any_order: bool) -> dict[str, Array]:
    """What a step column shows: where episodes end, which lack their start, and each row's age."""
    steps, strides = columns["step"], np.diff(columns["step"])
    rises, restarts = same & (strides > 0), steps[1:] == steps.min()
    rows = np.flatnonzero(same & (strides == 0) & ~restarts)
    content = [columns[name] for name in _STEP if name in columns]
    rises[rows] = fingerprints(rows, *content) == fingerprints(rows + 1, *content)
    # One episode may lose its first rows, but in many the steps are those of episodes that are mixed up.
    if (odd := same & ~rises & ~restarts).sum() > (~rises).sum() // 5 and not any_order:
        cause = f"an episode goes from step {steps[odd.argmax()]} to step {steps[odd.argmax() + 1]}"
        remedy = "Add columns 'env' and 'episode' that tell episodes apart, or give --starts"
        raise InputError(source, cause, remedy)
    ends = np.append(~rises, True)
    found, first = {"ends": ends}, steps[np.arange(len(steps)) + 1 - ages(ends)]
    if (first[ends] == steps.min()).mean() > 0.75:
        found["headless"] = first != steps.min()
    stride = np.median(strides[rises]) if rises.any() else 1
    # Steps with no usual stride are times, which only give the order.
    gaps = rises & (strides > 1.5 * stride)
    if (
        stride
        and gaps.sum() <= rises.sum() / 4
        and np.allclose(strides[rises & ~gaps & (strides > 0)], stride)
    ):
        found |= {"gaps": np.append(gaps, False), "ages": np.rint((steps - first) / stride) + 1}
    return found


def _episodes(columns: dict[str, Any], source: str, any_order: bool) -> tuple[dict[str, Array], bool]:
    """`ends` and more from the labels and `episode_starts`, and whether every episode's end is among them."""
    found: dict[str, Array] = {name: columns[name] for name in ("ends", "headless") if name in columns}
    same, complete = np.ones(len(columns["rewards"]) - 1, bool), "episode" in columns
    if columns.keys() & set(_KEYS):
        same = _same(_labels(columns))
        found["ends"] = np.append(~same, True)
    if "step" in columns:
        found |= _by_steps(columns, same, source, any_order)
        complete |= bool((same & found["ends"][:-1]).any())
    if (starts := columns.get("episode_starts")) is not None:
        found["ends"], complete = np.append(starts[1:], True) | found.get("ends", False), True
        found["headless"] = (starts.cumsum() == 0) & starts[1:].any()
    return found, complete


def _check_last_rewards(rewards: Array, cut: Array, source: str) -> None:
    """Refuse to drop the `cut` rows for want of successors, if they earn what no other row does."""
    if cut.all() or cut.sum() < 5:
        return
    others = rewards[~cut]
    if (np.abs(rewards[cut] - others.mean()) > np.ptp(others) + 3 * others.std() + 1e-9).mean() > 0.02:
        cause = "the rows at the time limit earn what no other row does, as if the task ended there"
        remedy = "If it did, pass --time_limit 0 and observe the step; if not, add next_observations"
        raise InputError(source, cause, remedy)


def _end_flags(
    columns: dict[str, Any], episodes: dict[str, Array], complete: bool, limit: int | None, source: str
) -> tuple[Array, Array]:
    """`terminated` and `truncated`, from whichever flags there are, and the time limit if it is known."""
    never = np.zeros(len(columns["rewards"]), bool)
    timeouts, ends = columns.get("timeouts", never), episodes.get("ends", never)
    if columns.keys() & {"terminals", "dones"}:
        dones = columns.get("dones", never)
        terminated = columns.get("terminals", dones & ~timeouts)
        truncated = timeouts | ((dones | ends) & ~terminated)
        if complete or columns.keys() & {"next_observations", "timeouts", "dones"}:
            return terminated, truncated
        if limit is None:
            cause = (
                "with neither 'timeouts' nor 'next_observations', a reset at a time limit looks like a step"
            )
            remedy = "Add either array, or give the limit with --env or --time_limit (0 for none)"
            raise InputError(source, cause, remedy)
        at_limit = ages(terminated | truncated) % limit == 0 if limit else never
        return terminated, truncated | (at_limit & ~terminated)
    if not complete:
        cause = f"it lacks terminals, or a column of episodes (it has {listed(columns)})"
        raise InputError(
            source, cause, f"{NAME_THEM}. If each row is an episode, pass --horizon 1 or --time_limit 1"
        )
    if "timeouts" not in columns:
        lengths = episodes.get("ages", ages(ends)) * ends
        if limit is None:
            cause = "no flag says which episodes terminated, and which were cut"
            remedy = f"Pass --time_limit N if those of N steps were cut (the longest has {lengths.max():.0f})"
            raise InputError(source, cause, f"{remedy}, or --time_limit 0 if none was")
        timeouts = ends & (lengths == limit) & (lengths.max() == limit)
        # Where nothing else terminates, the last episode is short because the recording stopped.
        timeouts[-1] |= timeouts.any() and (timeouts == ends)[:-1].all()
        if "next_observations" not in columns:
            _check_last_rewards(columns["rewards"].ravel(), timeouts, source)
    return ends & ~timeouts, timeouts


def _checked(recording: Recording, source: str) -> dict[str, Any]:
    known = (*_STEP, *_FLAGS, *_KEYS, "propensity", "table_rows")
    columns = as_columns({name: recording.arrays[name] for name in known if name in recording.arrays}, source)
    if recording.table is not None:
        rows = np.arange(len(columns["rewards"]))
        columns.setdefault("table_rows", np.column_stack([rows, 0 * rows - 1]))
    if "step" in columns:
        steps = scalars(columns["step"], "step", source)
        columns["step"] = steps if steps.dtype.kind == "f" else steps.astype(np.int64)
    return columns | {name: flags(columns[name], name, source) for name in _FLAGS if name in columns}


def assembled(
    recording: Recording, source: str, options: LogOptions, limit: int | None, horizon: int | None
) -> tuple[Transitions, Origin]:
    """The log as it stands, before any repair. `limit` is the time limit: 0 for none, or None if unknown."""
    columns, notes = _checked(recording, source), recording.notes
    if not columns.keys() & set(END_FLAGS) and (limit or horizon) == 1:
        columns = {name: columns[name] for name in columns if name not in (*_KEYS, "episode_starts")}
        columns["terminals"] = columns["dones"] = np.ones(len(columns["rewards"]), bool)
        columns.setdefault("next_observations", columns["observations"])
        notes += ("each row is an episode",)
    if columns.keys() & set(_KEYS) and (order := _time_order(columns)) is not None:
        repeats = len(columns["rewards"]) - len(order)
        notes += (
            "the rows were sorted by episode and step"
            + f", and {repeats:,} repeated rows dropped" * bool(repeats),
        )
        columns = {name: picked(column, order) for name, column in columns.items()}

    shifted = "next_observations" not in columns
    starts_given = options.gives_starts or recording.start_observations is not None
    episodes, complete = _episodes(columns, source, starts_given and not shifted)
    terminated, truncated = _end_flags(columns, episodes, complete, limit, source)
    if shifted:
        following = np.roll(np.arange(len(terminated)), -1)
        columns["next_observations"] = picked(columns["observations"], following)
        if "table_rows" in columns:
            columns["table_rows"][:, 1] = np.where(
                terminated | truncated, -1, columns["table_rows"][following, 0]
            )
    steps: dict[str, Any] = {name: columns[name] for name in _STEP}
    log = Transitions(
        **steps,
        terminated=terminated,
        truncated=truncated,
        start_observations=recording.start_observations,
        spaces=recording.spaces,
        source=source,
        notes=notes,
        propensities=columns.get("propensity"),
        codebook=recording.codebook,
        table=recording.table,
        table_rows=columns.get("table_rows"),
    )

    unusable = {}
    if not starts_given and "headless" in episodes:
        if episodes["headless"].all():
            raise InputError(source, "every episode's start is missing or overwritten", "Give --starts")
        unusable["their episode's start is missing"] = episodes["headless"]
    if shifted and "gaps" in episodes:
        unusable["the next step is missing"] = episodes["gaps"] & ~terminated
    # Rows that are all terminal are episodes of one step, whatever groups them.
    if complete and not terminated.all():
        unusable["their episode had terminated"] = after_first(terminated, episodes["ends"] | truncated)
    origin = Origin(
        shifted=shifted,
        real_successors=recording.real_successors,
        both_flags="timeouts" in columns,
        delimited=complete,
        numbered=complete and "step" in columns,
        trusted=recording.trusted,
    )
    reasons = [reason for reason, rows in unusable.items() if rows.any()]
    if reasons:
        dropped = np.logical_or.reduce(list(unusable.values()))
        log = log.only(~dropped, f"{dropped.sum():,} rows were dropped, since {', or '.join(reasons)}")
    return log, origin
