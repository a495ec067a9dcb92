"""Several networks of one shape, run together as batched products."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, silu

from torch_ope.modules import mixed_precision


class EnsembleShape(NamedTuple):
    """Layers that are not `residual` are those of a plain MLP, which features format 1 stores."""

    members: int
    widths: tuple[int, ...]
    residual: bool = True


class _Linear(nn.Module):
    """A linear layer for each member, from [members, N, inputs] to [members, N, outputs]."""

    def __init__(
        self, members: int, inputs: int, outputs: int, scale: float = 1.0, bias: float = 0.0
    ) -> None:
        super().__init__()
        limit = scale / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-limit, limit))
        self.bias = nn.Parameter(torch.empty(members * outputs).uniform_(-limit, limit) + bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(len(self.weight), 1, -1), inputs, self.weight.mT)


def _normalised(hidden: Tensor) -> Tensor:
    """On a CPU, torch's LayerNorm is twice as fast with a weight and a bias as without."""
    ones = hidden.new_ones(hidden.shape[-1])
    return layer_norm(hidden, ones.shape, ones, torch.zeros_like(ones))


class Ensemble(nn.Module):
    """Residual MLPs, whose inputs gate each block, since forces enter dynamics as products with the state.

    LayerNorm bounds each block off the data, where only the linear paths keep growing. One that is `exact`
    never runs in bfloat16.
    """

    def __init__(self, inputs: int, outputs: int, shape: EnsembleShape, exact: bool = False) -> None:
        super().__init__()
        self._exact = exact
        members, widths, residual = self.shape = shape
        self.first = _Linear(members, inputs, widths[0])
        self.blocks = nn.ModuleList(_Linear(members, *sizes) for sizes in pairwise(widths))
        self.gates = nn.ModuleList(
            _Linear(members, inputs, width, bias=1) for width in widths[1:] if residual
        )
        self.head, self.skip = _Linear(members, widths[-1], outputs), _Linear(members, inputs, outputs, 0.0)

    def forward(self, inputs: Tensor) -> Tensor:
        """[members, N, outputs], from [N, inputs] or from each member's own [members, N, inputs]."""
        inputs = inputs.expand(self.shape.members, -1, -1)
        if not self.shape.residual:
            for layer in (self.first, *self.blocks):
                inputs = silu(layer(inputs))
            return self.head(inputs)
        # Rounding averages out over training's steps, but a prediction keeps its main path exact.
        with mixed_precision(inputs.device, torch.is_grad_enabled() and not self._exact):
            hidden = self.first(inputs)
            with mixed_precision(inputs.device, not self._exact):
                for block, gate in zip(self.blocks, self.gates, strict=True):
                    hidden = hidden + gelu(block(_normalised(hidden))) * gate(inputs)
            output = self.head(hidden)
        return output + self.skip(inputs)


class Potential(Ensemble):
    """A function of the state, at first 0, whose rise is the shaped part of a reward (Ng et al., 1999).

    Its errors cancel along a rollout, where those of a network that reads the whole step would add up.
    """

    def __init__(self, size: int, shape: EnsembleShape) -> None:
        # A rise is a small difference, which rounding would swamp.
        super().__init__(size, 1, shape, exact=True)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def rise(self, states: Tensor, following: Tensor) -> Tensor:
        before, after = self(torch.cat([states, following]))[0, :, 0].chunk(2)
        return after - before
