"""The finite-sample bounds, against their formulas and against true values."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import literal_fit, random_problem
from linear_mdps import ACTIONS, SCENARIOS, STATES, random_mdp, simplex
from scipy.optimize import linprog

from torch_ope import Moments, RidgeEmbedding, RidgeFit, certify
from torch_ope.linear.bounds import omega_bound
from torch_ope.linear.certificate import RIDGES

SPANS = [{"horizon": 20}, {"gamma": 0.9}, {"horizon": 20, "gamma": 0.9}]


@pytest.mark.parametrize("span", SPANS)
def test_the_tight_bound_is_its_formula(span):
    phi, next_phi, reward, nu0 = random_problem()
    sigma, _, m = literal_fit(phi, next_phi[1], reward, 0.5)
    inverse, start, gamma = np.linalg.inv(sigma), nu0[1].numpy(), span.get("gamma", 1)
    if "horizon" in span:
        terms = [
            (sum(gamma**j for j in range(h, 20)), start @ np.linalg.matrix_power(m, h)) for h in range(20)
        ]
    else:
        terms = [(1 / (1 - gamma), start @ np.linalg.inv(np.eye(4) - gamma * m))]
    radius = math.sqrt(math.log(np.linalg.det(sigma / 0.5)) + 2 * math.log(len(terms) / 0.1)) / 2
    expected = sum(
        stake * (math.sqrt(v @ inverse @ v) * radius + 0.5 * 3.0 * np.linalg.norm(inverse @ v))
        for stake, v in terms
    )
    found = RidgeEmbedding(0.5)(phi, next_phi, reward).bound(nu0, delta=0.1, omega=3.0, **span)
    assert found[1].item() == pytest.approx(expected)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_tight_bound_holds_and_is_ten_times_narrower(scenario):
    torch.manual_seed(0)
    mdp, target, logs = scenario.draw(10, 2000)
    nu0 = mdp.start @ mdp.expected(target)
    for span in SPANS:
        for steps in logs:
            (found,) = certify(*mdp.rows(steps, target), nu0, reward_range=scenario.rewards, **span)
            assert abs(found.center - mdp.value(target, **span)) <= found.tight <= found.paper / 10


def test_the_bound_is_nearly_reached_by_coin_flips():
    # One feature and one step: v̂ is the mean of N fair coins, and its error over the bound is known.
    torch.manual_seed(0)
    ones, flips = torch.ones(400, 1), torch.randint(2, (500, 400)).float()
    fits = [RidgeEmbedding(1.0)(ones, 0 * ones, reward) for reward in flips]
    errors = torch.stack([fit.value(ones[0], horizon=1) - 0.5 for fit in fits]).abs()
    width = fits[0].bound(ones[0], horizon=1, omega=1.0)
    assert width / 2 < errors.quantile(0.95) < width


def test_the_bound_pays_for_a_ridge_that_shrinks_the_estimate():
    ones = torch.ones(100, 1, dtype=torch.float64)
    for ridge in (1.0, 100.0, 1e4):
        fit = RidgeEmbedding(ridge)(ones, ones, ones[:, 0])
        assert 10 - fit.value(ones[0], gamma=0.9) <= fit.bound(ones[0], gamma=0.9)


@pytest.mark.parametrize("unlogged", [False, True])
def test_omega_bounds_every_admissible_weight(unlogged):
    torch.manual_seed(0)
    pairs = simplex(12, 4)
    if unlogged:
        # Only successors and starts have the last feature.
        pairs[:8, -1] = 0
    phi, next_phi = pairs[:8].repeat(4, 1), pairs[8:].repeat_interleave(8, 0)
    omega = omega_bound(Moments.of(phi, next_phi, phi[:, 0]), pairs[-1])
    limits = np.concatenate([pairs, -pairs])
    corners = [linprog(c, limits, np.ones(24), bounds=(None, None)).x for c in torch.randn(50, 4).numpy()]
    assert np.linalg.norm(corners, axis=1).max() <= omega < math.inf


def test_omega_is_exact_for_uniform_one_hot_features():
    phi = torch.eye(9, dtype=torch.float64)
    assert omega_bound(Moments.of(phi, phi, torch.ones(9)), phi[0]).item() == pytest.approx(3.0)


@pytest.mark.parametrize("narrowest", ["tight", "paper"])
def test_the_chosen_ridge_is_the_narrowest_and_is_paid_for(narrowest):
    phi, next_phi, reward, nu0 = random_problem(rows=3000)
    chosen = certify(phi, next_phi, reward, nu0, gamma=0.9, narrowest=narrowest)[1]
    delta = 0.05 / len(RIDGES)
    fixed = [certify(phi, next_phi, reward, nu0, gamma=0.9, delta=delta, ridge=r)[1] for r in RIDGES]
    assert chosen == min(filter(None, fixed), key=lambda found: getattr(found, narrowest))
    assert certify(phi, next_phi, reward, nu0, gamma=0.9, ridge=chosen.ridge)[1].tight < chosen.tight


def test_certificates_are_in_the_rewards_units_whatever_the_features():
    phi, next_phi, reward, nu0 = random_problem(rows=3000)
    (plain,) = certify(phi, next_phi[0], reward, nu0[0], horizon=10)
    (scaled,) = certify(1024 * phi, 1024 * next_phi[0], -50 * reward, 1024 * nu0[0], horizon=10)
    assert scaled.center == pytest.approx(-50 * plain.center)
    assert 50 * plain.tight < scaled.tight < 60 * plain.tight


def test_a_fit_that_diverges_at_its_ridge_has_no_certificate():
    phi = torch.ones(50, 1)
    assert certify(phi, 3 * phi, phi[:, 0], phi[0], gamma=0.9, ridge=1.0) == [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"delta": 1.5}, "delta"), ({"reward_range": (0, 0.5)}, "outside"), ({"ridge": 0.0}, "ridge above 0")],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        certify(*random_problem(), gamma=0.9, **options)


@pytest.mark.parametrize("bound", [RidgeFit.paper_bound, RidgeFit.bound])
@pytest.mark.parametrize(("length", "paid"), [(1.01, 0.5), (1.0, 1.01), (1.0, -0.01)])
def test_one_row_in_other_units_is_refused_however_it_arrives(bound, length, paid):
    phi, next_phi, reward, nu0 = random_problem()
    phi, reward[0], reward[1] = torch.nn.functional.normalize(phi.float()), 0.0, 1.0
    assert bound(RidgeEmbedding()(phi, next_phi, reward), nu0, gamma=0.5).isfinite().all()
    phi[2], reward[2] = length * phi[2], paid
    streamed = RidgeEmbedding()
    for rows in torch.arange(60).split(20):
        streamed.update(phi[rows], next_phi[:, rows], reward[rows])
    few = RidgeEmbedding()(phi[:3], next_phi[:, :3], reward[:3])
    sparse = RidgeEmbedding()(phi.to_sparse(), next_phi, reward)
    for fit in (RidgeEmbedding()(phi, next_phi, reward), streamed.solve(), few, few[0], sparse):
        with pytest.raises(ValueError, match="certify"):
            bound(fit, nu0, gamma=0.5)
    assert all(certify(phi, next_phi, reward, nu0, gamma=0.5))


@pytest.mark.parametrize("span", [{"horizon": 2}, {"gamma": 0.5}, {"horizon": 3, "gamma": 0.5}])
def test_the_bellman_error_restores_a_bound_that_incomplete_features_break(span):
    # Action 0 pays 2 more than the features say and the others 2 less. Only the log takes it.
    torch.manual_seed(0)
    mdp, behaviour = random_mdp(2.0, 8.0), torch.eye(ACTIONS).double()[[0] * STATES]
    target = behaviour.roll(1, 1)
    phi, next_phi, reward = mdp.rows(mdp.paths(behaviour, 2000, 10), target)
    given = phi, next_phi, reward + 2, mdp.start @ mdp.expected(target)
    truth = replace(mdp, rewards=mdp.rewards - 2).value(target, **span)
    (plain,), (widened,) = (certify(*given, reward_range=(0, 10), bellman_error=e, **span) for e in (0, 2))
    assert plain.tight < abs(plain.center - truth)
    assert widened.tight / 2 < abs(widened.center - truth) <= widened.tight
