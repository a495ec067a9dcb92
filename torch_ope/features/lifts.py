"""From a network's components to a `Basis`, for each kind of network and of action."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torch_ope.features.components import Components
from torch_ope.observations import Observations

# The number of products of a state component with a continuous action's coordinate.
_INTERACTIONS = 128


def _with_constant(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (1, 0), value=1.0)


class DiscreteBlocks:
    """[e_a, e_a ⊗ ψ(s)]: a separate linear function of the state for each action."""

    def __init__(self, psi: Components, actions: int) -> None:
        self._psi, self.indicators, self.dim = psi, actions, actions * (1 + psi.dim)

    def logged(self, observations: Observations, actions: Tensor) -> Tensor:
        return self.expected(observations, [one_hot(actions, self.indicators).float()])[0]

    def expected(self, observations: Observations, choices: list[Tensor]) -> Tensor:
        probabilities, psi = torch.stack(choices), self._psi(observations)
        features = psi.new_empty(*probabilities.shape[:2], self.dim)
        features[..., : self.indicators] = probabilities
        blocks = features[..., self.indicators :].unflatten(-1, (self.indicators, self._psi.dim))
        torch.mul(probabilities[..., None], psi[:, None], out=blocks)
        return features


class ContinuousLift:
    """[1, ψ(s), a, a², a ⊗ leading components of ψ(s)], with actions standardised on the sample."""

    indicators = 1

    def __init__(self, psi: Components, sample: Tensor) -> None:
        sample = sample.flatten(1).float()
        self._psi, self._mean = psi, sample.mean(0)
        deviation = sample.std(0, correction=0)
        self._scale = torch.where(deviation > 1e-6 * self._mean.abs(), deviation, 1.0)
        coordinates = sample.shape[1]
        self._leading = min(psi.dim, max(_INTERACTIONS // coordinates, 4))
        self.dim = 1 + psi.dim + coordinates * (2 + self._leading)

    def logged(self, observations: Observations, actions: Tensor) -> Tensor:
        return self.expected(observations, [actions[None].float()])[0]

    def expected(self, observations: Observations, choices: list[Tensor]) -> Tensor:
        psi = self._psi(observations).expand(len(choices), -1, -1)
        scaled = [(draws.flatten(2) - self._mean) / self._scale for draws in choices]
        mean = torch.stack([draws.mean(0) for draws in scaled])
        square = torch.stack([(draws * draws).mean(0) for draws in scaled])
        products = (mean[..., None] * psi[..., None, : self._leading]).flatten(-2)
        return torch.cat([torch.ones_like(mean[..., :1]), psi, mean, square, products], -1)


class DiscreteJoint:
    """[e_a, f(s, a)], for a network that sees discrete actions itself."""

    def __init__(self, joint: Components, actions: int) -> None:
        self._joint, self.indicators, self.dim = joint, actions, actions + joint.dim

    def logged(self, observations: Observations, actions: Tensor) -> Tensor:
        return torch.cat([one_hot(actions, self.indicators).float(), self._joint(observations, actions)], -1)

    def expected(self, observations: Observations, choices: list[Tensor]) -> Tensor:
        probabilities = torch.stack(choices)
        mean = probabilities.new_zeros(*probabilities.shape[:2], self._joint.dim)
        for action in range(self.indicators):
            actions = torch.full(mean.shape[1:2], action, device=mean.device)
            mean.addcmul_(probabilities[..., action, None], self._joint(observations, actions))
        return torch.cat([probabilities, mean], -1)


class ContinuousJoint:
    """[1, f(s, a)], for a network that sees continuous actions itself."""

    indicators = 1

    def __init__(self, joint: Components) -> None:
        self._joint, self.dim = joint, 1 + joint.dim

    def logged(self, observations: Observations, actions: Tensor) -> Tensor:
        return _with_constant(self._joint(observations, actions))

    def expected(self, observations: Observations, choices: list[Tensor]) -> Tensor:
        means = [
            torch.stack([self._joint(observations, draw) for draw in draws]).mean(0) for draws in choices
        ]
        return _with_constant(torch.stack(means))
