"""Mistakes that show only when a log meets its policies' spaces and statistics."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array, fields, thinned, to_tensors
from torch_ope.options.jobs import TrainOptions
from torch_ope.policies.agent import Agent
from torch_ope.policies.normalizers import normalizers
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces, box, subspaces, unscaled

_SAMPLE = 4096
# A gain in log density, for each number of an observation.
_CLEARLY = 0.3
_FAR_CLOSER = 3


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


def with_known_units(target: Target, log: Transitions, space: Box, device: torch.device) -> Target:
    """`target`, with the log's word on whether its actions are scaled to [−1, 1], where that was unknown.

    A reading is taken if the logged actions follow it far more closely than the other, and than chance.
    """
    if target.scaled is not None:
        return target
    observations, logged = (thinned(column, _SAMPLE) for column in (log.observations, log.actions))
    plain = replace(target, scaled=False, epsilon=0.0, action_noise=0.0)
    outputs = plain.sample(to_tensors(observations, device), box(space.shape, "")).numpy(force=True)
    fills_unit_range = not space.is_bounded() and 0.9 < np.abs(logged).max() <= 1.0001
    if np.abs(outputs).max() > 1.001 or fills_unit_range:
        return replace(target, scaled=False)

    def distance(actions: Array) -> float:
        return float(np.quantile(np.abs(actions - logged).reshape(len(logged), -1).mean(1), 0.25))

    readings = {False: outputs.clip(space.low, space.high)}
    if space.is_bounded():
        readings[True] = unscaled(outputs, space)
    for scaled, actions in readings.items():
        shuffled = np.random.default_rng(0).permutation(actions)
        if _FAR_CLOSER * distance(actions) < min(
            map(distance, [shuffled, readings.get(not scaled, shuffled)])
        ):
            note = "its actions were rescaled from [-1, 1] to their bounds, as the logged actions bear out"
            return replace(target, scaled=scaled, notes=target.notes + (note,) * scaled)
    return target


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
