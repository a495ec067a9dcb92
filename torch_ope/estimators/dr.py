"""The doubly robust estimator (Jiang and Li, 2016), with the ridge layer's Q̂."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import BLOCK_ROWS, runs
from torch_ope.data.streaming import Stored
from torch_ope.estimators.importance import importance, mean_of
from torch_ope.estimators.protocol import LinearFit, PointEstimate, Problem
from torch_ope.estimators.reweighted import reweighted_fqi
from torch_ope.linear.stepwise import row_products, step_weights
from torch_ope.observations import Array, to_tensors


def dr(problem: Problem, fits: Sequence[LinearFit | None] | None = None) -> list[PointEstimate | None]:
    """The mean over the episodes of V̂(s₀) + Σ γᵗ w_t (r_t + γV̂(s_{t+1}) − Q̂(s_t, a_t)).

    Q̂ is from `fits`, by default those of the default estimator.
    """
    if not (weighted := importance(problem)):
        return [None] * len(problem.nu0)
    given = enumerate(reweighted_fqi(problem) if fits is None else fits)
    weights = {k: step_weights(fitted.found.fit, problem.quantity.span) for k, fitted in given if fitted}
    episodes, log, gamma = weighted[0].episodes, problem.rows.log, problem.quantity.span.gamma
    found: list[PointEstimate | None] = [None] * len(weighted)
    if not weights:
        return found
    now = _values(problem, weights, log.observations, episodes.rows, episodes.steps)
    lasts = episodes.lasts
    after = _values(problem, weights, log.next_observations, episodes.rows[lasts], episodes.steps[lasts] + 1)
    for k, (v, q), (last, _) in zip(weights, now, after, strict=True):
        # Each row's successor is the next row's state, until its episode is over.
        following = np.roll(v, -1)
        following[lasts] = last * ~log.terminated[episodes.rows[lasts]]
        errors = log.rewards[episodes.rows] + gamma * following - q
        found[k] = mean_of(v[episodes.firsts] + episodes.sums(weighted[k].weights * errors))
    return found


def _values(
    problem: Problem, weights: dict[int, Tensor], column: Array | Stored, index: Array, steps: Array
) -> Array:
    """[K, 2, n]: V̂ at the `column`'s states, and Q̂ of the logged actions. Each state is encoded once."""
    rows, basis, found = problem.rows, problem.rows.basis, []
    for some in runs(np.arange(len(index)), BLOCK_ROWS):
        observations, own_steps = to_tensors(column[index[some]], rows.device), rows.tensor(steps[some])
        states = basis.encoded(observations)
        phi = basis.at(states, rows.tensor(rows.log.actions[index[some]]))
        expected = basis.when_asked(states, rows.actions.at(observations, 1, int(index[some[0]])))
        each = [row_products(x, own, own_steps) for k, own in weights.items() for x in (expected.of(k), phi)]
        found.append(torch.stack(each).double().numpy(force=True))
    return np.concatenate(found, 1).reshape(len(weights), 2, -1)
