"""Whether the row before predicts a fit's TD errors. If the observation is the whole state, it cannot.

Incomplete features leave errors that depend on the state, and so seem to follow from the row before as well.
Each row is therefore set only against others with the same state and action, or with the nearest.
"""

import numpy as np
import torch

from torch_ope.data.transitions import Transitions
from torch_ope.observations import Array, fields, flat, to_tensors
from torch_ope.uncertainty.fit_statistics import FitStatistics

# How many standard errors are put down to chance.
_CHANCE = 4.0
_FEWEST_ROWS, _WIDEST = 200, 128
# Errors below this share of Q̂ may come from float32 alone.
_ROUNDING = 1e-4
# Nearest rows serve only where they leave this share of the errors' variance, as noise in the task does.
_LEAST_NOISE = 0.9
# Along smooth paths the row before also locates the state, and may explain this much in a Markov task.
_SMOOTH_SHARE = 0.1


def history_share(statistics: FitStatistics) -> float:
    """The share of the TD errors' variance that the row before explains, beyond what chance could."""
    log, neighbours = statistics.problem.rows.log, statistics.problem.rows.neighbours
    errors, follows = statistics.residuals.numpy(force=True), log.continues[neighbours.rows - 1]
    parts = fields(log.observations[:1]).values()
    if follows.sum() < _FEWEST_ROWS or sum(part.size for part in parts) > _WIDEST:
        return 0.0
    if errors.var() <= _ROUNDING**2 * statistics.q_moments[0]:
        return 0.0
    rows = neighbours.rows[follows]
    if log.actions.dtype.kind != "f" and all(part.dtype.kind != "f" for part in parts):
        return _among_equals(log, rows, errors[follows])
    if not len(neighbours.validation):
        return 0.0
    share = _among_nearest(log, neighbours.rows, errors, follows, *neighbours.matches)
    return share if log.is_of_decisions else max(share - _SMOOTH_SHARE, 0.0)


def _steps(log: Transitions, rows: Array) -> Array:
    """Their observations and actions, side by side."""
    states = flat(to_tensors(log.observations[rows], torch.device("cpu"))).numpy()
    return np.column_stack([states, log.actions[rows].reshape(len(rows), -1)])


def _cells(*columns: Array) -> Array:
    """A number for each distinct row of the columns."""
    rows = np.column_stack(columns).astype(np.float64)
    return np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)[1]


def _among_equals(log: Transitions, rows: Array, errors: Array) -> float:
    """From the products of errors that share a state, an action and some of the row before."""
    now = _cells(_steps(log, rows))
    errors = errors - (np.bincount(now, errors) / np.bincount(now))[now]
    rewards, total, shares = log.rewards[rows - 1], errors @ errors, [0.0]
    for before in (_steps(log, rows - 1), log.actions[rows - 1], rewards > rewards.mean()):
        cells = _cells(now, before)
        counts, sums, squares, fourths = (np.bincount(cells, errors**power) for power in (0, 1, 2, 4))
        # Within a cell, the mean product of two errors estimates the square of their common mean.
        others = np.maximum(counts - 1, 1)
        explained = ((sums**2 - squares) / others).sum()
        chance = np.sqrt(2 * ((squares**2 - fourths).clip(0) / others**2).sum())
        shares.append(
            (explained - _CHANCE * chance) / total if total > 1e-12 * len(rows) * rewards.var() else 0
        )
    return float(np.nan_to_num(max(shares)))


def _among_nearest(
    log: Transitions, rows: Array, errors: Array, follows: Array, own: Array, nearest: Array
) -> float:
    """From a regression on how the rows at places `own` differ from the mean of their `nearest` [n, m]."""
    usable = follows[own] & follows[nearest].any(1)
    own, nearest = own[usable], nearest[usable]
    shares = follows[nearest] / follows[nearest].sum(1, keepdims=True)

    def apart(values: Array) -> Array:
        return values[own] - np.einsum("nm,nm...->n...", shares, values[nearest])

    now, before = _steps(log, rows), np.column_stack([_steps(log, rows - 1), log.rewards[rows - 1]])
    gaps, added = apart(errors), before.shape[1]
    if len(own) < max(_FEWEST_ROWS, 10 * added) or gaps.var() < _LEAST_NOISE * errors[own].var():
        return 0.0
    given = apart(now)
    both = np.column_stack([gaps, apart(before)])
    left = both - given @ np.linalg.lstsq(given, both)[0]
    # Scaled by its own terms, the statistic is χ² even where a few errors are far larger than the rest.
    terms = left[:, :1] * left[:, 1:] / (left[:, 1:].std(0) + 1e-12)
    statistic = terms.sum(0) @ np.linalg.lstsq(terms, np.ones(len(terms)))[0]
    return max(float(statistic - added - _CHANCE * np.sqrt(2 * added)), 0.0) / len(own)
