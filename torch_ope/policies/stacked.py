"""Running several policies on the same observations, with no forward pass made twice."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal, TransformedDistribution
from torch.func import functional_call, vmap

from torch_ope.errors import InputError
from torch_ope.modules import Frozen, copy_of
from torch_ope.observations import Observations, each
from torch_ope.policies.agent import Agent
from torch_ope.policies.target import Target

_MOST_STACKED = 32


def _taken_apart(output: Any) -> list[Tensor]:
    if isinstance(output, list):
        return [tensor for part in output for tensor in _taken_apart(part)]
    if isinstance(output, TransformedDistribution):
        return _taken_apart(output.base_dist)
    if isinstance(output, Categorical | Bernoulli):
        return [output.logits]
    return [output.loc, output.scale] if isinstance(output, Normal) else [output]


def _put_together(like: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(like, list):
        return [_put_together(part, tensors) for part in like]
    if isinstance(like, TransformedDistribution):
        base = _put_together(like.base_dist, tensors)
        return TransformedDistribution(base, like.transforms, validate_args=False)
    if isinstance(like, Categorical | Bernoulli):
        return type(like)(logits=next(tensors), validate_args=False)
    if isinstance(like, Normal):
        return Normal(next(tensors), next(tensors), validate_args=False)
    return next(tensors)


class _Stack:
    """Agents of one architecture as one forward pass. It refuses any that then act otherwise on `sample`."""

    def __init__(self, targets: list[Target], sample: Observations) -> None:
        agents = [target.policy for target in targets if isinstance(target.policy, Agent)]
        weights, first = [agent.tensors() for agent in agents], copy_of(agents[0])
        stacked = {name: torch.stack([own[name] for own in weights]) for name in weights[0]}

        def forward(observations: Any) -> list[Tensor]:
            return vmap(lambda own: _taken_apart(functional_call(first, own, (observations,))))(stacked)

        self.targets, self._forward = targets, Frozen(first, targets[0].source, forward)
        self._alone = [target.output(sample) for target in targets]
        found, wanted = (list(map(_taken_apart, outputs)) for outputs in (self(sample), self._alone))
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)

    def __call__(self, observations: Observations) -> list[Any]:
        stacked = self._forward(observations)
        return [_put_together(like, (part[k] for part in stacked)) for k, like in enumerate(self._alone)]


class StackedPolicies:
    """Targets that share an agent share its output. With `stack`, so do agents of one architecture.

    That saves launches on a GPU. On the CPU it is slower, since the activations no longer fit in the cache.
    """

    def __init__(self, targets: list[Target], sample: Observations, stack: bool) -> None:
        # Other policies may draw random numbers as they run, so each of their targets runs for itself.
        self._agents = {id(t.policy): t for t in targets if isinstance(t.policy, Agent)}
        self._targets, self._stacks = targets, list[_Stack]()
        alike: dict[str, list[Target]] = {}
        for target in self._agents.values() if stack else ():
            assert isinstance(target.policy, Agent)
            alike.setdefault(target.policy.architecture(), []).append(target)
        for group in alike.values():
            for first in range(0, len(group) - 1, _MOST_STACKED):
                with suppress(InputError, AssertionError):
                    few = each(lambda part: part[:16], sample)
                    self._stacks.append(_Stack(group[first : first + _MOST_STACKED], few))

    def outputs(self, observations: Observations) -> list[Any]:
        """Each target's `output`, or None for one that must run for itself."""
        found = {
            id(target.policy): output
            for stack in self._stacks
            for target, output in zip(stack.targets, stack(observations), strict=True)
        }
        found |= {key: t.output(observations) for key, t in self._agents.items() if key not in found}
        return [found.get(id(target.policy)) for target in self._targets]
