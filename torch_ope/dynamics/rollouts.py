"""Episodes that the transition model imagines under each policy, from the log's start states.

They fill in where the policy goes and the log does not. They also follow the policy's own occupancy, under
which linear FQI is a contraction.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from torch_ope.data.blocks import rows_of, sampled_blocks
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.endings import EndingRule
from torch_ope.dynamics.limits import outside
from torch_ope.dynamics.model import Outcome, TransitionModel
from torch_ope.errors import InputError
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.traces import accumulate_
from torch_ope.modules import seeded
from torch_ope.observations import flat, to_device, to_tensors
from torch_ope.policies.memory import Carrier
from torch_ope.policies.target import Target
from torch_ope.spaces import Space
from torch_ope.tuning import Tuning

# Rollouts are counted as if each took at least this many steps, since a policy may outlast the log's.
_SHORT = 200
_LONGEST = 1000
_FEWEST, _MOST = 16, 4096
# A rollout ends when its discount, or its chance to have survived, falls below these. Q̂ values the rest.
_LEAST_DISCOUNT, _LEAST_SURVIVAL = 0.04, 1e-3
# The most steps that run with the same shapes, and without waiting for the device.
_STRETCH = 32


class Rollouts(NamedTuple):
    """One policy's imagined rows. `choices` are its action probabilities, or its action, at `following`.

    `weights` are the discounted occupancy. A row that has `left` the log stays put for the rest of the
    horizon, and holds all that weight. `episodes` and `steps` say where each row is from, and
    `disagreement` is the ensemble's there.
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    following: Tensor
    live: Tensor
    choices: Tensor
    weights: Tensor
    left: Tensor
    episodes: Tensor
    steps: Tensor
    disagreement: Tensor


class _UnderWay(NamedTuple):
    """Where some rollouts are, what their policies choose there, their chances to get there, and numbers."""

    states: Tensor
    choices: Tensor
    survival: Tensor
    episodes: Tensor


_Step = tuple[Tensor, ...]
"""Rollouts' chances to take a step, their states, actions and next choices, who left, and the `Outcome`."""

Counts = dict[Target, int]
"""How many of a batch of rollouts are each policy's, in order."""


def floor_reward(log: Transitions, span: Horizon, can_end: bool, quantile: float) -> float:
    """What a step earns once a rollout has left the log: about the least that the log shows.

    That is a low reward, which moves with any constant added to them all. Where episodes can end, it is the
    rate of the worst return that followed a logged row, and at most the 0 that follows an ending.
    """
    if not can_end:
        return float(np.quantile(log.rewards, quantile))
    rows = rows_of(sampled_blocks(log, 32), log)
    carry = span.matching_gamma * torch.as_tensor(log.continues[rows]).double()
    return min(accumulate_(torch.tensor(log.rewards[rows]), carry, _LONGEST).min().item() / span.length, 0.0)


class Simulator:
    """Runs policies in a transition model, all in one batch and with the same random numbers."""

    def __init__(
        self,
        model: TransitionModel,
        log: Transitions,
        space: Space,
        span: Horizon,
        rule: EndingRule | None,
        carrier: Carrier | None,
        tuning: Tuning,
        seed: int,
    ) -> None:
        self.model, self._log, self._space, self.span, self._rule = model, log, space, span, rule
        self._carrier, self._tuning, self._seed, self._device = carrier, tuning, seed, model.walls.device
        self._saw_endings = bool(log.terminated.any())
        can_end, mean = bool(rule or self._saw_endings), float(log.rewards.mean())
        self.can_end, self.floor = can_end, floor_reward(log, span, can_end, tuning.floor_quantile)
        # What a step stands to lose where the model is wrong. An ending, which pays 0, may be a gain.
        self.stake = max(
            (max(mean, 0.0) if can_end else mean) - self.floor, float(log.rewards.std()) * (not can_end)
        )
        low, high = model.state_range
        margin = tuning.margin * (high - low) + 1e-6 * high.abs()
        self._region = torch.stack([low - margin, high + margin])

    def step(self, states: Tensor, actions: Tensor, shocks: Tensor | None = None) -> Outcome:
        """The model's step, with any frame history and memory made exact, and any rule for endings."""
        outcome = self.model.step(states, actions, shocks, self._tuning.disagreement_noise)
        if self._carrier is not None:
            now, following = map(self.model.observations, (states, outcome.states))
            outcome = outcome._replace(states=flat(self._carrier(now, actions, following)))
        if self._rule is None:
            return outcome
        live = ~self._rule(self.model.observations(outcome.states))
        return outcome._replace(live=live.float() if self._rule.complete else live * outcome.live)

    def rewards(self, states: Tensor, actions: Tensor, outcome: Outcome) -> Tensor:
        """The mean rewards of these steps. No later state depends on them, so many can be found at once."""
        earned = self.model.earned(states, actions, outcome.states)
        # With no logged ending, the model knows of no special reward for one.
        return outcome.last_reward.lerp(earned, outcome.live.double()) if self._saw_endings else earned

    def _stretches(self, begun: int) -> Iterator[tuple[range, int]]:
        """Runs of steps, with how many rollouts take them. Fewer do as the discount falls."""
        span, size = self.span, min(max(round(self.span.length / 6), 1), _STRETCH)
        steps = min(span.steps or _LONGEST, _LONGEST)
        for first in range(0, steps, size):
            if span.gamma**first >= _LEAST_DISCOUNT:
                yield range(first, min(first + size, steps)), math.ceil(begun * span.gamma**first)

    def _choices(self, counts: Counts, states: Tensor, stream: int) -> Tensor:
        """Each policy's at its own rows of the `states`. NaN where it fails on an imagined one."""
        space, choices = self._space, []
        for target, own in zip(counts, states.split(list(counts.values())), strict=True):
            with seeded(self._seed * 1_000_003 + stream, self._device):
                try:
                    choice = target.unchecked_choice(self.model.observations(own), space, 1)
                    choices.append(choice if isinstance(space, Discrete) else choice[0])
                except InputError:
                    shape = (int(space.n),) if isinstance(space, Discrete) else space.shape
                    choices.append(torch.full((len(own), *shape), torch.nan, device=self._device))
        return torch.cat(choices)

    def _chances(self, steps: int, count: int, stream: int) -> Tensor:
        """For `count` rollouts at each of these `steps`: the model's shocks, then a coin for the action."""
        with seeded(self._seed * 1_000_003 + stream, self._device):
            shocks = torch.randn(steps, count, self.model.outcomes.dim, device=self._device)
            return torch.cat([shocks, torch.rand(steps, count, 1, device=self._device)], 2)

    def _sampled(self, states: Tensor, choices: Tensor, chances: Tensor) -> tuple[Tensor, Outcome]:
        """Actions, and their outcome."""
        if isinstance(self._space, Discrete):
            choices = (choices.cumsum(-1)[:, :-1] <= chances[:, -1:]).sum(-1)
        return choices, self.step(states, choices, chances[:, :-1])

    def randomness(self, target: Target, states: Tensor) -> float:
        """How much the policy's noise and the task's vary the next state, in the units of `disagreement`."""
        counts, chances = {target: len(states)}, self._chances(2, len(states), 1)
        first, second = (
            self._sampled(states, self._choices(counts, states, 2 * n), chances[n])[1].states for n in (0, 1)
        )
        gaps = (first - second) / self.model.outcomes.scale[:-1]
        return (gaps.square().mean(1) / 2).sqrt().nan_to_num().mean().item()

    def _advance(self, counts: Counts, now: _UnderWay, step: int, chances: Tensor) -> tuple[_Step, _UnderWay]:
        states, choices, survival, episodes = now
        actions, outcome = self._sampled(states, choices, chances)
        left = outside(outcome.states, self._region) & (outcome.live > 0)
        surviving = survival * outcome.live
        following = torch.where((left | (surviving == 0))[:, None], states, outcome.states)
        choices = self._choices(counts, following, 2 * step + 2)
        going = ~left & (surviving > _LEAST_SURVIVAL)
        taken = (survival, states, actions, choices, left, *outcome)
        return taken, _UnderWay(following, choices, surviving * going, episodes)

    def _rows(self, columns: list[Tensor], steps: range, episodes: Tensor, count: int) -> Rollouts:
        """From a `_Step`'s `columns` [steps, episodes], for a policy that had `count` rollouts.

        Those that had ended have no rows.
        """
        span, (times, places) = self.span, columns[0].nonzero().unbind(1)
        survival, states, actions, choices, left, *rest = (column[times, places] for column in columns)
        outcome = Outcome(*rest)
        lengths = to_device(
            np.array([Horizon(span.steps and span.steps - t, span.gamma).length for t in steps]), self._device
        )
        discounts = span.gamma ** (times + steps.start).double()
        return Rollouts(
            states,
            actions,
            torch.where(left, self.floor, self.rewards(states, actions, outcome)),
            torch.where(left[:, None], states, outcome.states),
            torch.where(left, 1.0, outcome.live),
            choices,
            (survival * torch.where(left, lengths[times], 1.0) * discounts / count).float(),
            left,
            episodes[places],
            times + steps.start,
            outcome.disagreement,
        )

    def _started(self, targets: list[Target]) -> tuple[Counts, _UnderWay]:
        """About enough rollouts for `imagined_rows`, and more of them where long episodes end early."""
        log, starts = self._log, self._log.starts
        until_ending = max(len(log) / max(log.terminated.sum(), 1), _SHORT)
        length = min(self.span.length, until_ending, _LONGEST)
        begun = min(max(round(self._tuning.imagined_rows / length), _FEWEST), _MOST)
        order = np.random.default_rng(self._seed).permutation(len(starts))[np.arange(begun) % len(starts)]
        states = flat(to_tensors(starts[order], self._device)).repeat(len(targets), 1)
        counts, episodes = dict.fromkeys(targets, begun), torch.arange(begun, device=self._device)
        survival = torch.ones(len(states), device=self._device)
        return counts, _UnderWay(
            states, self._choices(counts, states, 0), survival, episodes.repeat(len(targets))
        )

    @torch.no_grad()
    def rollouts(self, targets: list[Target]) -> list[Rollouts | None]:
        """Each policy's. One that fails on an imagined state has none."""
        counts, now = self._started(targets)
        found: dict[Target, list[Rollouts]] = {target: [] for target in targets}
        for steps, count in self._stretches(counts[targets[0]]):
            counts, now = _only(counts, now, (now.survival > 0) & (now.episodes < count))
            if not counts:
                break
            taken, chances = [], self._chances(len(steps), count, 2 * steps.start + 1)
            for step, drawn in zip(steps, chances.index_select(1, now.episodes), strict=True):
                one, now = self._advance(counts, now, step, drawn)
                taken.append(one)
            columns = (
                torch.stack(column).split(list(counts.values()), 1) for column in zip(*taken, strict=True)
            )
            parts = (x.split(list(counts.values())) for x in (now.survival, now.episodes))
            for target, survival, episodes, *own in zip(counts, *parts, *columns, strict=True):
                found[target].append(stretch := self._rows(own, steps, episodes, count))
                if not (stretch.choices.sum() + stretch.following.sum()).isfinite():
                    del found[target]
                    survival.zero_()
        joined = {target: Rollouts(*map(torch.cat, zip(*own, strict=True))) for target, own in found.items()}
        return [joined.get(target) for target in targets]


def _only(counts: Counts, now: _UnderWay, kept: Tensor) -> tuple[Counts, _UnderWay]:
    sizes = torch.stack([own.sum() for own in kept.split(list(counts.values()))]).tolist()
    places = kept.nonzero()[:, 0]
    left = {target: count for target, count in zip(counts, sizes, strict=True) if count}
    return left, _UnderWay(*(column[places] for column in now))
