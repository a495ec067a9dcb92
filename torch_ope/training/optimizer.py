"""Adam in each layer's own eigenbases: SOAP (Vyas et al., 2024)."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_ope import ranks
from torch_ope.modules import mixed_precision

_MOMENTUM, _SQUARES, _COVARIANCE = 0.9, 0.99, 0.94
_OBSERVE_EVERY, _REFRESH_EVERY = 4, 80
_EARLY_REFRESHES = (1, 2, 4, 10, 20, 40)
# Past this many inputs or outputs, a layer's eigenvectors cost more than they save.
_WIDEST = 600


class Phase(NamedTuple):
    """Whether a step adds to the layers' covariances, and whether it finds their axes again."""

    observes: bool
    refreshes: bool


def _matrices(weight: Tensor) -> Tensor:
    """A weight as [1, outputs, inputs], or an ensemble's as [members, outputs, inputs]."""
    return weight if weight.ndim == 3 else weight.flatten(1)[None]


class _Axes(nn.Module):
    """The eigenvectors of a running mean of GᵀG, for each of a stack of gradients G [count, any, size]."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.covariance = nn.Buffer(torch.zeros(count, size, size, dtype=torch.float32))
        self.vectors = nn.Buffer(torch.eye(size, dtype=torch.float32).repeat(count, 1, 1))

    def update(self, gradients: Tensor, momentum: Tensor, squares: Tensor, phase: Phase) -> None:
        """A refresh is one step of orthogonal iteration. It turns Adam's two means to the new axes."""
        if phase.observes:
            self.covariance.lerp_((gradients.mT @ gradients).float(), 1 - _COVARIANCE)
        if phase.refreshes:
            with mixed_precision(gradients.device, False):
                scale = self.covariance.norm(dim=(1, 2), keepdim=True)
                # The shift leaves the axes of dead units as they were.
                iterated = (self.covariance / scale).nan_to_num() @ self.vectors + 1e-6 * self.vectors
                vectors = torch.linalg.qr(iterated).Q
                turn = self.vectors.mT @ vectors
                momentum.copy_(momentum @ turn)
                squares.copy_(squares @ turn.square())
                self.vectors.copy_(vectors)


class _Stack(nn.Module):
    """Weights of one shape, which share each product. They are at `places` among all the parameters."""

    def __init__(self, places: list[int], count: int, outputs: int, inputs: int) -> None:
        super().__init__()
        self.places, self.shape = places, (count, outputs, inputs)
        self.inputs, self.outputs = (
            _Axes(count, size) if size <= _WIDEST else None for size in (inputs, outputs)
        )

    def turned(
        self, gradients: tuple[Tensor, ...], momentum: Tensor, squares: Tensor, phase: Phase
    ) -> Tensor:
        """From all the parameters' gradients, its own in its axes."""
        turned = own = torch.cat([_matrices(gradients[place]) for place in self.places]).float()
        momentum, squares = momentum.view(self.shape), squares.view(self.shape)
        if self.inputs:
            self.inputs.update(own, momentum, squares, phase)
            turned = turned @ self.inputs.vectors
        if self.outputs:
            self.outputs.update(own.mT, momentum.mT, squares.mT, phase)
            turned = self.outputs.vectors.mT @ turned
        return turned.flatten()

    def turned_back(self, step: Tensor) -> Tensor:
        step = step.view(self.shape)
        step = step @ self.inputs.vectors.mT if self.inputs else step
        return (self.outputs.vectors @ step if self.outputs else step).flatten()


class WhitenedAdam(nn.Module):
    """Each parameter has its own rate, and matrices `decay`. As a module, its state is saved like any."""

    def __init__(self, rates: dict[nn.Parameter, float], decay: float = 0.0, whiten: bool = True) -> None:
        super().__init__()
        self._weights, self._rates, self._decay = list(rates), list(rates.values()), decay
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place, weight in enumerate(rates):
            alike[_matrices(weight).shape[1:] if whiten and weight.ndim > 1 else ()].append(place)
        self._plain = alike.pop((), [])
        self._stacks = [
            _Stack(places, sum(len(_matrices(self._weights[place])) for place in places), *shape)
            for shape, places in alike.items()
        ]
        self.stacks = nn.ModuleList(self._stacks)
        # All the steps are one vector: each stack's, and then those of the plain parameters.
        self._order = [*(place for stack in self._stacks for place in stack.places), *self._plain]
        self._sizes = [self._weights[place].numel() for place in self._order]
        self._parts = [math.prod(stack.shape) for stack in self._stacks]
        self._parts.append(sum(self._sizes) - sum(self._parts))
        self.momentum = nn.Buffer(torch.zeros(sum(self._sizes), dtype=torch.float32))
        self.squares = nn.Buffer(torch.zeros_like(self.momentum))
        self.pace = nn.Buffer(torch.zeros((), dtype=torch.float32), persistent=False)
        self.to(self._weights[0].device)

    def begin(self, count: int, pace: float) -> Phase:
        """Prepare step number `count`, from 1, at `pace` times the rates."""
        self.pace.fill_(pace * math.sqrt(1 - _SQUARES**count) / (1 - _MOMENTUM**count))
        refreshes = count in _EARLY_REFRESHES or count % _REFRESH_EVERY == 0
        return Phase(count <= _EARLY_REFRESHES[-1] or count % _OBSERVE_EVERY == 0, refreshes)

    def step(self, loss: Tensor, phase: Phase) -> None:
        """Descend the mean of the ranks' losses."""
        gradients = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        if ranks.count() > 1:
            gradients = tuple(gradient / ranks.count() for gradient in gradients)
            ranks.add_(gradients)
        with torch.no_grad(), mixed_precision(loss.device):
            each = zip(
                self._stacks, *(x.split(self._parts) for x in (self.momentum, self.squares)), strict=False
            )
            parts = [stack.turned(gradients, *means, phase).float() for stack, *means in each]
            turned = torch.cat(parts + [gradients[place].flatten().float() for place in self._plain])
            turned /= turned.norm().clamp(min=1)
            self.momentum.lerp_(turned, 1 - _MOMENTUM)
            self.squares.lerp_(turned.square_(), 1 - _SQUARES)
            steps = (self.squares + 1e-24).rsqrt_().mul_(self.momentum).mul_(self.pace)
            for stack, part in zip(self._stacks, steps.split(self._parts), strict=False):
                part.copy_(stack.turned_back(part))
            for place, step in zip(self._order, steps.split(self._sizes), strict=True):
                weight, rate = self._weights[place], self._rates[place]
                if self._decay and weight.ndim > 1:
                    weight.addcmul_(weight, self.pace, value=-rate * self._decay)
                weight.sub_(step.view_as(weight), alpha=rate)
