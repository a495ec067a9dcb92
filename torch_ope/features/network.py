"""The trainable feature network."""

from itertools import pairwise

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from torch_ope.encoders import Encoder, action_encoder
from torch_ope.features.basis import JointBasis
from torch_ope.linear.kernels import quick_layers
from torch_ope.modules import mixed_precision
from torch_ope.observations import Observations
from torch_ope.spaces import Space


class Mlp(nn.Module):
    """Trains in bfloat16 where it can, except for the first layer: that would blur its inputs."""

    def __init__(self, inputs: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for narrow, wide in pairwise((inputs, *widths)):
            layers += [nn.Linear(narrow, wide), nn.LayerNorm(wide), nn.ReLU(inplace=True)]
        self.first, self.rest = layers[0], nn.Sequential(*layers[1:])

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first(inputs)
        with mixed_precision(inputs.device) if self.training else quick_layers(inputs):
            return self.rest(hidden).float()


class FeatureNetwork(nn.Module, JointBasis):
    """f(s, a) for all policies. As a `Basis` it is [e_a, f] for discrete actions, and [1, f] otherwise."""

    trained = True

    def __init__(self, encoder: Encoder, space: Space, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.encoder, self.actions = encoder, action_encoder(space)
        self.trunk = Mlp(encoder.dim + self.actions.dim, widths)
        self.discrete = isinstance(space, Discrete)
        self.indicators = self.actions.dim if self.discrete else 1
        self.dim = self.indicators + widths[-1]

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """φ [N, dim], from encoded observations."""
        coded = self.actions(actions)
        indicators = coded if self.discrete else torch.ones_like(coded[:, :1])
        return torch.cat([indicators, self.trunk(torch.cat([states, coded], 1))], 1)

    def encoded(self, observations: Observations) -> Tensor:
        return self.encoder(observations)

    def at(self, states: Observations, actions: Tensor) -> Tensor:
        return self(states, actions)

    def values(self, observations: Observations, choices: list[Tensor], weights: Tensor) -> Tensor:
        """Each policy's mean of φᵀw, [K, N], for `weights` [K, dim]. The mean φ are never formed."""
        states = self.encoded(observations)
        if self.discrete:
            each = torch.stack([weights @ phi.T for phi in self._each_action(states)], -1)
            return (each * torch.stack(choices)).sum(-1)
        pairs = zip(choices, weights, strict=True)
        return torch.stack([torch.stack([self(states, a) @ w for a in draws]).mean(0) for draws, w in pairs])
