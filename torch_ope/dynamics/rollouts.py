"""Rows that the transition model imagines under the policy, and how much weight they have earned.

They fill in where the policy goes and the log does not, and they follow the policy's own occupancy, under
which linear FQI is a contraction.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import BLOCK_ROWS
from torch_ope.dynamics.model import TransitionModel
from torch_ope.features.target_actions import NEXT_DRAWS
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.traces import agreement
from torch_ope.modules import seeded
from torch_ope.observations import flat, to_tensors
from torch_ope.policies.target import Target, drawn
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.sums import Rows
from torch_ope.uncertainty.coverage import EARLY_STEPS, QUERIES, Novelty

_LONGEST_ROLLOUT = 1000
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 16, 4096
# A rollout ends when its discount, or its chance to have survived, falls below these.
_LEAST_DISCOUNT, _LEAST_SURVIVAL = 0.02, 1e-3
# This many rollouts are checked step by step, for as long as half of the discounted weight is still to come.
_CHECKED_ROLLOUTS = 32


class Imagined(NamedTuple):
    """Rows whose weights sum to their share, each one's rollout, and how far they keep from the log."""

    rows: Rows
    rollouts: Tensor
    novelty: Novelty


def model_share(
    rows: FeatureRows, model: TransitionModel, policy: int, q_weights: Tensor, gamma: float
) -> tuple[float, Tensor]:
    """The share of the features' TD error that the model explains on the judged rows, and each |y − ŷ|.

    That is 1 − Σ|y − ŷ| / Σ|y − Q(s, a)|, where y = r + γV(s′), and ŷ is the same for the model's outcome.
    Noise in the task is in both sums, so a model earns little where there is much of it.
    """
    log, basis, device, target = rows.log, rows.basis, rows.device, rows.targets[policy]
    index = rows.neighbours.judged
    observations, following = (
        to_tensors(x[index], device) for x in (log.observations, log.next_observations)
    )
    actions, rewards, live = (rows.tensor(x[index]) for x in (log.actions, log.rewards, ~log.terminated))
    outcome = model.step(flat(observations), actions, noise=0.0)

    values = []
    for successors in (following, model.observations(outcome.states)):
        # The same random numbers for both, so that the policy's own noise does not count against the model.
        with seeded(rows.choices.seed, device):
            values.append(
                basis.expected(successors, [target.choice(successors, rows.choices.space, NEXT_DRAWS)])[
                    0
                ].double()
            )
    real = rewards + gamma * live * (values[0] @ q_weights)
    imagined = outcome.reward + gamma * outcome.live * (values[1] @ q_weights)
    weights = agreement(
        target.choice(observations, rows.choices.space, NEXT_DRAWS), actions, rows.choices.variances[policy]
    ).double()
    fitted = basis.logged(observations, actions).double() @ q_weights
    errors = (real - imagined).abs()
    ratio = (weights @ errors) / (weights @ (real - fitted).abs())
    return (1 - ratio).nan_to_num(0.0).clamp(0, 1).item(), errors


def imagine(
    rows: FeatureRows, model: TransitionModel, target: Target, span: Horizon, count: int, share: float
) -> Imagined:
    """About `count` rows from the log's start states, weighted by their occupancy.

    Rollouts are dropped as the discount falls, so that rows are spent where the weight is.
    """
    starts, device = rows.log.starts, rows.device
    length = min(span.length, _LONGEST_ROLLOUT)
    begun = min(max(round(count / length), _FEWEST_ROLLOUTS), _MOST_ROLLOUTS)
    states = flat(
        to_tensors(starts[torch.randperm(len(starts)).numpy()[np.arange(begun) % len(starts)]], device)
    )
    rollouts, survival = torch.arange(begun, device=device), torch.ones(begun, device=device)
    actions = target.sample(model.observations(states), rows.choices.space)

    # Where the model is good, its predicted noise is its own error rather than the task's.
    noise = (1 - share) ** 2
    steps, choices, checked = [], [], []
    for step in range(min(span.steps or _LONGEST_ROLLOUT, _LONGEST_ROLLOUT)):
        outcome = model.step(states, actions, noise)
        choice = target.choice(model.observations(outcome.states), rows.choices.space, 1)
        weights = survival * (span.gamma**step / math.ceil(begun * span.gamma**step))
        steps.append((states, actions, *outcome, weights, rollouts))
        if step < EARLY_STEPS and span.gamma**step >= 0.5:
            checked.append((states, actions, rollouts, survival))
        choices.append(choice[0] if actions.is_floating_point() else choice)

        survival, discount = survival * outcome.live, span.gamma ** (step + 1)
        going = ((rollouts < math.ceil(begun * discount)) & (survival > _LEAST_SURVIVAL)).nonzero()[:, 0]
        if discount < _LEAST_DISCOUNT or not len(going):
            break
        states, actions = outcome.states[going], drawn(choice, rows.choices.space)[going]
        rollouts, survival = rollouts[going], survival[going]

    states, actions, following, live, rewards, weights, rollouts = map(torch.cat, zip(*steps, strict=True))
    phi, next_phi = [], []
    for state, action, successor, choice in zip(
        *(column.split(BLOCK_ROWS) for column in (states, actions, following, torch.cat(choices))),
        strict=True,
    ):
        phi.append(rows.basis.logged(model.observations(state), action))
        choice = choice[None] if action.is_floating_point() else choice
        next_phi.append(rows.basis.expected(model.observations(successor), [choice])[0])
    weights *= share / weights.sum()
    imagined = Rows(torch.cat(phi), torch.cat(next_phi).mul_(live[:, None]), rewards, weights)
    typical = torch.multinomial(weights, QUERIES, replacement=True)
    unseen = rows.neighbours.novelty(model.observations(states[typical]), actions[typical]).unseen_steps
    early = [torch.cat(column) for column in zip(*checked, strict=True)]
    states, *others = (column[early[2] < _CHECKED_ROLLOUTS] for column in early)
    stray = rows.neighbours.stray_share(model.observations(states), *others)
    return Imagined(imagined, rollouts, Novelty(unseen, stray))
