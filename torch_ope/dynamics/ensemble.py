"""Several networks of one shape, run together as batched products."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from torch_ope.modules import mixed_precision


class EnsembleShape(NamedTuple):
    """Layers that are not `residual` are those of a plain MLP, which features format 1 stores."""

    members: int
    widths: tuple[int, ...]
    residual: bool = True


class _Linear(nn.Module):
    """A linear layer for each member, from [members, N, inputs] to [members, N, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        limit = scale / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-limit, limit))
        self.bias = nn.Parameter(torch.empty(members * outputs).uniform_(-limit, limit))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(len(self.weight), 1, -1), inputs, self.weight.mT)


class Ensemble(nn.Module):
    """Residual MLPs. LayerNorm bounds each block off the data, where only the linear paths keep growing."""

    def __init__(self, inputs: int, outputs: int, shape: EnsembleShape) -> None:
        super().__init__()
        members, widths, _ = self.shape = shape
        self.first = _Linear(members, inputs, widths[0])
        self.blocks = nn.ModuleList(_Linear(members, *sizes) for sizes in pairwise(widths))
        self.head, self.skip = _Linear(members, widths[-1], outputs), _Linear(members, inputs, outputs, 0.0)

    def forward(self, inputs: Tensor) -> Tensor:
        """[members, N, outputs], from [N, inputs] or from each member's own [members, N, inputs]."""
        inputs = inputs.expand(self.shape.members, -1, -1)
        hidden = self.first(inputs) if self.shape.residual else silu(self.first(inputs))
        with mixed_precision(inputs.device, self.shape.residual):
            for block in self.blocks:
                if self.shape.residual:
                    hidden = hidden + silu(block(layer_norm(hidden, hidden.shape[-1:])))
                else:
                    hidden = silu(block(hidden))
        return self.head(hidden) + self.skip(inputs)
