"""Adam in each layer's own eigenbases: SOAP (Vyas et al., 2024)."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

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
    """Weights of one shape, which share each product. `state` is their part of the optimiser's."""

    def __init__(self, state: list[Tensor], outputs: int, inputs: int) -> None:
        super().__init__()
        self._work, self._momentum, self._squares = (part.view(-1, outputs, inputs) for part in state)
        self.inputs, self.outputs = (
            _Axes(len(self._work), size) if size <= _WIDEST else None for size in (inputs, outputs)
        )

    def turn_(self, phase: Phase) -> None:
        """Put the gradients in its axes."""
        turned = own = self._work
        if self.inputs:
            self.inputs.update(own, self._momentum, self._squares, phase)
            turned = torch.bmm(turned, self.inputs.vectors)
        if self.outputs:
            self.outputs.update(own.mT, self._momentum.mT, self._squares.mT, phase)
            turned = torch.bmm(self.outputs.vectors.mT, turned)
        own.copy_(turned)

    def turn_back_(self) -> None:
        step = torch.bmm(self._work, self.inputs.vectors.mT) if self.inputs else self._work
        self._work.copy_(torch.bmm(self.outputs.vectors, step) if self.outputs else step)


class WhitenedAdam(nn.Module):
    """Each parameter has its own rate, and matrices `decay`. As a module, its state is saved like any."""

    def __init__(self, rates: Mapping[Any, float], decay: float = 0.0, whiten: bool = True) -> None:
        super().__init__()
        alike: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        for weight in rates:
            alike[_matrices(weight).shape[1:] if whiten and weight.ndim > 1 else ()].append(weight)
        shapes = sorted(alike, key=lambda shape: (len(shape), math.prod(shape)), reverse=True)
        self._weights = weights = [weight for shape in shapes for weight in alike[shape]]
        self._rates = [rates[weight] for weight in weights]
        self._decays = {w: -rates[w] * decay for w in weights if decay and w.ndim > 1}
        # One vector holds all the gradients, and then the steps that are made of them.
        sizes, device = [weight.numel() for weight in weights], weights[0].device
        self._work = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self._views = [part.view(w.shape) for part, w in zip(self._work.split(sizes), weights, strict=True)]
        self.momentum, self.squares = (nn.Buffer(torch.zeros_like(self._work)) for _ in range(2))
        self.pace = self._work.new_zeros(())

        parts = [sum(map(torch.numel, alike[shape])) for shape in shapes]
        each = zip(shapes, *(x.split(parts) for x in (self._work, self.momentum, self.squares)), strict=True)
        self._stacks = [_Stack(own, *shape) for shape, *own in each if shape]
        self.stacks = nn.ModuleList(self._stacks).to(device)

    def begin(self, count: int, pace: float) -> Phase:
        """Prepare step number `count`, from 1, at `pace` times the rates."""
        self.pace.fill_(pace * math.sqrt(1 - _SQUARES**count) / (1 - _MOMENTUM**count))
        refreshes = count in _EARLY_REFRESHES or count % _REFRESH_EVERY == 0
        return Phase(count <= _EARLY_REFRESHES[-1] or count % _OBSERVE_EVERY == 0, refreshes)

    def step(self, loss: Tensor, phase: Phase) -> None:
        """Descend the mean of the ranks' losses."""
        gradients, work = torch.autograd.grad(loss, self._weights, materialize_grads=True), self._work
        torch.foreach.copy_(self._views, gradients)
        if ranks.count() > 1:
            ranks.add_([work.div_(ranks.count())])
        norm = work.dot(work).sqrt().clamp(min=1)
        with torch.no_grad(), mixed_precision(work.device):
            for stack in self._stacks:
                stack.turn_(phase)
            self.momentum.lerp_(work.div_(norm), 1 - _MOMENTUM)
            self.squares.lerp_(work.square_(), 1 - _SQUARES)
            torch.add(self.squares, 1e-24, out=work).rsqrt_().mul_(self.momentum)
            for stack in self._stacks:
                stack.turn_back_()
            if decayed := list(self._decays):
                paces = [self.pace] * len(decayed)
                torch.foreach.addcmul_(decayed, decayed, paces, value=list(self._decays.values()))
            paces = [self.pace] * len(self._views)
            torch.foreach.addcmul_(self._weights, self._views, paces, value=[-rate for rate in self._rates])
