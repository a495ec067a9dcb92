"""What the `env`, `episode`, `step` and `episode_starts` columns show: the rows' order, and the episodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_ope.data.names import END_FLAGS, LABELS
from torch_ope.data.repairs.states import ages, fingerprints
from torch_ope.errors import InputError
from torch_ope.observations import Array

KEYS = (*LABELS, "step")
TRANSITION = ("observations", "actions", "rewards", "next_observations")


@dataclass(frozen=True)
class Episodes:
    """Masks of rows: those that `end` an episode, whose episode's start is missing, and before a lost step.

    The ends are `complete` if no episode ends elsewhere. `ages` count each row's step from 1.
    """

    ends: Array
    complete: bool
    headless: Array
    gaps: Array
    ages: Array


def _labels(columns: dict[str, Any]) -> Array:
    found = [columns[role] for role in LABELS if role in columns]
    return np.column_stack(found or [np.zeros(len(columns["rewards"]), int)])


def _as_next(labels: Array) -> Array:
    """Whether each row but the last has the next one's labels."""
    return np.asarray((labels[1:] == labels[:-1]).all(1))


def _ties(columns: dict[str, Any], order: Array) -> tuple[Array, Array]:
    """The places in `order` whose next row has the same labels and step, and whether it is a copy."""
    places = np.flatnonzero(_as_next(_labels(columns)[order]) & (np.diff(columns["step"][order]) == 0))
    content = [columns[name] for name in TRANSITION if name in columns]
    return places, fingerprints(order[places], *content) == fingerprints(order[places + 1], *content)


def time_order(columns: dict[str, Any]) -> Array | None:
    """The rows by environment, episode and step, each once. None if they stand so already."""
    labels, steps = _labels(columns), columns.get("step")
    going_on = _as_next(labels) if steps is None else _as_next(labels) & (np.diff(steps) > 0)
    openings = labels[np.append(True, ~going_on)]
    if len(np.unique(fingerprints(np.arange(len(openings)), openings))) == len(openings):
        return None
    if steps is not None:
        order = np.lexsort([steps, *labels.T[::-1]])
        places, copies = _ties(columns, order)
        if copies.all():
            return np.delete(order, places)
    # Steps that repeat under one label count the episodes' own, so only the file can tell their order.
    order = np.lexsort(labels.T[::-1])
    if steps is not None:
        places, copies = _ties(columns, order)
        # Two episodes of one step can be equal by chance.
        for flag in columns.keys() & set(END_FLAGS):
            copies &= ~columns[flag][order[places]] | (steps[order[places]] > steps.min())
        order = np.delete(order, places[copies])
    return None if np.array_equal(order, np.arange(len(labels))) else order


def _by_steps(found: Episodes, steps: Array, source: str, any_order: bool) -> Episodes:
    """`found` with an end wherever the steps stop rising, and with the rows that they show to be lost."""
    same, strides = ~found.ends[:-1], np.diff(steps)
    rises = same & (strides > 0)
    # One episode may lose its first rows, but in many the steps are those of episodes that are mixed up.
    if (odd := same & ~rises & (steps[1:] > steps.min())).sum() > (~rises).sum() // 5 and not any_order:
        cause = f"an episode goes from step {steps[odd.argmax()]} to step {steps[odd.argmax() + 1]}"
        remedy = "Add columns 'env' and 'episode' that tell episodes apart, or give --starts"
        raise InputError(source, cause, remedy)
    ends = np.append(~rises, True)
    found = replace(found, ends=ends, complete=found.complete or bool((same & ~rises).any()), ages=ages(ends))
    first = steps[np.arange(len(steps)) + 1 - found.ages]
    # Only a counter has a first value. On a calendar, an episode may begin later than the rest.
    if steps.min() <= 1 and (first[ends] == steps.min()).mean() > 0.75:
        found = replace(found, headless=first != steps.min())
    stride = np.median(strides[rises]) if rises.any() else 1
    gaps = rises & (strides > 1.5 * stride)
    # Steps with no usual stride are times, which only give the order.
    if gaps.sum() > rises.sum() / 4 or not np.allclose(strides[rises & ~gaps], stride):
        return found
    return replace(found, gaps=np.append(gaps, False), ages=np.rint((steps - first) / stride) + 1)


def episodes_of(columns: dict[str, Any], source: str, any_order: bool) -> Episodes:
    """For rows that are in `time_order`. With `any_order`, steps that go back are no error."""
    never = np.zeros(len(columns["rewards"]), bool)
    ends = (
        np.append(~_as_next(_labels(columns)), True)
        if columns.keys() & set(KEYS)
        else columns.get("ends", never)
    )
    found = Episodes(ends, "episode" in columns, columns.get("headless", never), never, ages(ends))
    if "step" in columns:
        found = _by_steps(found, columns["step"], source, any_order)
    if (starts := columns.get("episode_starts")) is not None:
        ends = np.append(starts[1:], True) | found.ends
        found = Episodes(ends, True, (starts.cumsum() == 0) & starts[1:].any(), found.gaps, ages(ends))
    return found
