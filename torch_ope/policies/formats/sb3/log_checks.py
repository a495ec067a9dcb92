"""What a log can show of a Stable-Baselines3 agent's inputs, where its zip leaves them open."""

import numpy as np
import torch

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array, fields, thinned
from torch_ope.policies.formats.sb3.normalizer_search import REMEDY, LastStep

_SAMPLE = 4096
# A step is impossible where it is this many times as far from the expected as any in the log.
_BEYOND = 3
_FEWEST_STARTS = 10


def _can_follow(before: Array, after: Array, rows: Array, following: Array, starts: Array) -> Array:
    """Whether each of `after` could be the step after `before`, or a reset, going by the log's `rows`."""
    middle, scale = rows.mean(0), rows.std(0) + 1e-9
    before, after, rows, following, starts = (
        (x - middle) / scale for x in (before, after, rows, following, starts)
    )
    margin = np.ptp(rows, axis=0) / 2
    unknown = ((before < rows.min(0) - margin) | (before > rows.max(0) + margin)).any(1)

    inputs, own = (np.pad(x, ((0, 0), (0, 1)), constant_values=1) for x in (rows, before))
    change = np.linalg.lstsq(inputs, following - rows, rcond=1e-4)[0]
    tolerance = _BEYOND * np.abs(following - rows - inputs @ change).max(0) + 0.1
    stepped = (np.abs(after - before - own @ change) <= tolerance).all(1)

    known = torch.as_tensor(thinned(starts if len(starts) >= _FEWEST_STARTS else rows, 1024))
    spacing = torch.cdist(known, known).fill_diagonal_(torch.inf).amin(1).max()
    reset = (torch.cdist(torch.as_tensor(after), known).amin(1) <= _BEYOND * spacing + 1e-3).numpy()
    return unknown | stepped | reset


def check_unnormalised(log: Transitions, last: LastStep, source: str) -> None:
    """Refuse an off-policy agent whose last two observations are one, before and after a lost normaliser."""
    known_starts = log.starts if log.ordered else log.observations
    columns = [fields(thinned(x, _SAMPLE)) for x in (log.observations, log.next_observations, known_starts)]
    for key in columns[0].keys() & last.seen.keys() & last.original.keys():
        rows, following, starts = (column[key] for column in columns)
        if rows.ndim != 2 or rows.dtype.kind != "f" or len(rows) < max(100, 4 * rows.shape[1]):
            continue
        # The log may not be the agent's at all, which is refused later. A time feature comes last.
        if last.seen[key].shape[1:] not in ((rows.shape[1],), (rows.shape[1] + 1,)):
            continue
        before, after = (each[key][:, : rows.shape[1]] for each in (last.original, last.seen))
        if _can_follow(before, after, rows.astype(float), following, starts).mean() <= 0.5:
            cause = (
                "it seems to have been trained with VecNormalize, whose file is missing: "
                f"its last input could not follow its last raw observation in {log.source}"
            )
            raise InputError(source, cause, REMEDY)


def _is_stacked_first(log: Transitions) -> bool:
    """Whether each step moves the frames of an observation along its first axis, as FrameStackObservation."""
    now, following = (thinned(x, 256) for x in (log.observations, log.next_observations))
    return np.array_equal(now[:, 1:], following[:, :-1]) and not np.array_equal(now, following)


def check_stack_axis(log: Transitions, stack_axis: str | None, source: str) -> None:
    """Refuse where the shapes cannot show whether an agent takes the log's stack of frames first or last."""
    shape = log.observations.shape[1:]
    if len(shape) < 2 or len(set(shape)) > 1:
        return
    if stack_axis is None and len(shape) == 3 and _is_stacked_first(log):
        cause = (
            f"{log.source} has a stack of {shape[0]} frames on its first axis, and the shape {shape} "
            "does not show on which axis this agent takes it"
        )
        remedy = (
            "Give it as {path: ..., stack_axis: last} if it was trained with VecFrameStack, "
            "or with stack_axis: first if it took them as logged; leave out frame_stack"
        )
        raise InputError(source, cause, remedy)
    if stack_axis == "last" and not _is_stacked_first(log):
        cause = f"stack_axis would move a stack of frames, but {log.source} has none on its first axis"
        raise InputError(source, cause, "Leave stack_axis out")
