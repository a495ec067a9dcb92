"""Adam in each layer's own eigenbasis, a one-sided form of SOAP (Vyas et al., 2024)."""

import math

import torch
from torch import Tensor, nn

from torch_ope.modules import mixed_precision

_MOMENTUM, _SQUARES, _COVARIANCE = 0.9, 0.99, 0.97
_REFRESH_EVERY = 40
_EARLY_REFRESHES = (1, 4, 10, 20)
# Past this many inputs, a layer's eigenvectors cost more than they save.
_WIDEST = 600


class _Axes(nn.Module):
    """The eigenvectors of a running mean of GᵀG, for one weight's gradients G [outputs, inputs]."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.covariance = nn.Buffer(torch.zeros(inputs, inputs, dtype=torch.float32))
        self.vectors = nn.Buffer(torch.eye(inputs, dtype=torch.float32))

    def refresh(self, momentum: Tensor) -> None:
        """Find the eigenvectors again, and turn `momentum` from the old ones to the new."""
        covariance = self.covariance.double().nan_to_num()
        # Dead units repeat the eigenvalue 0, on which `eigh` can fail to converge. A shift avoids that.
        shifted = covariance / covariance.trace().clamp(min=1e-300) + torch.eye(len(covariance)).to(
            covariance
        )
        vectors = torch.linalg.eigh(shifted).eigenvectors.float()
        momentum.copy_(momentum @ self.vectors.T @ vectors)
        self.vectors.copy_(vectors)


class WhitenedAdam(nn.Module):
    """Each parameter has its own rate. It is a module so that its state is saved like any other."""

    def __init__(self, rates: dict[nn.Parameter, float]) -> None:
        super().__init__()
        self._parameters_, self._rates = list(rates), list(rates.values())
        self._sizes = [parameter.numel() for parameter in rates]
        self._axes = [_Axes(p[0].numel()) if p.ndim > 1 and p[0].numel() <= _WIDEST else None for p in rates]
        self.axes = nn.ModuleList(axes for axes in self._axes if axes is not None)
        self.momentum = nn.Buffer(torch.zeros(sum(self._sizes), dtype=torch.float32))
        self.squares = nn.Buffer(torch.zeros_like(self.momentum))
        self.to(self._parameters_[0].device)

    def step(self, loss: Tensor, count: int, pace: float) -> None:
        """Take step number `count`, from 1, at `pace` times the rates."""
        gradients = torch.autograd.grad(loss, self._parameters_, materialize_grads=True)
        with torch.no_grad(), mixed_precision(loss.device):
            turned = self._turned(gradients, count)
            turned /= turned.norm().clamp(min=1)
            self.momentum.lerp_(turned, 1 - _MOMENTUM)
            self.squares.lerp_(turned.square(), 1 - _SQUARES)
            steps = (self.momentum / self.squares.sqrt().add_(1e-12)).split(self._sizes)
            pace *= math.sqrt(1 - _SQUARES**count) / (1 - _MOMENTUM**count)
            for weight, rate, axes, step in zip(
                self._parameters_, self._rates, self._axes, steps, strict=True
            ):
                step = step if axes is None else step.view(len(weight), -1) @ axes.vectors.T
                weight.sub_(step.view_as(weight), alpha=rate * pace)

    def _turned(self, gradients: tuple[Tensor, ...], count: int) -> Tensor:
        """All the gradients in their layers' axes, as one vector."""
        turned = []
        for gradient, axes, momentum in zip(
            gradients, self._axes, self.momentum.split(self._sizes), strict=True
        ):
            if axes is not None:
                gradient = gradient.flatten(1).float()
                if count <= _REFRESH_EVERY or count % 2 == 0:
                    axes.covariance.lerp_((gradient.T @ gradient).float(), 1 - _COVARIANCE)
                if count in _EARLY_REFRESHES or count % _REFRESH_EVERY == 0:
                    axes.refresh(momentum.view_as(gradient))
                gradient = gradient @ axes.vectors
            turned.append(gradient.flatten().float())
        return torch.cat(turned)
