"""A policy's rollouts as rows of features, and how far the model that imagined them can be trusted."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ope.data.blocks import BLOCK_ROWS
from torch_ope.dynamics.rollouts import Rollouts, Simulator
from torch_ope.errors import InputError
from torch_ope.features.basis import Basis
from torch_ope.features.target_actions import NEXT_DRAWS
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity
from torch_ope.linear.stepwise import row_products, step_weights
from torch_ope.linear.traces import agreement
from torch_ope.modules import seeded
from torch_ope.observations import flat, to_tensors
from torch_ope.policies.target import Target
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.neighbours import EARLY_STEPS, QUERIES, Coverage, Neighbours
from torch_ope.rows.sums import Rows

# This many rollouts are checked step by step, for as long as half of the discounted weight is still to come.
_CHECKED_ROLLOUTS = 32
_VALUED_ROWS = 1024


def _typical(weights: Tensor, count: int) -> Tensor:
    """The places of `count` rows, spread evenly over their weight."""
    shares = weights.double().cumsum(0) / weights.double().sum()
    return torch.searchsorted(shares, (torch.arange(count).to(shares) + 0.5) / count)


class ImaginedSums(NamedTuple):
    """Imagined rows' moments at a total weight of 1, and the values that their rewards and the log's allow.

    `variance` is what the rollouts' noise adds to the estimate's.
    """

    moments: Moments
    quantity: Quantity
    variance: float = 0.0


@dataclass(frozen=True, eq=False)
class Imagined:
    """One policy's `rollouts` in the `simulator`, and how well the log covers them. No features enter.

    `randomness` is the simulator's, at their typical states.
    """

    simulator: Simulator
    rollouts: Rollouts
    coverage: Coverage
    randomness: float

    @classmethod
    def of(cls, simulator: Simulator, target: Target, rollouts: Rollouts, neighbours: Neighbours) -> Imagined:
        observed, weights, gamma = simulator.model.observations, rollouts.weights, simulator.span.gamma
        typical = _typical(weights, QUERIES)
        early = (rollouts.steps < EARLY_STEPS) & (gamma**rollouts.steps >= 0.5) & ~rollouts.left
        early &= rollouts.episodes < _CHECKED_ROLLOUTS
        # A row's weight over the first one's is its discounted chance of being reached.
        reached = (weights / weights[0] / gamma**rollouts.steps).clamp(max=1)
        coverage = neighbours.coverage(
            (observed(rollouts.states[typical]), rollouts.actions[typical]),
            (observed(rollouts.states[early]), rollouts.actions[early]),
            rollouts.episodes[early],
            reached[early].float(),
        )
        return cls(simulator, rollouts, coverage, simulator.randomness(target, rollouts.states[typical]))

    @property
    def steps_off_the_log(self) -> float:
        """The discounted steps of an episode that come after it has left the log."""
        return self.rollouts.weights[self.rollouts.left].sum().item()

    @property
    def disagreement(self) -> float:
        """The ensemble's, on average over the rollouts."""
        weights = self.rollouts.weights
        return ((weights * self.rollouts.disagreement).sum() / weights.sum()).item()

    def value_disagreement(self, basis: Basis, q_weights: Tensor) -> float:
        """The members' standard deviation of r + γQ̂(s′, a′), summed over an episode's discounted steps."""
        rollouts, gamma = self.rollouts, self.simulator.span.matching_gamma
        rows = _typical(rollouts.weights, _VALUED_ROWS)
        following, choices = rollouts.following[rows], rollouts.choices[rows]
        backups = []
        for own in self.simulator.model.deviations(rollouts.states[rows], rollouts.actions[rows]):
            values = self._expected(basis, following + own[:, :-1], choices).double() @ q_weights
            backups.append(own[:, -1] + gamma * rollouts.live[rows] * values)
        spreads = torch.stack(backups).std(0, correction=int(len(backups) > 1)) * ~rollouts.left[rows]
        return (spreads.nan_to_num().mean() * rollouts.weights.sum()).item()

    def _expected(self, basis: Basis, states: Tensor, choices: Tensor) -> Tensor:
        choices = choices[None] if self.rollouts.actions.is_floating_point() else choices
        return basis.expected(self.simulator.model.observations(states), [choices])[0]

    def rows(self, basis: Basis) -> Rows:
        """With weights that sum to 1."""
        rollouts, observed, phi, next_phi = self.rollouts, self.simulator.model.observations, [], []
        columns = rollouts.states, rollouts.actions, rollouts.following, rollouts.choices
        for states, actions, following, choices in zip(*(c.split(BLOCK_ROWS) for c in columns), strict=True):
            phi.append(basis.logged(observed(states), actions))
            next_phi.append(self._expected(basis, following, choices))
        weights = rollouts.weights / rollouts.weights.sum()
        return Rows(
            torch.cat(phi), torch.cat(next_phi).mul_(rollouts.live[:, None]), rollouts.rewards, weights
        )

    def shortfall(self, rows: Rows, fit: RidgeFit, span: Horizon) -> float:
        """The rollouts' return over a finite horizon less the `fit`'s: their TD errors, each at its step."""
        rollouts = self.rollouts
        weights, steps = step_weights(fit, span), rollouts.steps
        q, following = row_products(rows.phi, weights, steps), row_products(rows.next_phi, weights, steps + 1)
        # A row that has left the log stands for all the steps that remain.
        remaining = self.simulator.span.discounts(steps.device).cumsum(0).flip(0)[steps]
        errors = rows.reward + torch.where(rollouts.left, -q / remaining, span.gamma * following - q)
        return (rollouts.weights * errors).sum().item()

    def model_trust(self, rows: FeatureRows, policy: int, q_weights: Tensor) -> float:
        """How much to trust the model, from 0 to 1, by its errors on the validation rows.

        Trust is 1 − (Σ|y − ŷ| / Σ|y − Q̂(s, a)|)², where y = r + γV̂(s′), and ŷ is y for the model's step.
        Noise in the task is in both sums, so a model earns little where there is much of it.
        """
        log, basis, device, target = rows.log, rows.basis, rows.device, rows.targets[policy]
        index, space, gamma = (
            rows.neighbours.validation,
            rows.actions.space,
            self.simulator.span.matching_gamma,
        )
        observations, following = (
            to_tensors(x[index], device) for x in (log.observations, log.next_observations)
        )
        actions, rewards, live = (rows.tensor(x[index]) for x in (log.actions, log.rewards, ~log.terminated))
        outcome = self.simulator.step(flat(observations), actions)

        def choice(states: Tensor | dict[str, Tensor]) -> Tensor:
            # The same random numbers each time, so that the policy's own noise does not count against the
            # model.
            with seeded(rows.actions.seed, device):
                return target.choice(states, space, NEXT_DRAWS)

        # A policy that ran on the whole log may still fail on a state that the model made up.
        with suppress(InputError):
            successors = following, self.simulator.model.observations(outcome.states)
            real, imagined = (basis.expected(s, [choice(s)])[0].double() @ q_weights for s in successors)
            real, imagined = (
                rewards + gamma * live * real,
                self.simulator.rewards(flat(observations), actions, outcome)
                + gamma * outcome.live * imagined,
            )
            weights = agreement(choice(observations), actions, rows.actions.variances[policy]).double()
            errors, fitted = (real - imagined).abs(), basis.logged(observations, actions).double() @ q_weights
            ratio = (weights @ errors) / (weights @ (real - fitted).abs())
            return (1 - ratio**2).nan_to_num(0.0).clamp(0, 1).item()
        return 0.0
