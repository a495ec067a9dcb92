"""From raw observations and actions to vectors of about unit scale."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from torch_ope.limits import MOST_EMBEDDED, check_limit
from torch_ope.modules import mixed_precision
from torch_ope.observations import Observations, parts
from torch_ope.spaces import Leaf, ObservationSpace, Space, cases, subspaces

_EMBEDDING = 32
_IMAGE_FEATURES = 64
_SMALLEST_IMAGE = 8
_CHANNELS = (16, 32, 32, 64)


def deviation(rows: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 where it is constant up to rounding."""
    found = rows.std(0, correction=0)
    return torch.where(found > 1e-7 * rows.abs().amax(0), found, 1.0)


def is_image(space: Leaf) -> bool:
    """Two sides of at least 8, and either a third axis of channels or bytes for pixels."""
    if not isinstance(space, Box):
        return False
    axes = (2, 3) if space.dtype == np.uint8 else (3,)
    return len(space.shape) in axes and sorted(space.shape)[-2] >= _SMALLEST_IMAGE


class Part(nn.Module):
    """Maps a batch to [N, dim]. `adapt` takes its scales from a sample."""

    dim: int

    def adapt(self, sample: Tensor) -> None:
        pass


class Standardize(Part):
    """Works in float64, so that a coordinate that is large but hardly varies keeps its digits."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.mean = nn.Buffer(torch.zeros(dim, dtype=torch.float64))
        self.scale = nn.Buffer(torch.ones(dim, dtype=torch.float64))

    def adapt(self, sample: Tensor) -> None:
        sample = sample.reshape(len(sample), -1).double()
        self.mean.copy_(sample.mean(0))
        self.scale.copy_(deviation(sample))

    def forward(self, values: Tensor) -> Tensor:
        return ((values.reshape(len(values), self.dim) - self.mean) / self.scale).float()

    def restore(self, standard: Tensor) -> Tensor:
        return self.mean + self.scale * standard


class _Indicator(Part):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.dim = count

    def forward(self, values: Tensor) -> Tensor:
        return (values[:, None] == torch.arange(self.dim, device=values.device)).float()


class _Embedding(Part):
    """The sum of a learned vector for each coordinate's value."""

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        starts, counts = cases(space)
        remedy = "Number them from 0 without gaps, or store them as floats"
        check_limit("the observation", int(counts.sum()), MOST_EMBEDDED, "discrete values", remedy)
        self.dim = _EMBEDDING
        self.table = nn.Embedding(int(counts.sum()), self.dim)
        self.offsets = nn.Buffer(torch.as_tensor(counts.cumsum() - counts - starts), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return self.table(values.reshape(len(values), -1) + self.offsets).sum(1)


class _Image(Part):
    """Convolutions that halve the image until it is at most 6 pixels wide. The shorter end holds channels."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.dim = _IMAGE_FEATURES
        self._shape = shape if len(shape) == 3 else (*shape, 1)
        self._channels_last = self._shape[2] < self._shape[0]
        channels, *sides = self._shape[2:] + self._shape[:2] if self._channels_last else self._shape
        layers: list[nn.Module] = []
        while max(sides) > 6:
            wider = _CHANNELS[min(len(layers) // 2, len(_CHANNELS) - 1)]
            layers += [nn.Conv2d(channels, wider, 3, stride=2, padding=1), nn.ReLU()]
            channels, sides = wider, [(side + 1) // 2 for side in sides]
        last = nn.Linear(channels * math.prod(sides), self.dim)
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.LayerNorm(self.dim))
        self.mean, self.scale = nn.Buffer(torch.zeros(self._shape)), nn.Buffer(torch.ones(()))

    def adapt(self, sample: Tensor) -> None:
        # Taking the mean image away removes a still background.
        sample = sample.reshape(-1, *self._shape).float()
        self.mean.copy_(sample.mean(0))
        self.scale.copy_(deviation((sample - self.mean).flatten()))

    def forward(self, images: Tensor) -> Tensor:
        images = ((images.reshape(-1, *self._shape) - self.mean) / self.scale).float()
        with mixed_precision(images.device, self.training):
            return self.layers(images.permute(0, 3, 1, 2) if self._channels_last else images).float()


def action_encoder(space: Space) -> Part:
    return _Indicator(int(space.n)) if isinstance(space, Discrete) else Standardize(math.prod(space.shape))


class Encoder(nn.Module):
    """Maps a batch of observations to [N, dim]. `adapt` takes its scales from a sample."""

    dim: int

    def adapt(self, sample: Observations) -> None:
        raise NotImplementedError


class SpaceEncoder(Encoder):
    """A new encoder: each part of the observation as its space calls for, side by side."""

    def __init__(self, space: ObservationSpace) -> None:
        super().__init__()
        self._parts = [self._part(part) for part in subspaces(space).values()]
        self.parts = nn.ModuleList(self._parts)
        self.dim = sum(part.dim for part in self._parts)

    @staticmethod
    def _part(space: Leaf) -> Part:
        if isinstance(space, Discrete | MultiDiscrete):
            return _Embedding(space)
        return _Image(space.shape) if is_image(space) else Standardize(math.prod(space.shape))

    def adapt(self, sample: Observations) -> None:
        for part, values in zip(self._parts, parts(sample), strict=True):
            part.adapt(values)

    def forward(self, observations: Observations) -> Tensor:
        pairs = zip(self._parts, parts(observations), strict=True)
        return torch.cat([part(values) for part, values in pairs], 1)
