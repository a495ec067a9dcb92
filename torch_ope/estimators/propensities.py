"""The logging policy's probability of each discrete action that it took, where the log does not say."""

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torch_ope.data.transitions import Transitions
from torch_ope.observations import Array, flat, thinned, to_tensors

_RANDOM_FEATURES, _FITTED_ROWS, _ITERATIONS = 32, 10_000, 25
# Counting needs about this many rows in each state.
_ROWS_A_STATE = 20
_LEAST = 1e-3


def estimated_propensities(log: Transitions, rows: Array) -> Array:
    """At `rows`, each from a fit to other rows: by counting where states recur, or else by regression."""
    states, actions = flat(to_tensors(log.observations[rows], torch.device("cpu"))), log.actions[rows]
    _, numbers, counts = np.unique(_hashes(states), return_inverse=True, return_counts=True)
    if len(rows) >= _ROWS_A_STATE * len(counts):
        _, pairs, taken = np.unique(
            numbers * (actions.max() + 1) + actions, return_inverse=True, return_counts=True
        )
        # The other rows' counts, plus one above and below, which leaves the inverse nearly unbiased.
        return taken[pairs] / counts[numbers]
    features, found = _features(states), np.zeros(len(rows))
    halves = np.unique(log.episodes[rows], return_inverse=True)[1] % 2
    for half in (0, 1):
        others, own = thinned(np.flatnonzero(halves != half), _FITTED_ROWS), np.flatnonzero(halves == half)
        weights = _regression(features[others], torch.as_tensor(actions[others]), int(actions.max()) + 1)
        found[own] = (features @ weights).softmax(1).numpy()[own, actions[own]]
    return found.clip(_LEAST)


def _directions(size: int, count: int) -> Tensor:
    return torch.as_tensor(np.random.default_rng(0).normal(size=(size, count)))


def _hashes(states: Tensor) -> Array:
    """One number for each state, the same for equal ones."""
    return (states * _directions(states.shape[1], 1).T).sum(1).numpy()


def _features(states: Tensor) -> Tensor:
    """A constant, the standardised states, and some random bends of those."""
    states = ((states - states.mean(0)) / states.std(0).clamp(min=1e-12)).float().clamp(-5, 5)
    states = torch.cat([torch.ones_like(states[:, :1]), states], 1)
    bends = (states @ (_directions(states.shape[1], _RANDOM_FEATURES) / states.shape[1] ** 0.5).float()).abs()
    return torch.cat([states, (bends - bends.mean(0)) / 2], 1)


def _regression(features: Tensor, actions: Tensor, count: int) -> Tensor:
    """The weights of a multinomial logistic regression, under a standard normal prior."""
    taken = one_hot(actions, count).float()

    def loss(flattened: Array) -> tuple[float, Array]:
        weights = torch.tensor(flattened).float().view(-1, count)
        log_chances = (features @ weights).log_softmax(1)
        value = weights.square().sum() / 2 - (taken * log_chances).double().sum()
        gradient = weights + features.T @ (log_chances.exp() - taken)
        return value.item() / len(taken), gradient.double().flatten().numpy() / len(taken)

    # torch's own optimisers take seconds to import.
    first, limit = np.zeros(features.shape[1] * count), {"maxiter": _ITERATIONS}
    found = scipy.optimize.minimize(loss, first, jac=True, method="L-BFGS-B", options=limit)
    return torch.tensor(found.x).float().view(-1, count)
