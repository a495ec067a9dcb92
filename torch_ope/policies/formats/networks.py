"""Parts from which the loaders rebuild a network out of its weights."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import AffineTransform, Normal, TanhTransform, Transform, TransformedDistribution

from torch_ope.linear.kernels import fuse_
from torch_ope.observations import Observations, each, parts
from torch_ope.policies.agent import Agent
from torch_ope.spaces import upright


class Rebuilt(Agent):
    """A normaliser followed by a network. With no `action_space`, the actions' bounds are not known."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        normalizer: nn.Module | None,
        network: nn.Module,
        samples: bool,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.normalizer, self.network, self.is_distribution = normalizer or nn.Identity(), network, samples
        fuse_(self)
        self.eval().requires_grad_(False)

    def forward(self, observations: Observations) -> Any:
        assert isinstance(observations, Tensor)
        shaped = upright(observations, self.observation_space).reshape(-1, *self.observation_space.shape)
        return self.network(self.normalizer(shaped.float()))


class _Rescaling(AffineTransform):
    """It keeps an action's shape. torch would import SymPy, for half a second, to find that out."""

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return shape

    inverse_shape = forward_shape


def to_bounds(gaussian: Normal, middle: Tensor, half_range: Tensor, squash: Transform | None = None) -> Any:
    """The distribution of a Gaussian's samples after `squash`, by default tanh, and rescaling."""
    transforms = [squash or TanhTransform(), _Rescaling(middle, half_range)]
    return TransformedDistribution(gaussian, transforms, validate_args=False)


def layer(weights: dict[str, Tensor], name: str, stride: int = 1) -> nn.Module:
    """The linear or convolutional layer that holds these weights. Its size comes from them alone."""
    weight = weights[f"{name}.weight"]
    outputs, inputs, *kernel = weight.shape
    with torch.random.fork_rng([]):
        made = (
            nn.Conv2d(inputs, outputs, (kernel[0], kernel[1]), stride)
            if kernel
            else nn.Linear(inputs, outputs)
        )
    made.load_state_dict({"weight": weight, "bias": weights[f"{name}.bias"]})
    return made


class Logits(nn.Module):
    """Turns logits into a distribution over actions."""

    def forward(self, logits: Tensor) -> Any:
        return torch.distributions.Categorical(logits=logits, validate_args=False)


class Squashed(nn.Module):
    """Takes unbounded outputs through tanh to the actions' bounds."""

    def __init__(self, middle: Tensor, half_range: Tensor) -> None:
        super().__init__()
        self.middle, self.half_range = nn.Buffer(middle), nn.Buffer(half_range)

    def forward(self, actions: Tensor) -> Tensor:
        return self.middle + self.half_range * actions.tanh()


def in_batches(network: Callable[[Any], Tensor], observations: Observations, size: int) -> Tensor:
    """The output of a network that takes only batches of `size` rows, for any number of rows."""
    first = parts(observations)[0]
    rows = torch.arange(len(first) + -len(first) % size, device=first.device) % len(first)
    return torch.cat([network(each(itemgetter(at), observations)) for at in rows.split(size)])[: len(first)]
