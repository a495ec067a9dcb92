"""From a network's components to a `Basis`, for each kind of network and of action."""

import torch
from gymnasium.spaces import Discrete
from torch import Tensor
from torch.nn.functional import one_hot

from torch_ope.features.basis import Basis, JointBasis
from torch_ope.features.components import Components
from torch_ope.observations import Observations, parts
from torch_ope.spaces import Space

# The number of products of a state component with a continuous action's coordinate.
_INTERACTIONS = 128
_FEW_FACTORS = 4


def _outer(factors: Tensor, psi: Tensor, out: Tensor) -> None:
    """Write each row's `factors` [K, N, m] ⊗ `psi` [N, p] into `out` [K, N, m·p]."""
    blocks = out.unflatten(-1, (factors.shape[-1], psi.shape[-1]))
    if psi.requires_grad:
        # Autograd cannot follow `out=`.
        blocks.copy_(factors[..., None] * psi[:, None])
        return
    if not psi.is_cpu or factors.shape[-1] > _FEW_FACTORS:
        torch.mul(factors[..., None], psi[:, None], out=blocks)
        return
    # A CPU broadcasts slowly over so short an axis.
    for factor, block in zip(factors.unbind(-1), blocks.unbind(-2), strict=True):
        torch.mul(factor[..., None], psi, out=block)


class DiscreteBlocks(Basis):
    """[e_a, e_a ⊗ ψ(s)]: a separate linear function of the state for each action."""

    compact = True

    def __init__(self, psi: Components, actions: int) -> None:
        self._psi, self.indicators, self.dim = psi, actions, actions * (1 + psi.dim)

    def encoded(self, observations: Observations) -> Tensor:
        return self._psi(observations)

    def at(self, states: Observations, actions: Tensor) -> Tensor:
        return self.mean(states, [one_hot(actions, self.indicators).float()])[0]

    def mean(self, states: Observations, choices: list[Tensor]) -> Tensor:
        probabilities, [psi] = torch.stack(choices), parts(states)
        features = psi.new_empty(*probabilities.shape[:2], self.dim)
        features[..., : self.indicators] = probabilities
        _outer(probabilities, psi, features[..., self.indicators :])
        return features

    def filled(self, states: Observations, actions: Tensor) -> Tensor:
        [psi] = parts(states)
        # Laid out by column, as its products want it.
        filled = psi.new_empty(1 + self._psi.dim, len(psi))
        filled[0].fill_(1.0)
        filled[1:].copy_(psi.T)
        return filled.T

    def spread(self, filled: Tensor, actions: Tensor) -> Tensor:
        return self.at(filled[:, 1:].contiguous(), actions)

    def columns(self, action: int, device: torch.device) -> Tensor:
        """Those that `action` fills."""
        first = self.indicators + action * self._psi.dim
        columns = torch.arange(first - 1, first + self._psi.dim, device=device)
        columns[:1].fill_(action)
        return columns


class ContinuousLift(Basis):
    """[1, ψ(s), a, a², a ⊗ leading components of ψ(s)], with actions standardised on the sample."""

    indicators, compact, rows_axis = 1, True, 1

    def __init__(self, psi: Components, sample: Tensor) -> None:
        sample = sample.flatten(1).float()
        self._psi, self._mean = psi, sample.mean(0)
        deviation = sample.std(0, correction=0)
        self._scale = torch.where(deviation > 1e-6 * self._mean.abs(), deviation, 1.0)
        coordinates = sample.shape[1]
        self._leading = min(psi.dim, max(_INTERACTIONS // coordinates, 4))
        self.dim = 1 + psi.dim + coordinates * (2 + self._leading)

    def encoded(self, observations: Observations) -> Tensor:
        return self._psi(observations)

    def at(self, states: Observations, actions: Tensor) -> Tensor:
        return self.mean(states, [actions[None].float()])[0]

    def mean(self, states: Observations, choices: list[Tensor]) -> Tensor:
        [psi] = parts(states)
        scaled = [(draws.flatten(2) - self._mean) / self._scale for draws in choices]
        mean = torch.stack([draws.mean(0) for draws in scaled])
        square = torch.stack([(draws * draws).mean(0) for draws in scaled])
        features, actions = psi.new_empty(len(choices), len(psi), self.dim), torch.cat([mean, square], -1)
        first, end = 1 + self._psi.dim, 1 + self._psi.dim + actions.shape[-1]
        features[..., 0].fill_(1.0)
        features[..., 1:first], features[..., first:end] = psi, actions
        _outer(mean, psi[:, : self._leading], features[..., end:])
        return features


class JointLift(JointBasis):
    """[e_a, f(s, a)] for discrete actions and [1, f(s, a)] for others, for a network that sees them."""

    def __init__(self, joint: Components, space: Space, trained: bool) -> None:
        self._joint, self.discrete, self.trained = joint, isinstance(space, Discrete), trained
        self.indicators = int(space.n) if isinstance(space, Discrete) else 1
        self.dim = self.indicators + joint.dim

    def at(self, states: Observations, actions: Tensor) -> Tensor:
        outputs = self._joint(states, actions)
        marks = one_hot(actions, self.indicators) if self.discrete else torch.ones_like(outputs[:, :1])
        return torch.cat([marks.float(), outputs], 1)
