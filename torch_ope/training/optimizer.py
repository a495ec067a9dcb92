"""Adam in each layer's own eigenbasis, a one-sided form of SOAP (Vyas et al., 2024)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_ope import ranks
from torch_ope.modules import mixed_precision

_MOMENTUM, _SQUARES, _COVARIANCE = 0.9, 0.99, 0.97
_REFRESH_EVERY = 40
_EARLY_REFRESHES = (1, 4, 10, 20)
# Past this many inputs, a layer's eigenvectors cost more than they save.
_WIDEST = 600


class Phase(NamedTuple):
    """Whether a step adds to the layers' covariances, and whether it finds their axes again."""

    observes: bool
    refreshes: bool


def _matrices(weight: Tensor) -> Tensor:
    """A weight as [outputs, inputs], or an ensemble's as [members, outputs, inputs]."""
    return weight if weight.ndim == 3 else weight.flatten(1)


class _Axes(nn.Module):
    """The eigenvectors of a running mean of GᵀG, for one weight's gradients G [..., outputs, inputs]."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        *members, _, inputs = self.shape = _matrices(weight).shape
        self.covariance = nn.Buffer(torch.zeros(*members, inputs, inputs, dtype=torch.float32))
        self.vectors = nn.Buffer(torch.eye(inputs, dtype=torch.float32).repeat(*members, 1, 1))

    def refresh(self, momentum: Tensor) -> None:
        """Find the eigenvectors again, and turn `momentum` from the old ones to the new."""
        covariance = self.covariance.double().nan_to_num()
        # Dead units repeat the eigenvalue 0, on which `eigh` can fail to converge. A shift avoids that.
        shifted = covariance / covariance.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-300)
        shifted.diagonal(dim1=-2, dim2=-1).add_(1.0)
        vectors = torch.linalg.eigh(shifted).eigenvectors.float()
        momentum.copy_(momentum @ self.vectors.mT @ vectors)
        self.vectors.copy_(vectors)


class WhitenedAdam(nn.Module):
    """Each parameter has its own rate, and matrices `decay`. As a module, its state is saved like any."""

    def __init__(self, rates: dict[nn.Parameter, float], decay: float = 0.0, whiten: bool = True) -> None:
        super().__init__()
        self._parameters_, self._rates, self._decay = list(rates), list(rates.values()), decay
        self._sizes = [parameter.numel() for parameter in rates]
        self._axes = [
            _Axes(p) if whiten and p.ndim > 1 and _matrices(p).shape[-1] <= _WIDEST else None for p in rates
        ]
        self.axes = nn.ModuleList(axes for axes in self._axes if axes is not None)
        self.momentum = nn.Buffer(torch.zeros(sum(self._sizes), dtype=torch.float32))
        self.squares = nn.Buffer(torch.zeros_like(self.momentum))
        self.pace = nn.Buffer(torch.zeros((), dtype=torch.float32), persistent=False)
        self.to(self._parameters_[0].device)

    def begin(self, count: int, pace: float) -> Phase:
        """Prepare step number `count`, from 1, at `pace` times the rates."""
        self.pace.fill_(pace * math.sqrt(1 - _SQUARES**count) / (1 - _MOMENTUM**count))
        refreshes = count in _EARLY_REFRESHES or count % _REFRESH_EVERY == 0
        return Phase(count <= _REFRESH_EVERY or count % 2 == 0, refreshes)

    def step(self, loss: Tensor, phase: Phase) -> None:
        """Descend the mean of the ranks' losses."""
        gradients = torch.autograd.grad(loss, self._parameters_, materialize_grads=True)
        if ranks.count() > 1:
            gradients = tuple(gradient / ranks.count() for gradient in gradients)
            ranks.add_(gradients)
        with torch.no_grad(), mixed_precision(loss.device):
            turned = self._turned(gradients, phase)
            turned /= turned.norm().clamp(min=1)
            self.momentum.lerp_(turned, 1 - _MOMENTUM)
            self.squares.lerp_(turned.square(), 1 - _SQUARES)
            steps = (self.momentum / self.squares.sqrt().add_(1e-12)).mul_(self.pace).split(self._sizes)
            for weight, rate, axes, step in zip(
                self._parameters_, self._rates, self._axes, steps, strict=True
            ):
                step = step if axes is None else step.view(axes.shape) @ axes.vectors.mT
                if self._decay and weight.ndim > 1:
                    weight.mul_(1 - rate * self._decay * self.pace)
                weight.sub_(step.view_as(weight), alpha=rate)

    def _turned(self, gradients: tuple[Tensor, ...], phase: Phase) -> Tensor:
        """All the gradients in their layers' axes, as one vector."""
        turned = []
        for gradient, axes, momentum in zip(
            gradients, self._axes, self.momentum.split(self._sizes), strict=True
        ):
            if axes is not None:
                gradient = _matrices(gradient).float()
                if phase.observes:
                    axes.covariance.lerp_((gradient.mT @ gradient).float(), 1 - _COVARIANCE)
                if phase.refreshes:
                    axes.refresh(momentum.view_as(gradient))
                gradient = gradient @ axes.vectors
            turned.append(gradient.flatten().float())
        return torch.cat(turned)
