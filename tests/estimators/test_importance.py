"""Propensities and cross-checks, against exact values."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Table
from sklearn.linear_model import LogisticRegression

import torch_ope
from torch_ope import Transitions
from torch_ope.demo import ENV, RUN
from torch_ope.estimators import importance, propensities
from torch_ope.estimators.propensities import estimated_propensities

STEPS = 4


def random_mdp(states, actions, seed=0):
    rng = np.random.default_rng(seed)
    behaviour, policy = (rng.dirichlet(np.full(actions, 6.0), states) for _ in range(2))
    return (
        rng.dirichlet(np.full(states, 0.3), (states, actions)),
        rng.random((states, actions)),
        behaviour,
        policy,
    )


def episodes(mdp, count, seed=0, logged=True):
    """Each is cut after `STEPS` steps."""
    (moves, rewards, behaviour, _), rng = mdp, np.random.default_rng(seed)

    def drawn(chances):
        return (rng.random((count, 1)) > chances.cumsum(1)[:, :-1]).sum(1)

    states, actions = [rng.integers(len(moves), size=count)], []
    for _ in range(STEPS):
        actions.append(drawn(behaviour[states[-1]]))
        states.append(drawn(moves[states[-1], actions[-1]]))
    s, a, following = (np.stack(x, 1).ravel() for x in (states[:-1], actions, states[1:]))
    cut, propensities = np.arange(len(s)) % STEPS == STEPS - 1, behaviour[s, a] if logged else None
    return Transitions(s, a, rewards[s, a], following, cut & False, cut, propensities=propensities)


def exact(mdp, gamma, steps):
    moves, rewards, _, policy = mdp
    values = np.zeros(len(moves))
    for _ in range(steps):
        values = (policy * (rewards + gamma * moves @ values)).sum(1)
    return values.mean()


def evaluated(log, mdp, **options):
    return torch_ope.evaluate(log, Table(mdp[3]), stochastic=True, **options)[0]


@pytest.mark.parametrize("logged", [True, False])
@pytest.mark.parametrize("features", ["onehot", "states"])
def test_each_cross_check_holds_the_exact_value(logged, features):
    mdp = random_mdp(5, 3)
    result = evaluated(episodes(mdp, 3000, logged=logged), mdp, horizon=STEPS, gamma=0.9, features=features)
    assert list(result.cross_checks) == ["wis", "pdis", "dr"] and result.trust == "ok"
    for check in result.cross_checks.values():
        assert abs(check.value - exact(mdp, 0.9, STEPS)) < np.ptp(check.interval) < 0.2
        assert check.estimated_propensities != logged and 500 < check.effective_sample_size < 3000
    assert np.ptp(result.cross_checks["dr"].interval) < np.ptp(result.cross_checks["pdis"].interval) / 2


def test_they_equal_scope_rl_on_the_same_log():
    """Its SelfNormalizedTIS, PerDecisionImportanceSampling and DoublyRobust at 0.2.1, given the same Q."""
    mdp = random_mdp(5, 3)
    result = evaluated(episodes(mdp, 200), mdp, horizon=STEPS, gamma=0.9)
    assert [check.value for check in result.cross_checks.values()] == pytest.approx(
        [2.043416, 2.126268, 2.119790], abs=1e-5
    )


def test_past_a_cut_only_dr_remains():
    mdp = random_mdp(5, 3)
    result = evaluated(episodes(mdp, 3000), mdp, gamma=0.9)
    assert list(result.cross_checks) == ["dr"] and result.risk is None
    assert result.cross_checks["dr"].value == pytest.approx(exact(mdp, 0.9, 300), abs=0.05)


def test_there_are_none_with_few_effective_episodes():
    mdp = random_mdp(5, 3)
    assert evaluated(episodes(mdp, 200), (*mdp[:3], np.eye(3)[[0] * 5]), horizon=STEPS).cross_checks == {}


def test_each_serves_as_the_estimator():
    mdp = random_mdp(5, 3)
    log = episodes(mdp, 200)
    for name, check in evaluated(log, mdp, horizon=STEPS).cross_checks.items():
        assert evaluated(log, mdp, horizon=STEPS, estimator=getattr(torch_ope, name)).value == pytest.approx(
            check.value
        )


def test_a_clear_disagreement_lowers_the_verdict():

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"obs": rng.integers(4, size=3000), "action": rng.integers(3, size=3000)})
    table = table.assign(reward=(table.action == 1) + rng.normal(0, 0.1, 3000), propensity=1 / 3)

    def blind(problem):
        return [
            fit._replace(found=replace(fit.found, value=0.5)) for fit in torch_ope.reweighted_fqi(problem)
        ]

    def middle(states):
        return torch.ones(len(states), dtype=torch.long)

    results = [torch_ope.evaluate(table, middle, horizon=1, estimator=e)[0] for e in (None, blind)]
    assert [result.trust for result in results] == ["ok", "weak"] and "cross-check" in results[1].reasons[0]


@pytest.mark.parametrize("features", ["observations", "onehot", "states"])
def test_propensities_remove_a_hidden_cause_of_the_actions(features):
    rng = np.random.default_rng(0)
    sick = rng.random(8000) < 0.4
    chance = np.where(sick, 0.8, 0.1)
    treated = rng.random(8000) < chance
    table = pd.DataFrame({"obs": rng.integers(3, size=8000), "action": 1 * treated})
    table = table.assign(reward=1.0 - sick + 0.2 * treated, propensity=np.where(treated, chance, 1 - chance))
    policies, options = [torch.zeros_like, torch.ones_like], {"horizon": 1, "features": features}
    results = torch_ope.evaluate(table, policies, **options)
    assert [policy.value for policy in results] == pytest.approx([0.6, 0.8], abs=0.03)
    blind = torch_ope.evaluate(table.drop(columns="propensity"), policies, **options)
    assert blind[0].value > blind[1].value and "hidden" in blind.assumption not in results.assumption


def test_estimated_propensities_are_near_the_true_ones():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(4000, 3))
    chance = 1 / (1 + np.exp(states[:, 0] - np.abs(states[:, 1])))
    actions, ends = 1 * (rng.random(4000) < chance), np.ones(4000, bool)
    found = estimated_propensities(Transitions(states, actions, chance, states, ends, ~ends), np.arange(4000))
    assert np.abs(found - np.where(actions, chance, 1 - chance)).mean() < 0.05


def test_a_table_of_states_gives_the_value_of_a_table_of_pairs():
    mdp = random_mdp(5, 3)
    pairs, states = (evaluated(episodes(mdp, 300), mdp, gamma=0.9, features=f) for f in ("onehot", "states"))
    assert states.value == pytest.approx(pairs.value, abs=1e-4) and states.chi2 == pytest.approx(
        pairs.chi2, abs=1e-3
    )


def test_many_actions_are_valued_by_a_table_of_states():
    mdp = random_mdp(60, 25)
    results = torch_ope.evaluate(episodes(mdp, 1500, logged=False), Table(mdp[3]), stochastic=True, gamma=0.8)
    low, high = results[0].interval
    assert results.settings["features"] == "states" and low < exact(mdp, 0.8, 100) < high < low + 0.2


def test_a_state_with_one_logged_action_supports_no_other():
    mdp = random_mdp(5, 3)
    log = episodes((*mdp[:2], np.eye(3)[[0, 1, 2, 0, 1]], mdp[3]), 300, logged=False)
    assert evaluated(log, mdp, gamma=0.9, features="states").trust == "unsupported"


def test_other_actions_do_not_pull_a_value_towards_the_logs():
    """The best action alternates too fast for the features, which leaves all to the weights."""
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(3000, 1)), rng.integers(2, size=3000)
    best, ends = states[:, 0] % 0.2 < 0.1, np.ones(3000, bool)
    log = Transitions(states, actions, 1.0 * (actions == best), states, ends, ~ends)
    results = torch_ope.evaluate(
        log, lambda s: (s[:, 0] % 0.2 < 0.1).long(), gamma=0.9, features="observations"
    )
    assert results[0].value > 0.99 and results[0].interval[1] <= 1 == results.log.value_range[1]


def test_the_regression_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2000, 5))
    actions = (features @ rng.normal(size=(5, 3)) + rng.gumbel(size=(2000, 3))).argmax(1)
    weights = propensities._regression(torch.tensor(features).float(), torch.tensor(actions), 3)
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(features, actions).coef_.T
    np.testing.assert_allclose(weights, expected, atol=5e-3)


def test_policies_with_features_of_their_own_share_the_estimated_propensities(monkeypatch):
    log, calls = torch_ope.collect(ENV, min(RUN.glob("*_2048_*")), 3000, stochastic=True, epsilon=1.0), []
    monkeypatch.setattr(
        importance, "estimated_propensities", lambda *given: calls.append(1) or estimated_propensities(*given)
    )
    torch_ope.evaluate(log, sorted(RUN.glob("*.zip"))[:3], features="agent", stochastic=True)
    assert len(calls) == 1
