"""Small linear MDPs, in which Assumption 1 holds exactly and every value is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ope.linear.horizon import Horizon


class Steps(NamedTuple):
    """The columns of a log, all of one shape, in the order of `Transitions`."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor
    truncated: Tensor


def _draw(probabilities: Tensor) -> Tensor:
    below = probabilities.cumsum(-1)[..., :-1] <= torch.rand_like(probabilities[..., :1])
    return below.sum(-1)


@dataclass(frozen=True, eq=False)
class LinearMdp:
    """A step draws one of d factors with the probabilities φ(s, a) = `features` [S, A, d].

    The factor pays its `rewards` [d], ends the episode with its `endings` [d], and draws the next state from
    its `successors` [d, S]. `start` is [S], and a policy is probabilities [S, A]. Draws are torch's.
    """

    features: Tensor
    rewards: Tensor
    endings: Tensor
    successors: Tensor
    start: Tensor

    def expected(self, policy: Tensor) -> Tensor:
        """The policy's mean feature in each state, [S, d]."""
        return (policy[..., None] * self.features).sum(1)

    def value(self, policy: Tensor, *, horizon: int | None = None, gamma: float | None = None) -> float:
        """The true value from `start`, by dynamic programming over the states."""
        span, factors = Horizon.of(horizon, gamma), self.expected(policy)
        chain, reward = span.gamma * (factors * (1 - self.endings)) @ self.successors, factors @ self.rewards
        if horizon is None:
            return (self.start @ torch.linalg.solve(torch.eye(len(chain)).to(chain) - chain, reward)).item()
        values = reward
        for _ in range(horizon - 1):
            values = reward + chain @ values
        return (self.start @ values).item()

    def paths(
        self,
        behaviour: Tensor | Callable[[Tensor, Steps | None], Tensor],
        count: int,
        steps: int,
        time_limit: int | None = None,
    ) -> Steps:
        """Independent paths, as [count, steps]. Each starts again at a termination or at `time_limit`.

        A `behaviour` that adapts maps the states [count] and the step before to probabilities [count, A].
        """
        starts = self.start.expand(count, -1)
        states, age = _draw(starts), torch.zeros(count, dtype=torch.long, device=starts.device)
        taken: list[Steps] = []
        for step in range(1, steps + 1):
            last = taken[-1] if taken else None
            actions = _draw(behaviour[states] if isinstance(behaviour, Tensor) else behaviour(states, last))
            factors, age = _draw(self.features[states, actions]), age + 1
            following, endings = _draw(self.successors[factors]), self.endings[factors]
            terminated = torch.rand_like(endings) < endings
            truncated = ~terminated & ((age == (time_limit or steps)) | (step == steps))
            taken.append(Steps(states, actions, self.rewards[factors], following, terminated, truncated))
            over = terminated | truncated
            states, age = torch.where(over, _draw(starts), following), age * ~over
        return Steps(*(torch.stack(column, 1) for column in zip(*taken, strict=True)))

    def rows(self, steps: Steps, policy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """phi, next_phi and reward of all the `steps`, as `RidgeEmbedding` takes them."""
        states, actions, rewards, following, terminated, _ = (column.flatten() for column in steps)
        return (
            self.features[states, actions],
            self.expected(policy)[following] * ~terminated[:, None],
            rewards,
        )


class TwoStates(NamedTuple):
    """`nu0` is the target's feature in the high state, where it starts. `mismatch` is ν₀ᵀΣ⁻¹ν₀ = 1 + χ²."""

    mdp: LinearMdp
    behaviour: Tensor
    target: Tensor
    nu0: Tensor
    mismatch: float


def two_state_example(z: float) -> TwoStates:
    """Section 5's example. The target stays in state 0 and earns 1, or stays in state 1 and earns 0.

    The behaviour starts in either, and stays with probability `z`. Near ½ its data cannot tell them apart.
    """
    if not 0 <= z <= 1:
        raise ValueError(f"z is a probability, so it must lie in [0, 1], not {z}.")
    stay = torch.eye(2, dtype=torch.float64)
    features = torch.stack([stay, z * stay + (1 - z) * stay.flip(0)], 1)
    mdp = LinearMdp(features, stay[0], torch.zeros_like(stay[0]), stay, stay.mean(0))
    mismatch = torch.inf if z == 0.5 else 1 + 1 / (2 * z - 1) ** 2
    return TwoStates(mdp, stay[[1, 1]], stay[[0, 0]], stay[0], mismatch)
