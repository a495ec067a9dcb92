"""Mistakes that show only when a log meets its policies' spaces and statistics."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array, fields, thinned
from torch_ope.options.jobs import TrainOptions
from torch_ope.policies.agent import Agent
from torch_ope.policies.normalizer_search import REMEDY
from torch_ope.policies.sb3 import SB3Policy
from torch_ope.policies.target import Target
from torch_ope.policies.vec_normalize import normalizers
from torch_ope.spaces import Spaces, subspaces, unscaled

_SAMPLE = 4096
# A gain in log density, for each number of an observation.
_CLEARLY = 0.3
# A step is impossible where it is this many times as far from the expected as any in the log.
_BEYOND = 3
_FEWEST_STARTS = 10


def in_action_units(log: Transitions, space: Box, owner: str, how: str, declared: bool) -> Transitions:
    """The log with its actions as the environment took them. A log that `declared` its spaces knew them."""
    actions, bounds = log.actions, f"the bounds of {owner}, {space.low} to {space.high}"
    low, high = actions.min(0), actions.max(0)
    in_unit = space.is_bounded() and low.min() >= -1.0001 and high.max() <= 1.0001
    if how == "scaled" and not in_unit:
        raise InputError(
            log.source, "its actions are not in [-1, 1], or have no bounds", "Check --actions and --env"
        )
    if how in ("scaled", "clip"):
        actions = unscaled(actions, space) if how == "scaled" else actions.clip(space.low, space.high)
        return replace(
            log, actions=actions, notes=(*log.notes, f"actions were brought within {bounds} ({how})")
        )
    slack = 1e-4 * (space.high - space.low)
    if (low < space.low - slack).any() or (high > space.high + slack).any():
        outside = (actions < space.low - slack) | (actions > space.high + slack)
        row = outside.reshape(len(actions), -1).any(1).argmax()
        remedy = "Pass --actions clip if the environment clipped them" + ", or --actions scaled" * bool(
            in_unit
        )
        raise InputError(log.source, f"the action at row {row}, {actions[row]}, is outside {bounds}", remedy)
    stops_at_one = ((high > 0.9) & (space.high > 1.05)) | ((low < -0.9) & (space.low < -1.05))
    if how == "auto" and not declared and in_unit and stops_at_one.any():
        cause = f"its actions reach 1 and never pass it, as if scaled from {bounds}"
        raise InputError(log.source, cause, "Pass --actions scaled if they are, or else --actions as-is")
    return log


def _fit(values: Array, mean: Array | float, std: Array | float) -> float:
    """The mean log density under a heavy-tailed distribution of that centre and scale."""
    return float((-np.log(std) - 2 * np.log1p(((values - mean) / std) ** 2 / 3)).mean())


def _sign_of_normalising(
    sample: Array, space: Box, statistics: Iterator[tuple[Array, Array]], owner: str
) -> str | None:
    """Why observations that are all of about unit scale cannot be raw ones."""
    spread = sample.std(0)
    varies = spread > 1e-3
    size = np.sqrt(np.mean(sample**2, 0))[varies]
    if not len(size) or np.quantile(size, 0.1) < 0.15 or np.quantile(size, 0.9) > 5:
        return None
    for mean, std in statistics:
        if _fit(sample[:, varies], 0.0, 1.0) - _fit(sample[:, varies], mean[varies], std[varies]) > _CLEARLY:
            return "fit a mean of 0 and a variance of 1 far better than an agent's own statistics"
    margin = 0.1 * (space.high.astype(float) - space.low).ravel()
    outside = (sample < space.low.ravel() - margin) | (sample > space.high.ravel() + margin)
    return f"often lie outside the bounds of {owner}" if outside.any(1).mean() > 0.05 else None


def _statistics(targets: list[Target], key: str, size: int) -> Iterator[tuple[Array, Array]]:
    """Each agent's mean and deviation for that part. A time feature, which comes last, is left out."""
    for target in targets:
        found = normalizers(target.policy.normalizer).get(key) if isinstance(target.policy, Agent) else None
        if found is not None and 0 <= found.mean.numel() - size <= 1:
            yield found.mean.numpy(force=True).ravel()[:size], found.std.numpy(force=True).ravel()[:size]


def check_raw(
    log: Transitions, spaces: Spaces, owner: str, targets: list[Target], options: TrainOptions
) -> None:
    """Refuse observations that look normalised already, which an agent would normalise a second time."""
    if options.observations != "auto" or str(options.normalizer or "").lower() == "none":
        return
    for key, part in fields(thinned(log.observations, _SAMPLE)).items():
        space = subspaces(spaces.observation)[key]
        if not isinstance(space, Box) or part.ndim > 2 or len(part) < 100:
            continue
        statistics = _statistics(targets, key, part[0].size)
        if sign := _sign_of_normalising(part.reshape(len(part), -1).astype(float), space, statistics, owner):
            raise InputError(
                log.source,
                f"its observations look normalised already: they {sign}",
                "Log raw ones. If these are what the policies' networks take, pass --normalizer none; "
                "if they are raw, pass --observations as-is",
            )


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


def check_unnormalised(log: Transitions, target: Target) -> None:
    """Refuse an off-policy agent whose last two observations are one, before and after a lost normaliser."""
    policy = target.policy
    if not isinstance(policy, SB3Policy) or policy.unproven is None or policy.wrappers.frames > 1:
        return
    last = policy.unproven
    columns = [fields(thinned(x, _SAMPLE)) for x in (log.observations, log.next_observations, log.starts)]
    for key in columns[0].keys() & last.seen.keys() & last.original.keys():
        rows, following, starts = (column[key] for column in columns)
        if rows.ndim != 2 or rows.dtype.kind != "f" or len(rows) < max(100, 4 * rows.shape[1]):
            continue
        # A time feature comes last.
        before, after = (each[key][:, : rows.shape[1]] for each in (last.original, last.seen))
        if _can_follow(before, after, rows.astype(float), following, starts).mean() <= 0.5:
            cause = (
                "it seems to have been trained with VecNormalize, whose file is missing: "
                f"its last input could not follow its last raw observation in {log.source}"
            )
            raise InputError(target.source, cause, REMEDY)


def _is_stacked_first(log: Transitions) -> bool:
    """Whether each step moves the frames of an observation along its first axis, as FrameStackObservation."""
    now, following = (thinned(x, 256) for x in (log.observations, log.next_observations))
    return np.array_equal(now[:, 1:], following[:, :-1]) and not np.array_equal(now, following)


def check_stack_axis(log: Transitions, target: Target) -> None:
    """Refuse where the shapes cannot show whether an agent takes the log's stack of frames first or last."""
    policy, shape = target.policy, log.observations.shape[1:]
    if not isinstance(policy, SB3Policy) or len(shape) < 2 or len(set(shape)) > 1:
        return
    if policy.wrappers.stack_axis is None and len(shape) == 3 and _is_stacked_first(log):
        cause = (
            f"{log.source} has a stack of {shape[0]} frames on its first axis, and the shape {shape} "
            "does not show on which axis this agent takes it"
        )
        remedy = (
            "Give it as {path: ..., stack_axis: last} if it was trained with VecFrameStack, "
            "or with stack_axis: first if it took them as logged; leave out frame_stack"
        )
        raise InputError(target.source, cause, remedy)
    if policy.wrappers.stack_axis == "last" and not _is_stacked_first(log):
        cause = f"stack_axis would move a stack of frames, but {log.source} has none on its first axis"
        raise InputError(target.source, cause, "Leave stack_axis out")
