"""An agent's own network, or a user's, as the encoder of observations."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from torch_ope.encoders import Encoder, Standardize, deviation
from torch_ope.errors import InputError
from torch_ope.features.layers import agent_layer
from torch_ope.modules import Frozen, copy_of
from torch_ope.observations import Observations
from torch_ope.policies.target import Target
from torch_ope.spaces import Leaf, ObservationSpace, cases, subspaces


def _made_up(space: Leaf) -> Tensor:
    """Two fixed rows, which hold nothing of any log."""
    if not isinstance(space, Box):
        starts, counts = cases(space)
        return torch.tensor(np.stack([starts, starts + counts - 1])).reshape(2, *space.shape or ())
    ramp = torch.linspace(0, 1, 2 * math.prod(space.shape), dtype=torch.float32).reshape(2, *space.shape)
    return (255 * ramp).byte() if space.dtype == np.uint8 else ramp


class CopiedEncoder(Encoder):
    """A copy of a network from elsewhere, whose outputs `_layer` reads.

    A file holds the copy's weights but not its code. `signature` is its output on made-up observations, by
    which a later job tells whether the code that it was given is the same.
    """

    _layer: Callable[[Observations], Any]

    def __init__(self, source: str, space: ObservationSpace, device: torch.device) -> None:
        super().__init__()
        rows = {key: _made_up(part).to(device) for key, part in subspaces(space).items()}
        self._made_up: Observations = rows.get("", rows)
        self._source = source

    def _read_from(self, layer: Callable[[Observations], Any]) -> None:
        self._layer = layer
        self.signature = nn.Buffer(self._outputs(self._made_up).detach().clone())
        self.dim = self.signature.shape[1]
        self.standardize = Standardize(self.dim)

    def _outputs(self, observations: Observations) -> Tensor:
        outputs = self._layer(observations)
        if not isinstance(outputs, Tensor):
            raise InputError(self._source, "as an encoder it gives no tensor", "Give another --encoder")
        return outputs.reshape(len(outputs), -1).float()

    @torch.no_grad()
    def sign(self) -> None:
        self.signature.copy_(self._outputs(self._made_up))

    def is_as_signed(self) -> bool:
        gap = (self._outputs(self._made_up) - self.signature).norm()
        return bool(gap <= 1e-2 * self.signature.norm())

    def adapt(self, sample: Observations) -> None:
        outputs = self._outputs(sample)
        self.standardize.adapt(outputs)
        # A layer's units share a scale. One that is almost always off must not be blown up.
        self.standardize.scale.copy_(deviation((outputs - self.standardize.mean).flatten()))

    def forward(self, observations: Observations) -> Tensor:
        return self.standardize(self._outputs(observations))


class AgentEncoder(CopiedEncoder):
    """A copy of the agent, read at the module `name` or else at what its last linear layer reads."""

    def __init__(
        self, target: Target, name: str | None, space: ObservationSpace, device: torch.device, finetune: bool
    ) -> None:
        super().__init__(target.source, space, device)
        policy = target.policy
        if isinstance(policy, nn.Module):
            self.agent = policy = copy_of(policy).to(device).eval().requires_grad_(finetune)
        layer = agent_layer(replace(target, policy=policy), name, self._made_up, None)
        layer.route.gradients = finetune
        self._read_from(layer)


class OwnEncoder(CopiedEncoder):
    """A copy of a user's network of raw observations. Those of its parameters that want gradients train."""

    def __init__(self, network: nn.Module, space: ObservationSpace, device: torch.device) -> None:
        super().__init__(f"encoder {type(network).__name__}", space, device)
        self.own = copy_of(network).to(device).eval()
        layer = Frozen(self.own, self._source)
        layer.gradients = True
        self._read_from(layer)
