"""From the `features` setting to a `Basis` for each group of policies that can share one."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.features import lifts
from torch_ope.features.components import Components
from torch_ope.features.layers import agent_layer
from torch_ope.features.one_hot import OneHot
from torch_ope.features.protocol import Basis, FeatureMap, StateFeatureMap
from torch_ope.modules import Frozen
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces

FeaturesLike = str | FeatureMap | StateFeatureMap

_SAMPLE_ROWS = 8192
# The leading components kept of an agent's layer. More cost time and did not lower the error.
_KEPT = 128
_KEPT_FOR_EACH_ACTION = 64


def feature_name(features: FeaturesLike) -> str:
    return features if isinstance(features, str) else getattr(features, "__name__", type(features).__name__)


def bases(
    features: FeaturesLike, targets: list[Target], log: Transitions, spaces: Spaces, device: torch.device
) -> Iterator[tuple[Basis, list[Target]]]:
    """Yield each basis with the targets that it serves."""
    rows = np.sort(np.random.default_rng(0).choice(len(log), min(len(log), _SAMPLE_ROWS), replace=False))
    sample = tuple(torch.as_tensor(column[rows], device=device) for column in (log.observations, log.actions))
    if callable(features):
        source = f"features {feature_name(features)}"
        yield _basis(Frozen(features, source), source, _sees_actions(features), sample, spaces), targets
    elif features == "onehot":
        yield OneHot(log, spaces, device), targets
    elif isinstance(features, str) and features.partition(":")[0] == "agent":
        agents: dict[Any, list[Target]] = {}
        for target in targets:
            agents.setdefault((target.path or id(target.policy), target.normalizer), []).append(target)
        name = features.partition(":")[2] or None
        layers = [agent_layer(group[0], name, sample[0][:2], sample[1][:2]) for group in agents.values()]
        for layer, group in zip(layers, agents.values(), strict=True):
            keep = _KEPT_FOR_EACH_ACTION if isinstance(spaces.action, Discrete) else _KEPT
            yield _basis(layer, group[0].source, layer.sees_actions, sample, spaces, keep), group
    else:
        remedy = "Use agent, agent:LAYER or onehot; in Python, also an nn.Module"
        raise InputError("--features", f"'{features}' is not a feature map", remedy)


def _sees_actions(network: Callable[..., Any]) -> bool:
    """Whether the second argument is required, or is named for actions."""
    function = network.forward if isinstance(network, nn.Module) else network
    try:
        second = list(inspect.signature(function).parameters.values())[1:2]
    except ValueError:
        # Functions written in C may have no signature; such as torch.tanh, they take one tensor.
        return False
    return any(
        parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and (
            parameter.default is parameter.empty or parameter.name.startswith("act") or parameter.name == "a"
        )
        for parameter in second
    )


def _basis(
    network: Callable[..., Any],
    source: str,
    sees_actions: bool,
    sample: tuple[Tensor, ...],
    spaces: Spaces,
    keep: int | None = None,
) -> Basis:
    components = Components(network, source, sample if sees_actions else sample[:1], keep)
    if isinstance(spaces.action, Discrete):
        discrete = lifts.DiscreteJoint if sees_actions else lifts.DiscreteBlocks
        return discrete(components, int(spaces.action.n))
    return lifts.ContinuousJoint(components) if sees_actions else lifts.ContinuousLift(components, sample[1])
