"""A learned model of one step, for observations that are vectors."""

import math
from typing import NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from torch_ope.features.encoders import Standardize, action_encoder, is_image
from torch_ope.features.network import Mlp
from torch_ope.observations import Observations
from torch_ope.spaces import Spaces, subspaces

# A policy may go a little past the states of the log: this share of each coordinate's range.
_MARGIN = 0.1
_LOG_LEAST_NOISE = -5.0


def can_model(spaces: Spaces) -> bool:
    return all(isinstance(s, Box) and not is_image(s) for s in subspaces(spaces.observation).values())


class Prediction(NamedTuple):
    """A Gaussian over the standardised (s′ − s, r) if the episode goes on, and what happens if it ends."""

    mean: Tensor
    log_noise: Tensor
    ending_logit: Tensor
    last_reward: Tensor


class Outcome(NamedTuple):
    """The next state if the episode goes on, the probability that it does, and the expected reward."""

    states: Tensor
    live: Tensor
    reward: Tensor


class TransitionModel(nn.Module):
    def __init__(self, spaces: Spaces, widths: tuple[int, ...]) -> None:
        super().__init__()
        self._boxes = {key: box for key, box in subspaces(spaces.observation).items() if isinstance(box, Box)}
        size = sum(math.prod(box.shape) for box in self._boxes.values())
        self.states, self.actions = Standardize(size), action_encoder(spaces.action)
        self.outcomes = Standardize(size + 1)
        self.trunk = Mlp(size + self.actions.dim, widths, normalized=False)
        self.head = nn.Linear(widths[-1], 2 * (size + 1) + 2)
        self.state_range = nn.Buffer(torch.zeros(2, size, dtype=torch.float64))
        self.reward_range = nn.Buffer(torch.zeros(2, dtype=torch.float64))
        self.whole = nn.Buffer(torch.zeros(size, dtype=torch.bool))

    def adapt(
        self, states: Tensor, actions: Tensor, rewards: Tensor, following: Tensor, live: Tensor
    ) -> None:
        """Take scales and limits from a log's columns."""
        self.states.adapt(states)
        self.actions.adapt(actions)
        self.outcomes.adapt(torch.cat([following - states, rewards[:, None]], 1)[live])
        self.reward_range.copy_(torch.stack(rewards.aminmax()))
        self.whole.copy_((states % 1 == 0).all(0))
        low, high = states.aminmax(dim=0)
        margin = _MARGIN * (high - low) * ~self.whole
        # Some environments overstep their declared bounds, so these limit only the margin.
        floor, ceiling = (
            torch.cat([torch.tensor(getattr(box, end)).flatten().to(low) for box in self._boxes.values()])
            for end in ("low", "high")
        )
        self.state_range[0] = floor.clamp(low - margin, low)
        self.state_range[1] = ceiling.clamp(high, high + margin)

    @property
    def reward_unit(self) -> Tensor:
        return self.reward_range.abs().max().clamp(min=1e-30)

    def inputs(self, states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.states(states), self.actions(actions)], 1)

    def forward(self, states: Tensor, actions: Tensor) -> Prediction:
        output = self.head(self.trunk(self.inputs(states, actions)))
        mean, noise = output[:, :-2].chunk(2, 1)
        log_noise = _LOG_LEAST_NOISE + nn.functional.softplus(noise - _LOG_LEAST_NOISE)
        return Prediction(mean, log_noise, output[:, -2], output[:, -1])

    def step(self, states: Tensor, actions: Tensor, noise: float) -> Outcome:
        """One step, with that share of the predicted noise. Whole numbers, such as flags, stay whole."""
        predicted: Prediction = self(states, actions)
        shocks = torch.randn_like(predicted.mean) * predicted.log_noise.clamp(max=1).exp()
        shocks[:, -1] = 0
        outcome = self.outcomes.restore(predicted.mean.add(shocks, alpha=noise))
        following = states + outcome[:, :-1]
        rounded = (following + 0.5 + noise * (torch.rand_like(following) - 0.5)).floor()
        following = torch.where(self.whole, rounded, following).clamp(*self.state_range)
        live = (-predicted.ending_logit).sigmoid()
        reward = (self.reward_unit * predicted.last_reward.double()).lerp(outcome[:, -1], live.double())
        return Outcome(following, live, reward.clamp(*self.reward_range))

    def observations(self, states: Tensor) -> Observations:
        """Undo `flat`."""
        split = states.split([math.prod(box.shape) for box in self._boxes.values()], 1)
        shaped = {
            key: part.reshape(len(part), *box.shape).to(torch.uint8 if box.dtype == "uint8" else None)
            for (key, box), part in zip(self._boxes.items(), split, strict=True)
        }
        return shaped.get("", shaped)
