"""Checks for people who write their own policy or feature map."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor
from torch.distributions import Distribution

from torch_ope.data.environment import Environment
from torch_ope.errors import InputError
from torch_ope.features.bases import sees_actions
from torch_ope.features.components import checked_outputs
from torch_ope.features.representation import name_of
from torch_ope.modules import Frozen, seeded, usual_precision
from torch_ope.observations import Observations, each, packed, parts, to_tensors
from torch_ope.policies.loading import PolicyLike, load_policies
from torch_ope.policies.target import Target, mode
from torch_ope.spaces import Spaces, raw

_ROWS = 64
_CPU = torch.device("cpu")


def _spaces(env: Any, action_space: Any) -> Spaces:
    return Environment(env).spaces if action_space is None else Spaces.of(env, action_space, "the spaces")


def _sample(space: Any) -> Observations:
    """Unbounded coordinates are often declared with huge bounds, so those are cut to ordinary values."""
    space = copy.deepcopy(space)
    space.seed(0)

    def tame(part: Tensor) -> Tensor:
        return part.where(part.abs() < 1e6, part.sign()) if part.is_floating_point() else part

    return each(tame, to_tensors(np.array([packed(space.sample(), 0) for _ in range(_ROWS)]), _CPU))


def _check_function(function: Callable[..., Tensor], inputs: list[Any], source: str) -> Tensor:
    """Its output, if that is finite, leaves the inputs alone, and depends on each row alone."""

    def on(rows: Any) -> Tensor:
        given = [each(lambda part: part[rows].clone(), batch) for batch in inputs]
        output = function(*given).cpu()
        for batch, original in zip(given, inputs, strict=True):
            if not all(
                torch.equal(new, old[rows]) for new, old in zip(parts(batch), parts(original), strict=True)
            ):
                raise InputError(source, "it changes its input in place", "Work on a copy")
        return output.double()

    with seeded(0, _CPU):
        whole = on(slice(None))
        if not whole.isfinite().all():
            raise InputError(
                source, "it returns NaN or infinite values", "Check its weights and its divisions"
            )
        order, tolerance = torch.randperm(_ROWS), 1e-3 * whole.abs().max().item()
        for rows, cause, remedy in (
            (
                slice(None),
                "two calls on one batch differ",
                "Keep no state, and return a Distribution to be random",
            ),
            (order, "a row's output depends on the other rows", "Treat the first axis as independent rows"),
            (
                order[:1],
                "a batch of one gives another output",
                "Keep the first axis, and use no batch statistics",
            ),
        ):
            if (found := on(rows)).shape != whole[rows].shape or (
                found - whole[rows]
            ).abs().max() > tolerance:
                raise InputError(source, cause, remedy)
    return whole


def _acting(target: Target, spaces: Spaces) -> Callable[[Observations], Tensor]:
    def act(observations: Observations) -> Tensor:
        target.choice(each(torch.clone, observations), spaces.action, 2)
        if isinstance(spaces.action, Discrete):
            return target.probabilities(observations, spaces.action)
        output = target.output(observations)
        return mode(output) if isinstance(output, Distribution) else output

    return act


@usual_precision()
def check_policy(policy: PolicyLike, env: Any, action_space: Any = None) -> None:
    """Raise an `InputError` unless `policy` keeps the contract of `Policy` on sampled observations.

    `env` is a Gymnasium id or environment; or an observation space, followed by the action space.
    """
    spaces = _spaces(env, action_space)
    for target in load_policies(policy):
        observations = _sample(spaces.observation)
        if target.history:
            raise InputError(
                target.source, "it needs the steps before each observation", "Check it with collect"
            )
        _check_function(_acting(target, spaces), [observations], target.source)


@usual_precision()
def check_features(features: Callable[..., Any], env: Any, action_space: Any = None) -> None:
    """Likewise for a `FeatureMap` or a `StateFeatureMap`, which must also vary with its input."""
    spaces, source = _spaces(env, action_space), f"features {name_of(features)}"
    inputs = [_sample(spaces.observation), _sample(raw(spaces.action))][: 1 + sees_actions(features)]
    network = Frozen(features, source)

    def outputs(*batch: Observations) -> Tensor:
        return checked_outputs(network(*batch), parts(batch[0])[0], source)

    found = _check_function(outputs, inputs, source)
    if (found == found[0]).all():
        raise InputError(
            source, "they are the same for every observation", "Check for dead or saturated layers"
        )
