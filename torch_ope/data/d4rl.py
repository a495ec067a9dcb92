"""D4RL's named arrays, which `.npz` and `.hdf5` logs share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from torch_ope.data.transitions import COLUMNS, Transitions, checked_columns, flags, same_rows
from torch_ope.errors import InputError
from torch_ope.observations import Array, fields
from torch_ope.spaces import Spaces

FORMAT = 1

_NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
_REQUIRED = ("observations", "actions", "rewards", "terminals")
# Other tools' names for `timeouts`. Passing over one would lose the episodes' ends without a word.
_NOT_TIMEOUTS = ("truncated", "truncations", "timeout")


def to_arrays(log: Transitions) -> dict[str, Any]:
    """The arrays that a file holds: D4RL's, this format's version, and the spaces where known."""
    arrays = {name: getattr(log, column) for name, column in zip(_NAMES, COLUMNS, strict=True)}
    arrays["torch_ope_format"] = np.array(FORMAT)
    if log.start_observations is not None:
        arrays["start_observations"] = log.start_observations
    if log.spaces is not None:
        arrays["torch_ope_spaces"] = np.array(log.spaces.to_json().encode())
    return arrays


def from_arrays(arrays: Mapping[str, Any], source: str, time_limit: int | None = None) -> Transitions:
    """Build a log. `time_limit` finds the timeouts where the arrays hold no other trace of them."""
    if (version := int(np.asarray(arrays.get("torch_ope_format", FORMAT)))) > FORMAT:
        raise InputError(source, f"its format, {version}, is newer than this release", "Upgrade torch_ope")
    needed = _REQUIRED + (("timeouts",) if any(name in arrays for name in _NOT_TIMEOUTS) else ())
    if missing := [name for name in needed if name not in arrays]:
        cause = f"it lacks {', '.join(missing)} (it holds {', '.join(list(arrays)[:12]) or 'nothing'})"
        raise InputError(source, cause, f"Name the arrays as D4RL does: {', '.join(_NAMES)}")

    columns = checked_columns({name: arrays[name] for name in _NAMES if name in arrays}, source)
    observations = columns["observations"]
    terminated = flags(columns["terminals"], "terminals", source)
    if "timeouts" in columns:
        truncated = flags(columns["timeouts"], "timeouts", source)
    elif "next_observations" in columns:
        truncated = np.zeros_like(terminated)
    elif time_limit is not None:
        truncated = _timeouts(terminated, time_limit)
    else:
        raise InputError(
            source,
            "with neither 'timeouts' nor 'next_observations', a reset at a time limit looks like a step",
            "Add either array, or pass --env to use that environment's time limit",
        )

    spaces = arrays.get("torch_ope_spaces")
    shifted = "next_observations" not in columns
    log = Transitions(
        observations,
        columns["actions"],
        columns["rewards"],
        np.roll(observations, -1, axis=0) if shifted else columns["next_observations"],
        terminated,
        truncated,
        arrays.get("start_observations"),
        None if spaces is None else Spaces.from_json(np.asarray(spaces).item()),
        source,
    )
    foreign = "torch_ope_format" not in arrays
    return _without_false_successors(log) if shifted or (foreign and _resets_are_successors(log)) else log


def _timeouts(terminated: Array, time_limit: int) -> Array:
    rows = np.arange(len(terminated))
    opened = np.maximum.accumulate(np.where(np.roll(terminated, 1), rows, 0))
    return ((rows - opened + 1) % time_limit == 0) & ~terminated


def _resets_are_successors(log: Transitions) -> bool:
    """Whether every episode's last successor is the next episode's first state, as autoresets leave it."""
    ends = np.flatnonzero((log.terminated | log.truncated)[:-1])
    following = log.observations[ends + 1]
    # In a small discrete space, a few episodes can end in a start state by chance.
    if len(ends) < (1 if any(part.dtype.kind == "f" for part in fields(following).values()) else 20):
        return False
    if not same_rows(log.next_observations[ends], following).all():
        return False
    if (log.observations == log.observations[0]).all():
        return False
    if not log.rewards[ends + 1].any():
        raise InputError(
            log.source,
            f"the row after each episode, such as row {ends[0] + 1}, starts where that one ended and earns 0",
            "If these are a vector environment's autoreset rows, remove them; if 'next_observations' is just "
            "'observations' shifted by a row, leave it out",
        )
    return True


def _without_false_successors(log: Transitions) -> Transitions:
    """Drop the rows that were cut off, whose true successor is not in the log."""
    cut = log.truncated.copy()
    cut[-1] = True
    cut &= ~log.terminated
    if cut.all():
        raise InputError(log.source, "no row has a successor", "Add an array 'next_observations'")
    columns = {name: getattr(log, name)[~cut] for name in COLUMNS}
    columns["truncated"] = (np.append(cut[1:], False) & ~log.terminated)[~cut]
    return replace(log, **columns)
