"""The rest of the paper: importance weights, DualDICE, steps that differ, the rates and the two states."""

import math

import numpy as np
import pytest
import torch
from helpers import literal_fit, random_problem
from linear_mdps import ACTIONS, STATES, random_mdp, simplex
from theory import measure

from torch_ope import RidgeEmbedding, dual_dice, error_rates, inhomogeneous_fit, two_state_example

SPANS = [{"horizon": 7}, {"gamma": 0.9}, {"horizon": 7, "gamma": 0.9}]


def close(actual, expected, tolerance=1e-7):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def chain_fit(counts=(100, 300, 600)):
    """An exact three-state chain, logged in these proportions."""
    chain, states = np.random.default_rng(0).dirichlet(np.ones(3), 3), np.repeat(range(3), counts)
    phi = torch.eye(3).double()[states]
    return (
        RidgeEmbedding(0.0)(phi, torch.tensor(chain[states]), phi[:, 0]),
        chain,
        np.divide(counts, sum(counts)),
    )


@pytest.mark.parametrize("span", SPANS)
def test_importance_weights_give_the_estimate(span):
    phi, next_phi, reward, nu0 = random_problem()
    fit = RidgeEmbedding(0.5)(phi, next_phi, reward)
    close((fit.importance_weights(phi, nu0, **span) * reward).mean(-1), fit.value(nu0, **span))


def test_tabular_importance_weights_are_occupancy_over_frequency():
    fit, chain, data = chain_fit()
    visits = sum(np.linalg.matrix_power(chain, h)[0] for h in range(7))
    close(fit.importance_weights(torch.eye(3), torch.eye(3)[0], horizon=7), visits / data)


@pytest.mark.parametrize("repeated", [False, True])
def test_theorem_6(repeated):
    phi, next_phi, reward, nu0 = random_problem()
    fit = RidgeEmbedding(0.0)(phi, next_phi, reward)
    columns = [0, 1, 2, 3, 3] if repeated else [0, 1, 2, 3]
    dice = dual_dice(phi[:, columns], next_phi[..., columns], reward, nu0[:, columns], gamma=0.8)
    close(dice.value, fit.value(nu0, gamma=0.8))
    close(dice.weights, fit.importance_weights(phi, nu0, gamma=0.8))


def test_dual_dice_is_the_saddle_point_of_its_objective():
    phi, next_phi, reward, nu0 = random_problem()
    dice = dual_dice(phi, next_phi[0], reward, nu0[0], gamma=0.8)
    x, y = dice.primal.requires_grad_(), dice.dual.requires_grad_()
    objective = ((phi @ x - 0.8 * next_phi[0] @ x) * (phi @ y) - (phi @ y) ** 2 / 2).mean() - nu0[0] @ x
    close(torch.cat(torch.autograd.grad(objective, (x, y))), 0)


def test_dual_dice_has_no_value_outside_the_span_of_the_rows():
    phi = torch.eye(2)[[0, 0]]
    assert dual_dice(phi, phi, torch.ones(2), torch.eye(2)[1], gamma=0.9).value.isnan()


@pytest.mark.parametrize("gamma", [None, 0.9])
def test_the_inhomogeneous_estimator_regresses_each_step_on_its_own_rows(gamma):
    phi, next_phi, reward, nu0 = random_problem(rows=90)
    steps = torch.arange(90) % 3
    fit = inhomogeneous_fit(phi, next_phi, reward, steps, gamma=gamma, ridge=0.3)
    for k in range(3):
        w = np.zeros(4)
        for h in (2, 1, 0):
            _, r, m = literal_fit(phi[steps == h], next_phi[k, steps == h], reward[steps == h], 0.3)
            w = r + (gamma or 1) * m @ w
        close(fit.value(nu0)[k], nu0[k].numpy() @ w)
    with pytest.raises(ValueError, match="No row is at step 3"):
        inhomogeneous_fit(phi, next_phi, reward, steps, horizon=4)


def test_it_finds_rewards_that_change_with_the_step_and_its_rate_is_its_spread():
    torch.manual_seed(0)
    mdp, target, uniform = random_mdp(), simplex(STATES, ACTIONS), torch.full((STATES, ACTIONS), 1 / ACTIONS)
    nu0, steps, pay = mdp.start @ mdp.expected(target), torch.arange(1200) % 3, torch.tensor([0.0, 0.0, 2.0])
    truth = 2 * (mdp.value(target, horizon=3) - mdp.value(target, horizon=2))
    errors, rates = [], []
    for _ in range(200):
        phi, next_phi, reward = mdp.rows(mdp.paths(uniform, 400, 3), target)
        fit = inhomogeneous_fit(phi, next_phi, reward * pay[steps], steps, ridge=0.0)
        errors.append(fit.value(nu0) - truth)
        rates.append(fit.rate(nu0) / math.sqrt(2 * math.log(12 / 0.05)))
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(np.mean(rates), rel=0.15)


def test_the_rates_of_theorems_2_and_3_and_corollary_1():
    (fit, chain, data), big_h, n = chain_fit(), 6, 1000
    nu = np.array([np.linalg.matrix_power(chain, h)[0] for h in range(big_h + 1)])
    stakes, confidence = big_h + 1 - np.arange(big_h + 1), math.sqrt(math.log(12 / 0.05) / (2 * n))
    mismatch = lambda v: np.sqrt((v**2 / data).sum(-1))  # noqa: E731
    rates = error_rates(fit, torch.eye(3)[0], horizon=big_h + 1, mixing=0.2)
    close(rates.upper, stakes @ mismatch(nu) * confidence)
    close(rates.improved, mismatch(stakes @ nu) * confidence)
    close(rates.tabular, 3 * big_h**2 * mismatch(stakes @ nu / stakes.sum()) * confidence)
    close(rates.lower, math.sqrt(0.2 / n) / 24 * mismatch((stakes - 1) @ nu))


def test_the_rates_of_theorem_5():
    fit, chain, data = chain_fit()
    mismatch = math.sqrt((np.linalg.inv(np.eye(3) - 0.9 * chain)[0] ** 2 / data).sum())
    rates = error_rates(fit, torch.eye(3)[0], gamma=0.9)
    close(rates.upper, 10 * mismatch * math.sqrt(math.log(12 / 0.05) / 2000))
    close(rates.lower, math.sqrt(0.5 / 1000) / 24 * 9 * mismatch)
    assert rates.tabular is None


def test_the_transitions_asked_for_do_halve_the_rate():
    counts, start = np.array([2000, 3000, 60_000]), torch.eye(3)[0]
    fit = chain_fit(counts)[0]
    rates, occupancy = error_rates(fit, start, gamma=0.9), 0.1 * fit.occupancy(start, gamma=0.9).numpy()
    like_the_log, own = rates.transitions_to_halve().item(), rates.transitions_to_halve(on_policy=True).item()
    assert own < like_the_log / 3
    for more in (like_the_log * counts / counts.sum(), own * occupancy):
        halved = error_rates(chain_fit(counts + np.ceil(more).astype(int))[0], start, gamma=0.9).upper
        assert 0.4 * rates.upper < halved <= 0.5001 * rates.upper
    necessary, sufficient = rates.transitions_for(rates.upper / 2)
    assert necessary < sufficient == pytest.approx(counts.sum() + like_the_log)


@pytest.mark.parametrize("z", [0.25, 0.6, 0.9])
def test_the_two_state_example(z):
    torch.manual_seed(0)
    mdp, behaviour, target, nu0, mismatch = two_state_example(z)
    fit = RidgeEmbedding(0.0)(*mdp.rows(mdp.paths(behaviour, 40_000, 5), target))
    same, other = z**2 - z + 0.5, z * (1 - z)
    close(fit.Sigma / 200_000, [[same, other], [other, same]], 0.005)
    assert mismatch == pytest.approx(
        nu0.numpy() @ np.linalg.inv([[same, other], [other, same]]) @ nu0.numpy()
    )
    assert 1 + fit.chi2(nu0, horizon=3).item() == pytest.approx(mismatch, rel=0.05)
    assert fit.value(nu0, horizon=5).item() == pytest.approx(5, abs=0.2)


def test_at_one_half_the_states_cannot_be_told_apart():
    mdp, behaviour, target, nu0, mismatch = two_state_example(0.5)
    fit = RidgeEmbedding(0.0)(*mdp.rows(mdp.paths(behaviour, 100, 5), target))
    assert error_rates(fit, nu0, horizon=5).lower == mismatch == math.inf


def test_a_linear_mdps_value_is_its_mean_return():
    torch.manual_seed(0)
    mdp, policy = random_mdp(-1.0, 2.0, ending=0.2), simplex(STATES, ACTIONS)
    steps = mdp.paths(policy, 40_000, 40)
    earned = steps.rewards * (steps.terminated.cumsum(1) - steps.terminated.long() == 0)
    assert earned[:, :4].sum(1).mean() == pytest.approx(mdp.value(policy, horizon=4), abs=0.03)
    assert (earned * 0.8 ** torch.arange(40)).sum(1).mean() == pytest.approx(
        mdp.value(policy, gamma=0.8), abs=0.03
    )


@pytest.mark.parametrize(("rows", "horizon", "z"), [(2500, 5, 0.75), (20_000, 10, 0.6)])
def test_the_error_lies_between_the_rates(rows, horizon, z):
    torch.manual_seed(0)
    upper, rare, common, lower = measure(60, rows, horizon, z)
    assert lower < common < rare < upper < 4 * rare
