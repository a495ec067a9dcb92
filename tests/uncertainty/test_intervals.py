"""Intervals and verdicts, against values that are known exactly."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import Table, constant, linear_system_log, linear_system_value
from linear_mdps import SCENARIOS
from torch.nn.functional import one_hot

from torch_ope import InputError, Transitions, difference, evaluate, train
from torch_ope.rows.neighbours import Neighbours
from torch_ope.tuning import Tuning

pytestmark = pytest.mark.usefixtures("brief_training")


def joint(s, a):
    return torch.cat([s, a, a**2], 1)


def stay(s):
    return torch.zeros(len(s), dtype=torch.long)


def covers(result, truth):
    return result.interval[0] <= truth <= result.interval[1]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_on_linear_mdps_the_interval_is_as_wide_as_the_errors(scenario):
    torch.manual_seed(0)
    mdp, target, logs = scenario.draw(80, 1500)
    options = {"features": lambda s, a: mdp.features[s, a], "stochastic": True, "gamma": 0.9}
    results = [evaluate(scenario.log(mdp, steps), Table(target), **options)[0] for steps in logs]
    truth = mdp.value(target, gamma=0.9)
    scores = [(result.value - truth) / (np.ptp(result.interval) / 2 / 1.96) for result in results]
    assert np.sqrt(np.mean(np.square(scores))) == pytest.approx(1, abs=0.22)
    assert all(abs(r.bound.center - truth) <= r.bound.tight <= r.bound.paper / 10 for r in results)
    assert np.mean([result.diagnostics.feature_error == 0 for result in results]) > 0.85


@pytest.mark.parametrize(("episodes", "length"), [(60, 20), (4, 500)])
def test_intervals_and_paired_differences_cover(episodes, length):
    truths = [linear_system_value(a, a * a, 0.9) for a in (0.5, 0.45)]
    policies = [{"policy": constant(0.5), "name": "a"}, {"policy": constant(0.45), "name": "b"}]
    logs = (linear_system_log(episodes, length, seed) for seed in range(150))
    found = [evaluate(log, policies, features=joint, gamma=0.9) for log in logs]
    leads = [difference(results, "a", "b") for results in found]
    assert 0.9 <= np.mean([covers(results[0], truths[0]) for results in found]) <= 0.99
    assert 0.9 <= np.mean([covers(lead, truths[0] - truths[1]) for lead in leads]) <= 0.99
    assert np.ptp(leads[0].interval) < np.ptp(found[0][0].interval) / 4


@pytest.mark.parametrize("episodes", [40, 5000])
def test_start_states_are_noise_too(episodes):
    # Each episode is one step that pays its start state, so the estimate is a sample mean.
    s = np.random.default_rng(0).normal(size=(episodes, 1))
    log = Transitions(s, np.zeros(episodes, int), s, s, np.ones(episodes), np.zeros(episodes))
    (result,) = evaluate(log, stay, features=lambda s: s)
    assert np.ptp(result.interval) / 2 == pytest.approx(1.96 * s.std(ddof=1) / episodes**0.5, rel=0.07)


def test_pairs_that_were_logged_once_still_count_as_noisy():
    # Half the starts are at one state, and the others each at a state of their own. Rewards are coin flips.
    rng = np.random.default_rng(0)
    states, none = np.concatenate([np.zeros(400, int), np.arange(1, 401)]), np.zeros(800, int)
    log = Transitions(states, none, rng.integers(2, size=800), states, none + 1, none, states[400:401])
    (result,) = evaluate(log, stay, features="onehot")
    assert result.value in (0, 1) and covers(result, 0.5)


@pytest.mark.parametrize("options", [{"features": joint}, {"features": joint, "horizon": 15}, {}])
@pytest.mark.parametrize("shape", [(300, 20), (1, 6000)])
def test_the_bootstrap_agrees_with_the_closed_form(options, shape):
    # The closed form is of first order, so learned features agree only where they need not extrapolate.
    job = partial(
        evaluate, linear_system_log(*shape), constant(0.5 if options else 0.1), gamma=0.9, **options
    )
    closed, drawn = job()[0], job(bootstrap=150)[0]
    assert drawn.value == closed.value and drawn.interval != closed.interval
    assert drawn.diagnostics.sampling_error == pytest.approx(closed.diagnostics.sampling_error, rel=0.3)


def test_the_bootstrap_takes_tables_and_refuses_what_it_cannot_hold():
    torch.manual_seed(0)
    mdp, target, (steps,) = SCENARIOS[1].draw(1, 20_000)
    log = SCENARIOS[1].log(mdp, steps)
    closed, drawn = (evaluate(log, Table(target), stochastic=True, bootstrap=n)[0] for n in (0, 150))
    assert np.ptp(drawn.interval) == pytest.approx(np.ptp(closed.interval), rel=0.3)
    with pytest.raises(InputError, match=r"--bootstrap.*columns"):
        evaluate(log, Table(target), features=lambda s: one_hot(s, 400), bootstrap=100)


def two_rooms(shuffled=False):
    """Room 0 pays 1 and lasts long. Room 1 pays nothing, and most of the log's episodes start there."""
    rng = np.random.default_rng(0)
    rooms = [(rng.random(400) < 0.8).astype(int)]
    for _ in range(30):
        rooms.append(np.where(rng.random(400) < 0.02, 1 - rooms[-1], rooms[-1]))
    order = rng.permutation(12_000) if shuffled else np.arange(12_000)
    s, following = (np.transpose(x).ravel()[order] for x in (rooms[:-1], rooms[1:]))
    last = np.arange(12_000) % 30 == 29
    truth = np.linalg.solve(np.eye(2) - 0.9 * np.array([[0.98, 0.02], [0.02, 0.98]]), [1, 0])[0]
    return Transitions(s, 0 * s, 1 - s, following, 0 * last, last, np.zeros(1, int)), truth


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("span", [{"gamma": 0.9}, {"gamma": 0.9, "horizon": 200}])
def test_features_that_cannot_tell_states_apart_are_caught_though_chi2_is_small(shuffled, span):
    log, truth = two_rooms(shuffled)
    (blind,) = evaluate(log, stay, features=lambda s: torch.ones(len(s), 1), **span)
    assert blind.chi2 < 0.01 and abs(blind.value - truth) > 4
    assert blind.trust == "weak" and "use learned features" in blind.reasons[0]
    assert blind.diagnostics.feature_error > 0
    (sighted,) = evaluate(log, stay, features=lambda s: s.float(), **span)
    assert (sighted.trust, sighted.diagnostics.feature_error) == ("ok", 0) and covers(sighted, truth)


def test_the_interval_grows_to_the_size_of_the_bias_of_poor_features():
    log, truth = linear_system_log(episodes=3000), linear_system_value(0.5, 0.25, 0.9)
    (result,) = evaluate(log, constant(0.5), features=lambda s, a: joint(s.clamp(max=0.3), a), gamma=0.9)
    error, found = abs(result.value - truth), result.diagnostics
    assert error > 20 * found.sampling_error and error / 3 < found.feature_error < error


@pytest.mark.parametrize("size", [1, 600])
@pytest.mark.parametrize("signal", [0.0, 0.5])
def test_neighbours_find_the_bellman_error_under_noise(signal, size):
    rng = np.random.default_rng(0)
    s, none = rng.uniform(-3, 3, (20_000, 1)), np.zeros(20_000, int)
    wide = (s * rng.normal(size=size)).astype(np.float32)
    log = Transitions(wide, none, none, wide, none + 1, none)
    neighbours = Neighbours(log, log.guess_spaces(), torch.device("cpu"))
    residuals = torch.tensor(signal * np.sign(s[:, 0]) + rng.normal(size=20_000))[neighbours.rows]
    found = neighbours.bellman_error(
        residuals, torch.full((len(neighbours.validation),), 1 / len(neighbours.validation))
    )
    assert found == pytest.approx(signal, rel=0.15)


@pytest.mark.parametrize("options", [{"imagine": False}, {"features": lambda s, a: torch.cat([s, a], 1)}])
def test_leaving_a_narrow_log_is_caught_with_no_model(options):
    # Every state and action is in the log's range, but the log only ever pushes against the state.
    rng = np.random.default_rng(0)
    s = rng.uniform(-1, 1, (6000, 1))
    a, none = -s + rng.normal(0, 0.03, s.shape), np.zeros(6000)
    log = Transitions(s, a, s * a, 0.9 * s, none, none, start_observations=s[np.abs(s[:, 0]) > 0.5])
    against, along = evaluate(log, [lambda s: -s, lambda s: s], gamma=0.5, **options)
    assert along.trust == "weak" and np.ptp(along.interval) > 3 * np.ptp(against.interval)
    assert "unlike any in the log" in along.reasons[0]


@pytest.mark.parametrize(("options", "delay"), [({}, 0), ({}, 1), ({"imagine": False}, 0)])
def test_a_few_early_steps_off_the_log_are_not_lost_among_the_rest(options, delay):
    # Every episode soon settles at s = a = 0, where both policies agree with the log.
    rng = np.random.default_rng(0)
    s = rng.uniform(-1, 1, (20_000, 1)) ** 3
    a, none = -s + rng.normal(0, 0.03, s.shape), np.zeros(len(s))
    log = Transitions(s, a, s * a, 0.4 * s, none, none, start_observations=s[np.abs(s[:, 0]) > 0.8])
    strays = lambda s: torch.where(s.abs() > 0.6, -s if delay else s, s)  # noqa: E731
    against, along = evaluate(log, [lambda s: -s, strays], **options)
    assert against.diagnostics.stray_episodes == 0 and along.diagnostics.unseen_steps < 0.5
    assert along.trust == "weak" and along.diagnostics.stray_episodes > 0.99


@pytest.mark.parametrize("imagine", [True, False])
def test_an_action_that_the_log_avoids_in_a_few_states_makes_a_policy_weak(imagine):
    rng = np.random.default_rng(0)
    s, none = rng.uniform(-1, 1, (20_000, 1)), np.zeros(20_000)
    a = ((rng.random(len(s)) < 0.5) & (s[:, 0] < 0.85)).astype(int)
    log = Transitions(s, a, a + s[:, 0], np.roll(s, 1), none, none, start_observations=0 * s[:1])
    careful, blind = evaluate(
        log, [lambda s: (s[:, 0] < 0.85).long(), lambda s: (s[:, 0] < 2).long()], imagine=imagine
    )
    assert (careful.trust, blind.trust) == ("ok", "weak") and "would soon take a step" in blind.reasons[0]


def test_learned_features_need_more_rows_than_complete_ones():
    log = linear_system_log(episodes=30)
    assert evaluate(log, constant(0.5), features=joint, gamma=0.9)[0].trust == "ok"
    (learned,) = evaluate(log, constant(0.5), gamma=0.9)
    assert learned.trust == "weak" and "times as many" in learned.reasons[0]


def test_a_learned_interval_covers_and_is_narrow_on_a_noisy_task():
    actions = (-0.5, 0.0, 0.5)
    truths = [linear_system_value(a, a * a, 0.9) for a in actions]
    covered, widths = [], []
    # Any one interval may miss, and another machine's rounding trains another network.
    for seed in range(4):
        results = evaluate(linear_system_log(1000, seed=seed), map(constant, actions), gamma=0.9)
        covered += map(covers, results, truths, strict=True)
        widths += [np.ptp(result.interval) for result in results]
    assert sum(covered) >= 9 and np.median(widths) < np.ptp(truths) / 5


@pytest.mark.parametrize("features", ["learned", joint])
def test_the_bound_never_uses_the_rows_that_shaped_the_features(features):
    log = linear_system_log()
    options = {"features": features, "gamma": 0.9}
    if features == "learned":
        options["features"] = train(log, constant(0.5), gamma=0.9)
    shaping = ~log.held_out if features == "learned" else log.held_out
    inner = (log.rewards > log.rewards.min()) & (log.rewards < log.rewards.max())
    changed = replace(log, rewards=np.where(shaping & inner, 0.0, log.rewards))
    first, second = (evaluate(each, constant(0.5), **options)[0] for each in (log, changed))
    assert first.bound == second.bound is not None and first.value != second.value


@pytest.mark.parametrize("features", ["learned", lambda s: s.clamp(max=0.3)])
def test_two_copies_of_a_policy_differ_by_nothing(features):
    policies = [{"policy": constant(a), "name": name} for a, name in ((0.5, "a"), (0.5, "copy"), (0.0, "b"))]
    results = evaluate(linear_system_log(), policies, features=features, gamma=0.9)
    same, other = (difference(results, "a", name) for name in ("copy", "b"))
    assert np.abs(same.interval).max() < np.ptp(other.interval) / 100


@pytest.mark.parametrize("reward", [1.0, 0.0])
@pytest.mark.parametrize(("rows", "trust"), [(4000, "weak"), (100_000, "ok")])
def test_a_log_with_no_crash_does_not_rule_one_out(rows, trust, reward):
    s = np.arange(rows) % 5
    log = Transitions(s, 0 * s, reward + 0 * s, (s + 1) % 5, 0 * s, np.arange(rows) % 100 == 99, doubts=())
    (result,) = evaluate(log, stay)
    assert (result.value, result.trust) == (pytest.approx(100 * reward), trust)
    assert trust == "ok" or "up to 7% of episodes" in result.reasons[0]
    # By the rule of three, a crash may come in 3 of so many steps.
    assert not reward or result.interval[0] == pytest.approx(100 * (1 - 100 * 3 / rows), rel=1e-3)


def test_alternative_fits_widen_the_interval_of_poor_features():
    log, truth = linear_system_log(episodes=3000), linear_system_value(0.5, 0.25, 0.9)
    job = partial(evaluate, log, constant(0.5), features=lambda s, a: joint(s.clamp(max=0.3), a), gamma=0.9)
    usual, without = (job(effort=effort)[0] for effort in ("default", Tuning(fixed_sensitivity=0.0)))
    assert 2 * np.ptp(without.interval) < abs(usual.value - truth) < 0.7 * np.ptp(usual.interval)
