"""A learned model of one step, for observations that are vectors."""

import math
from typing import NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_ope.dynamics.ensemble import Ensemble, EnsembleShape, Potential
from torch_ope.dynamics.limits import ending_limits, outside, unlimited, walls
from torch_ope.encoders import Standardize, action_encoder, is_image
from torch_ope.observations import Observations
from torch_ope.spaces import Spaces, subspaces

_LEAST_NOISE, _LOG_MOST_NOISE = math.exp(-5), 20.0
# A policy may earn a little more or less in a step than any in the log: this share of the rewards' range.
_REWARD_MARGIN = 0.2
# A direction with less variance than this, among standardised outcomes, has none but rounding.
_ROUNDING = 1e-9
# No prediction goes this many standard deviations past a wall, so it stands for infinity.
_PAST_A_WALL = 100.0
# A clock or a goal, whose steps do not vary, would make the potential's unit boundless.
_LARGEST_UNIT = 40.0
# More would overflow a CPU's cache.
_ROWS_AT_ONCE = 768


def can_model(spaces: Spaces) -> bool:
    return all(isinstance(s, Box) and not is_image(s) for s in subspaces(spaces.observation).values())


class Prediction(NamedTuple):
    """A Gaussian over the standardised, uncensored (s′ − s, r), and an ending's logit and reward."""

    mean: Tensor
    log_noise: Tensor
    ending_logit: Tensor
    last_reward: Tensor


class Outcome(NamedTuple):
    """The next state, the probability that the episode goes on, and the reward if it ends.

    `disagreement` is the members' standard deviation, over that of the log's outcomes.
    """

    states: Tensor
    live: Tensor
    last_reward: Tensor
    disagreement: Tensor


class TransitionModel(nn.Module):
    """An ensemble's mean step. An episode ends where the next state passes the `endings` limits.

    If the log has endings that those do not explain, it also ends with a predicted probability. A small
    network reads the reward from the whole step. From the state and action alone, a shaped reward would pay
    for each recovery from the model's noise, and never charge for the noise.
    """

    def __init__(self, spaces: Spaces, shape: EnsembleShape) -> None:
        super().__init__()
        self._boxes = {key: box for key, box in subspaces(spaces.observation).items() if isinstance(box, Box)}
        size = sum(math.prod(box.shape) for box in self._boxes.values())
        self.states, self.actions = Standardize(size), action_encoder(spaces.action)
        self.outcomes = Standardize(size + 1)
        self.network = Ensemble(size + self.actions.dim, 2 * (size + 1) + 2, shape)
        small = EnsembleShape(1, (max(shape.widths[0] // 2, 16),) * 3)
        self.rewards = Ensemble(2 * size + self.actions.dim, 2, small) if shape.residual else None
        self.potential = Potential(size, small) if shape.residual else None
        self.state_range, self.walls, self.endings = (nn.Buffer(unlimited(size)) for _ in range(3))
        self.reward_range = nn.Buffer(torch.zeros(2, dtype=torch.float64))
        self.noise_share = nn.Buffer(torch.ones(size + 1))
        self.whole = nn.Buffer(torch.zeros(size, dtype=torch.bool))
        self.other_endings = nn.Buffer(torch.ones((), dtype=torch.bool))
        # These keep what the log's outcomes always keep, such as two columns that are equal.
        self.projection, self.noise_mixing = (nn.Buffer(torch.eye(size + 1)) for _ in range(2))

    @torch.no_grad()
    def adapt(
        self, states: Tensor, actions: Tensor, rewards: Tensor, following: Tensor, live: Tensor
    ) -> Tensor:
        """Take scales and limits from a log's columns. Returns which rows have a next state to learn from."""
        self.states.adapt(states)
        self.actions.adapt(actions)
        changes = following - states
        # After an ending, many logs hold zeros or the next episode's start, which no step leads to.
        low, high = changes[live].aminmax(dim=0)
        stepped = live | ~outside(changes, torch.stack([2 * low - high, 2 * high - low]))
        reached = torch.cat([states, following[live]])
        self.endings.copy_(ending_limits(reached, following[stepped & ~live]))
        explained = stepped & ~live & outside(following, self.endings)
        self.other_endings.copy_((~live & ~explained).any())
        # From even odds, a rare ending would take long to become as rare, and every step would leak value.
        rate = (~live & ~explained).double().mean()
        self.network.head.bias.view(self.network.shape.members, -1)[:, -2] = rate.logit(1e-7)

        outcomes = torch.cat([changes, rewards[:, None]], 1)[live]
        self.outcomes.adapt(outcomes)
        variances, axes = torch.linalg.eigh(_second_moments(self.outcomes(outcomes)))
        self.projection.copy_(axes * (variances > _ROUNDING) @ axes.T)
        self.state_range.copy_(torch.stack(reached.aminmax(dim=0)))
        self.reward_range.copy_(torch.stack(rewards.aminmax()))
        self.whole.copy_((reached % 1 == 0).all(0))
        declared = [
            torch.cat([torch.tensor(getattr(box, end)).flatten().to(states) for box in self._boxes.values()])
            for end in ("low", "high")
        ]
        self.walls.copy_(walls(following[live | explained], torch.stack(declared)))
        return live | explained

    def censoring(self, following: Tensor) -> tuple[Tensor, Tensor]:
        """The range of standardised outcomes that would be rounded or clipped to each of these next states.

        It is given as its middle's distance from the outcome itself and its half-width, [N, size + 1] each.
        """
        rounding = self.whole / 2 / self.outcomes.scale[:-1]
        below, above = (pad(rounding + _PAST_A_WALL * (following == wall), (0, 1)) for wall in self.walls)
        return (above - below).float() / 2, (above + below).float() / 2

    def calibrate_noise(self, errors: Tensor, noise: Tensor, noisy_error: float) -> None:
        """From held-out `errors` and the predicted `noise`, both standardised and [N, size + 1].

        An outcome that is predicted to well within `noisy_error` has little noise but the model's own error.
        Adding all of that again would double it.
        """
        self.noise_share.copy_((errors.square().mean(0).sqrt() / noisy_error).clamp(max=1))
        # A whole number's noise is all in its chances to change.
        self.noise_share[:-1].masked_fill_(self.whole, 1)
        moments = _second_moments(errors / noise)
        scale = moments.diagonal().clamp(min=1e-30).rsqrt()
        variances, axes = torch.linalg.eigh(scale[:, None] * moments * scale)
        self.noise_mixing.copy_(axes * variances.clamp(min=0).sqrt() @ axes.T)

    @property
    def reward_unit(self) -> Tensor:
        return self.reward_range.abs().max().clamp(min=1e-30)

    def inputs(self, states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.states(states), self.actions(actions)], 1)

    def forward(self, inputs: Tensor) -> Prediction:
        """Each member's, with a leading axis of members."""
        at_once = _ROWS_AT_ONCE if inputs.is_cpu else inputs.shape[-2]
        parts = [self.network(part) for part in inputs.split(at_once, -2)]
        output = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        mean, noise, logit, last = output.split([self.outcomes.dim, self.outcomes.dim, 1, 1], -1)
        return Prediction(mean, _log_noise(noise), logit.squeeze(-1), last.squeeze(-1))

    def reward(self, inputs: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log noise [N] of the standardised reward, from the standardised s′ − s."""
        assert self.rewards is not None
        assert self.potential is not None
        mean, noise = self.rewards(torch.cat([inputs, changes], 1))[0].unbind(1)
        states, scale = inputs[:, : self.states.dim], self.states.scale
        steps = (self.outcomes.mean[:-1] + self.outcomes.scale[:-1] * changes) / scale
        # In this unit, a typical step can change the potential by about as much as the rewards vary.
        unit = (scale / self.outcomes.scale[:-1]).mean().clamp(1, _LARGEST_UNIT).float()
        return mean + unit * self.potential.rise(states, states + steps.float()), _log_noise(noise)

    def _possible(self, states: Tensor) -> Tensor:
        return torch.where(self.whole, states.round(), states).clamp(*self.walls)

    def _reached(self, states: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's standardised (s′ − s, r) once s′ is rounded and clipped, and what s′ lost."""
        shift, scale = self.outcomes.mean[:-1], self.outcomes.scale[:-1]
        uncensored = torch.addcmul(states + shift, scale, means[..., :-1])
        excess = uncensored - self._possible(uncensored)
        return (means - pad((excess / scale).float(), (0, 1))) @ self.projection, excess

    def step(
        self, states: Tensor, actions: Tensor, shocks: Tensor | None = None, disagreement_noise: float = 0.0
    ) -> Outcome:
        """One step from `states` [N, size], with standard normal `shocks` [N, size + 1] or with no noise."""
        members = self(self.inputs(states, actions))
        log_noise, chances = members.log_noise.mean(0), members.ending_logit.clamp(min=-80).sigmoid()
        last_reward = (chances * members.last_reward).sum(0) / chances.sum(0)
        outcomes, excess = self._reached(states, members.mean)
        outcome = outcomes.mean(0)
        spread = (outcomes - outcome).square().mean(0)
        following = states + self.outcomes.restore(outcome)[:, :-1] + excess.mean(0)
        if shocks is not None:
            noise = torch.where(pad(self.whole, (0, 1)), log_noise, log_noise.clamp(max=1)).exp()
            mixed = shocks @ self.noise_mixing
            # Off the log the members disagree by more than the noise, and the step could be any of theirs.
            sizes = torch.stack(
                [self.noise_share * noise, disagreement_noise * (spread - noise**2).relu().sqrt()]
            )
            own, doubted = ((mixed * sizes) @ self.projection * self.outcomes.scale)[..., :-1]
            # A Gaussian's tails would reach states that the task's own noise never did.
            low, high = torch.where(self.endings.isinf(), self.state_range, self.walls)
            following = (following + own).clamp(low.minimum(following), high.maximum(following)) + doubted
        following = self._possible(following)
        live = (1 - chances.mean(0) * self.other_endings) * ~outside(following, self.endings)
        last_reward = (self.reward_unit * last_reward.double()).clamp(*self.reward_range)
        return Outcome(following, live, last_reward, spread.mean(1).sqrt())

    def earned(self, states: Tensor, actions: Tensor, following: Tensor) -> Tensor:
        """The rewards of steps that end no episode."""
        inputs, changes = self.inputs(states, actions), self.outcomes(pad(following - states, (0, 1)))[:, :-1]
        if self.rewards is None:
            found = self._reached(states, self(inputs).mean)[0].mean(0)[:, -1]
        else:
            size = 2 * _ROWS_AT_ONCE if inputs.is_cpu else len(inputs)
            parts = zip(inputs.split(size), changes.split(size), strict=True)
            found = torch.cat([self.reward(*part)[0] for part in parts])
        low, high = self.reward_range
        margin = _REWARD_MARGIN * (high - low)
        rewards = self.outcomes.mean[-1] + self.outcomes.scale[-1] * found.double()
        return rewards.clamp(low - margin, high + margin)

    def deviations(self, states: Tensor, actions: Tensor) -> Tensor:
        """How far each member's next state and reward are from their mean, [members, N, size + 1]."""
        outcomes, _ = self._reached(states, self(self.inputs(states, actions)).mean)
        return (outcomes - outcomes.mean(0)) * self.outcomes.scale

    def observations(self, states: Tensor) -> Observations:
        """Undo `flat`."""
        split = states.split([math.prod(box.shape) for box in self._boxes.values()], 1)
        shaped = {
            key: part.reshape(len(part), *box.shape).to(torch.uint8 if box.dtype == "uint8" else None)
            for (key, box), part in zip(self._boxes.items(), split, strict=True)
        }
        return shaped.get("", shaped)


def _log_noise(output: Tensor) -> Tensor:
    return (output.clamp(max=_LOG_MOST_NOISE).exp() + _LEAST_NOISE).log()


def _second_moments(rows: Tensor) -> Tensor:
    return rows.double().T @ rows.double() / len(rows)
