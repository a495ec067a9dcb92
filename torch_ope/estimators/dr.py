"""The doubly robust estimator (Jiang and Li, 2016), with the ridge layer's Q̂."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import BLOCK_ROWS, runs
from torch_ope.estimators.importance import Importance, importance, mean_of
from torch_ope.estimators.protocol import LinearFit, PointEstimate, Problem
from torch_ope.estimators.reweighted import reweighted_fqi
from torch_ope.observations import Array, to_tensors


def dr(problem: Problem, fits: Sequence[LinearFit | None] | None = None) -> list[PointEstimate | None]:
    """The mean over the episodes of V̂(s₀) + Σ γᵗ w_t (r_t + γV̂(s_{t+1}) − Q̂(s_t, a_t)).

    Q̂ is from `fits`, by default those of the default estimator.
    """
    if not (weighted := importance(problem)):
        return [None] * len(problem.nu0)
    pairs = enumerate(zip(weighted, reweighted_fqi(problem) if fits is None else fits, strict=True))
    return [_estimate(problem, policy, own, fit) if fit else None for policy, (own, fit) in pairs]


def _estimate(problem: Problem, policy: int, weighted: Importance, fitted: LinearFit) -> PointEstimate:
    rows, span, fit, episodes = problem.rows, problem.quantity.span, fitted.found.fit, weighted.episodes
    log, basis = rows.log, rows.basis
    if span.steps is None:
        weights = fit.q_weights(gamma=span.gamma)[None]
    else:
        weights = torch.cat([fit.step_weights(horizon=span.steps, gamma=span.gamma), 0 * fit.R[None]])

    def values(places: Array, later: int, actions: bool = False) -> Array:
        """Q̂ of the logged `actions`, or V̂ at those rows or one step `later`."""
        found = []
        for some in runs(places, BLOCK_ROWS):
            index = episodes.rows[some]
            states = to_tensors((log.next_observations if later else log.observations)[index], rows.device)
            if actions:
                phi = basis.logged(states, rows.tensor(log.actions[index]))
            else:
                phi = basis.expected(states, [rows.targets[policy].choice(states, rows.actions.space, 1)])[0]
            steps = rows.tensor(np.minimum(episodes.steps[some] + later, len(weights) - 1))
            found.append(_row_products(phi, weights, steps).numpy(force=True))
        return np.concatenate(found)

    live = np.flatnonzero(weighted.weights)
    index, errors = episodes.rows[live], np.zeros(len(episodes.rows))
    if len(live):
        following = span.gamma * ~log.terminated[index] * values(live, 1)
        errors[live] = log.rewards[index] + following - values(live, 0, actions=True)
    return mean_of(values(episodes.firsts, 0) + episodes.sums(weighted.weights * errors))


def _row_products(phi: Tensor, weights: Tensor, steps: Tensor) -> Tensor:
    """Each row of `phi` times the `weights` of its own step."""
    if not phi.is_sparse:
        return (phi * weights[steps]).sum(1)
    phi = phi.coalesce()
    row, column = phi.indices()
    return weights.new_zeros(len(phi)).index_add_(0, row, phi.values() * weights[steps[row], column])
