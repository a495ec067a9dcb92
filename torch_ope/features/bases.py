"""From a `Representation` to a `Basis` for each group of policies that can share one."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from torch_ope.data.transitions import Transitions
from torch_ope.encoders import SpaceEncoder
from torch_ope.errors import InputError
from torch_ope.features import state_action
from torch_ope.features.basis import Basis
from torch_ope.features.classical import CLASSICAL
from torch_ope.features.components import Components
from torch_ope.features.layers import agent_layer, untrained
from torch_ope.features.one_hot import OneHot, StateTable
from torch_ope.features.representation import TABLES, Part, Representation
from torch_ope.limits import MOST_FEATURES
from torch_ope.modules import Frozen, seeded
from torch_ope.observations import Observations, each, to_tensors
from torch_ope.policies.memory import LAST_ACTION
from torch_ope.policies.target import Target
from torch_ope.spaces import Joint, Spaces, subspaces

_SAMPLE_ROWS = 8192
# The leading components kept of an agent's layer. More cost time and did not lower the error.
_KEPT = 128
_KEPT_FOR_EACH_ACTION = 64
# A fit costs the cube of its columns, so many actions share about this many, unless a size is given.
_SHARED_COLUMNS, _FEWEST_KEPT = 1300, 8


class _Source(NamedTuple):
    """A network of observations, and of numbered actions if it is `joint`. `keep` is as in `Components`."""

    network: Callable[..., Any]
    name: str
    joint: bool
    keep: int | None


def sees_actions(network: Callable[..., Any]) -> bool:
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


def _in_raw_actions(
    network: Callable[..., Any], space: Joint, observations: Observations, actions: Tensor
) -> Any:
    return network(observations, space.decode(actions))


def _without_indicators(basis: Basis, observations: Observations, actions: Tensor) -> Tensor:
    return basis.logged(observations, actions)[:, basis.indicators :]


def _side_by_side(networks: list[Callable[..., Tensor]], *inputs: Observations) -> Tensor:
    return torch.cat([network(*inputs) for network in networks], 1)


class Bases:
    """Features that were trained on an agent's network may take its code from any of the `lenders`."""

    def __init__(
        self,
        features: Representation,
        lenders: list[Target],
        log: Transitions,
        spaces: Spaces,
        seed: int,
        device: torch.device,
    ) -> None:
        self._features, self.log, self.spaces, self._seed, self.device = features, log, spaces, seed, device
        self._name = f"features {features.name}"
        self._trained = {learned: learned.network(spaces, lenders, device) for learned in features.learned}

    @cached_property
    def _sample(self) -> tuple[Observations, Tensor]:
        """For scales and axes, from rows that the bounds do not use."""
        log = self.log
        among = log.training_rows if self._trained or not len(log.held_out_rows) else log.held_out_rows
        rows = np.sort(np.random.default_rng(0).permutation(among)[:_SAMPLE_ROWS])
        actions = torch.as_tensor(log.actions[rows], device=self.device)
        return to_tensors(log.observations[rows], self.device), actions

    def _kept(self, most: int) -> int:
        if not isinstance(space := self.spaces.action, Discrete):
            return most
        return min(most, max(_SHARED_COLUMNS // int(space.n), _FEWEST_KEPT))

    def _layer(self, part: Part, agent: Target) -> _Source:
        observations, actions = self._sample
        agent = untrained(agent) if part.kind == "untrained" else agent
        few = each(lambda values: values[:2], observations), actions[:2]
        layer = agent_layer(agent, part.argument, *few, actor=part.kind == "actor")
        keep = _KEPT_FOR_EACH_ACTION if isinstance(self.spaces.action, Discrete) else _KEPT
        return _Source(
            layer, agent.source, layer.sees_actions, keep if layer.sees_actions else self._kept(keep)
        )

    def _classical(self, part: Part) -> _Source:
        encoder = SpaceEncoder(self.spaces.observation).to(self.device).eval().requires_grad_(False)
        encoder.adapt(self._sample[0])
        function = CLASSICAL[part.kind](encoder(self._sample[0]), part.size)
        # Products of high degree are far larger than the others, and must not drown them.
        keep = None if part.kind == "polynomial" else MOST_FEATURES
        if part.kind in ("fourier", "tiles") and not part.size:
            keep = self._kept(MOST_FEATURES)
        return _Source(lambda observations: function(encoder(observations)), self._name, False, keep)

    def _source(self, part: Part, own: Target) -> _Source:
        if part.kind == "learned":
            network = self._trained[part.network]
            return _Source(partial(_without_indicators, network), self._name, True, MOST_FEATURES)
        if part.kind == "own":
            alone = all(other.kind == "own" for other in self._features.parts)
            if LAST_ACTION in subspaces(self.spaces.observation) and alone:
                cause = "they see the observation alone, but a recurrent policy also acts on its memory"
                raise InputError(self._name, cause, "Use --features learned, alone or joined with them")
            frozen, joint = Frozen(part.network, self._name), sees_actions(part.network)
            frozen.gradients = True
            if joint and isinstance(space := self.spaces.action, Joint):
                return _Source(partial(_in_raw_actions, frozen, space), self._name, joint, None)
            return _Source(frozen, self._name, joint, None)
        with seeded(self._seed, self.device):
            return self._classical(part) if part.kind in CLASSICAL else self._layer(part, part.lender or own)

    def _components(self, source: _Source) -> Components:
        return Components(source.network, source.name, self._sample[: 1 + source.joint], source.keep)

    def _lifted(self, source: _Source) -> Basis:
        components, space = self._components(source), self.spaces.action
        if source.joint:
            return state_action.JointLift(components, space, trained=bool(self._trained))
        if isinstance(space, Discrete):
            return state_action.DiscreteBlocks(components, int(space.n))
        return state_action.ContinuousLift(components, self._sample[1])

    def _joined(self, sources: list[_Source]) -> _Source:
        """Each part enters at the same mean variance. Beside any that see actions, the others are lifted."""
        if len(sources) == 1:
            return sources[0]
        joint, of_states = ([s for s in sources if s.joint == wanted] for wanted in (True, False))
        networks: list[Callable[..., Tensor]] = [self._components(source) for source in joint or of_states]
        if joint and of_states:
            networks.append(partial(_without_indicators, self._lifted(self._joined(of_states))))
        return _Source(partial(_side_by_side, networks), self._name, bool(joint), MOST_FEATURES)

    def of(self, targets: list[Target]) -> Iterator[tuple[Basis, list[Target]]]:
        """Each basis, with those of `targets` that it serves."""
        for basis, served in self._each(targets):
            if basis.dim > (most := MOST_FEATURES + 1):
                cause = f"with the actions they make {basis.dim} columns, and at most {most} are supported"
                raise InputError("--features", cause, "Choose a narrower network")
            yield basis, served

    def _each(self, targets: list[Target]) -> Iterator[tuple[Basis, list[Target]]]:
        features = self._features
        if features.alone == "learned":
            yield self._trained[features.learned[0]], targets
            return
        if features.alone in TABLES:
            yield (
                (OneHot if features.alone == "onehot" else StateTable)(self.log, self.spaces, self.device),
                targets,
            )
            return
        groups: dict[Any, list[Target]] = {}
        own = any(part.differs_by_policy for part in features.parts)
        for target in targets:
            groups.setdefault(own and (target.path or id(target.policy), target.normalizer), []).append(
                target
            )
        # A layer that one agent lacks should fail before the others' work.
        sources = [[self._source(part, group[0]) for part in features.parts] for group in groups.values()]
        for some, group in zip(sources, groups.values(), strict=True):
            source = self._joined(some)
            yield self._lifted(source._replace(keep=features.components or source.keep)), group
