"""Traces and held-out selection, against literal sums and exact values."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_ope import RidgeEmbedding
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.selection import bellman_regrets
from torch_ope.linear.traces import accumulate_, agreement, averaged_, kernel_variance


@given(rows=st.integers(1, 40), length=st.integers(1, 9), seed=st.integers(0, 99))
def test_accumulating_equals_the_literal_sum(rows, length, seed):
    values, carry = np.random.default_rng(seed).random((2, rows))
    expected = [
        sum(np.prod(carry[t:u]) * values[u] for u in range(t, min(rows, (t // length + 1) * length)))
        for t in range(rows)
    ]
    np.testing.assert_allclose(accumulate_(torch.tensor(values), torch.tensor(carry), length), expected)


def test_agreement_is_highest_at_the_policys_own_action():
    probabilities = torch.tensor([[0.8, 0.2, 0.0]] * 3)
    assert agreement(probabilities, torch.arange(3), None).tolist() == [1, 0.25, 0]
    actions, spread = torch.tensor([[2.0], [2.5], [9.0]]), torch.ones(1)
    near = agreement(torch.full((1, 3, 1), 2.0), actions, kernel_variance(torch.zeros(1, 3, 1), spread))
    assert 1 == near[0] > near[1] > 0.5 > 1e-6 > near[2]
    wider = kernel_variance(torch.zeros(1, 3, 1), 100 * spread)
    torch.testing.assert_close(agreement(torch.full((1, 3, 1), 200.0), 100 * actions, wider), near)


def chain(rows, seed=0, states=4):
    """One path of uniform actions through a random MDP, in one-hot features, and a policy's exact Q."""
    rng = np.random.default_rng(seed)
    moves, rewards = rng.dirichlet(np.ones(states) / 2, 2 * states), rng.random(2 * states)
    policy = rng.dirichlet([0.5, 0.5], states)
    lift = np.kron(np.eye(states), np.ones(2)) * policy.ravel()
    q = np.linalg.solve(np.eye(2 * states) - 0.9 * moves @ lift, rewards)
    actions, visited, coins = rng.integers(2, size=rows), [0], rng.random(rows)
    for action, coin in zip(actions, coins, strict=True):
        visited.append(np.searchsorted(moves[2 * visited[-1] + action].cumsum(), coin))
    pairs, following = 2 * np.array(visited[:-1]) + actions, visited[1:]
    columns = np.eye(2 * states)[pairs], lift[following], rewards[pairs], policy[following], actions, q
    return tuple(map(torch.as_tensor, columns))


def test_traced_rows_give_the_true_q_with_no_behaviour_probabilities():
    phi, next_phi, reward, choice, actions, q = chain(60_000)
    agreements = agreement(choice, actions.roll(-1), None)
    carry, weight = agreements, agreements.roll(1) + 0.1
    next_phi, reward, lengths = averaged_(phi, next_phi, reward, carry, Horizon(None, 0.9), 32)
    assert lengths.mean() > 1.8
    fit = RidgeEmbedding(0.0)(phi, next_phi, reward, weight * lengths)
    torch.testing.assert_close(fit.q_weights(gamma=0.9), q, atol=0.03, rtol=0)


def test_validation_prefers_the_true_q_to_a_flat_one_with_less_td_error():
    # A fair coin picks the next state, and one of the two states pays.
    rng = np.random.default_rng(0)
    states, following = torch.as_tensor(rng.integers(2, size=(2, 50_000)))
    candidates = torch.tensor([[4.5, 5.5], [4.72, 5.28], [0.0, 1.0]])
    errors = candidates[:, states] - states - 0.9 * candidates[:, following]
    assert errors.square().mean(1).argmin() == 1
    assert bellman_regrets(candidates[:, states] @ errors.T).argmin() == 0
