"""`evaluate` from Python, against values that are known exactly."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import constant, linear_system_log, linear_system_value
from torch import nn

import torch_ope
from torch_ope import InputError, Transitions, evaluate
from torch_ope.demo import RUN
from torch_ope.rows import feature_rows as rows
from torch_ope.spaces import Spaces

pytestmark = pytest.mark.usefixtures("brief_training")


def state(s):
    return s


def joint(s, a):
    return torch.cat([s, a, a**2], 1)


def bounded_log(**kwargs):
    return replace(linear_system_log(**kwargs), spaces=Spaces(Box(-9, 9, (1,)), Box(-1, 1, (1,))))


@pytest.mark.parametrize("features", [state, joint])
@pytest.mark.parametrize("span", [{"gamma": 0.9}, {"horizon": 30}, {"gamma": 0.9, "horizon": 5}])
@pytest.mark.parametrize(("reweight", "widest"), [(False, 1), (True, 2)])
def test_continuous_policies_earn_their_exact_values(features, span, reweight, widest):
    gaussian = lambda s: torch.distributions.Normal(torch.full_like(s, 0.2), 0.2)  # noqa: E731
    policies_and_moments = [
        (constant(0.5), (0.5, 0.25)),
        (constant(-7.0), (-1, 1)),
        ({"policy": constant(0.0), "action_noise": 0.3}, (0, 0.09)),
        ({"policy": constant(0.5), "epsilon": 0.4}, (0.3, 0.15 + 0.4 / 3)),
        (gaussian, (0.2, 0.04)),
        ({"policy": gaussian, "stochastic": True}, (0.2, 0.08)),
    ]
    policies, moments = zip(*policies_and_moments, strict=True)
    results = evaluate(bounded_log(episodes=4000), policies, features=features, reweight=reweight, **span)
    for result, (mean, square) in zip(results, moments, strict=True):
        truth = linear_system_value(mean, square, span.get("gamma", 1), span.get("horizon", 2000))
        half_width = np.ptp(result.interval) / 2
        assert abs(result.value - truth) < 2 * half_width < widest
        assert result.trust == "ok"


def test_termination_ends_the_value_and_truncation_does_not():
    ones, last = np.ones(3000), np.arange(3000) % 3 == 2
    states = np.zeros(3000, int)
    stay = lambda s: torch.zeros_like(s)  # noqa: E731
    for flags, expected in (((last, 0 * ones), 1 / (1 - 0.99 * 2 / 3)), ((0 * ones, last), 100)):
        for features in ("onehot", lambda s: s.float()):
            (result,) = evaluate(Transitions(states, states, ones, states, *flags), stay, features=features)
            assert result.value == pytest.approx(expected, rel=1e-4)


def test_units_of_features_and_rewards_do_not_matter():
    log = linear_system_log()
    (plain,) = evaluate(log, constant(0.5), features=joint)
    odd_units = lambda s, a: joint(s, a).double() * torch.tensor([1e-4, 1e3, 1]) + 50  # noqa: E731
    (scaled,) = evaluate(replace(log, rewards=1000 * log.rewards), constant(0.5), features=odd_units)
    assert scaled.value == pytest.approx(1000 * plain.value, rel=1e-4)
    assert scaled.bound.paper == pytest.approx(1000 * plain.bound.paper, rel=1e-3)


def test_the_reported_bounds_are_their_formulas_in_the_rewards_units():
    # One state and action: φ = 1 beside the empty column, so ω = √2. δ pays for six ridges and for the scale.
    n, states, delta = 5000, np.zeros(5000, int), 0.05 / 6 / 4
    log = Transitions(states, states, np.full(n, -3.0), states, states, states)
    bound = evaluate(log, torch.zeros_like, features="onehot", gamma=0.9)[0].bound
    total, events = n + bound.ridge, np.log(2 * n**2 / delta)
    visits = 1 / (1 - 0.9 * n / total)
    paper = 2 * bound.ridge**0.5 + 4 * np.sqrt(np.log(1 + n / 2 / bound.ridge) * events) + 4 / 3 * events
    tight = np.sqrt(np.log(total / bound.ridge / delta**2)) / 2 + bound.ridge * np.sqrt(2 / total)
    assert bound.center == pytest.approx(-3 * n / total * visits)
    assert (bound.paper, bound.tight) == pytest.approx(
        3 * 10 * visits / np.sqrt(total) * np.array([paper, tight])
    )


def expanding_log(growth):
    rng = np.random.default_rng(0)
    s, none = rng.normal(size=(2000, 1)), np.zeros(2000, int)
    return Transitions(s, none, np.tanh(s), growth * s, none, none, start_observations=s[:50] / 9)


@pytest.mark.parametrize("span", [{}, {"horizon": 200}])
def test_divergence_is_repaired_or_reported(span):
    policy = lambda s: torch.zeros(len(s), dtype=torch.long)  # noqa: E731
    (repaired,) = evaluate(expanding_log(1.05), policy, features=state, reweight=False, **span)
    assert (repaired.trust, repaired.ridge) == ("weak", 0.1) and abs(repaired.bound.center) < 1
    # By symmetry the true value is near 0, whereas the unrepaired fit grows 17,000-fold in 200 steps.
    assert "diverged" in repaired.reasons[0] and repaired.interval[0] < 0 < repaired.interval[1] < 20
    (lost,) = evaluate(expanding_log(3.0), policy, features=state, **span)
    assert (lost.trust, lost.value, lost.interval, lost.bound) == ("unsupported", None, None, None)


def test_actions_far_from_a_narrow_log_are_unsupported():
    log = linear_system_log()
    (result,) = evaluate(replace(log, actions=0 * log.actions), constant(0.5), features=state)
    assert (result.trust, result.value) == ("unsupported", None)


@pytest.mark.parametrize("kind", ["of states", "joint", "learned"])
def test_a_result_depends_on_neither_its_company_nor_the_cache(kind, monkeypatch, brief_training):
    log, noisy = bounded_log(), {"policy": constant(0.1), "action_noise": 0.5, "name": "noisy"}
    features = {"of states": state, "joint": joint}.get(kind) or torch_ope.train(log, noisy)
    alone = evaluate(log, noisy, features=features)["noisy"]
    monkeypatch.setattr(rows.FeatureRows, "_fits", lambda *_: False)
    others = [{"policy": constant(k / 50), "epsilon": 0.3} for k in range(40 if kind == "joint" else 1)]
    together = evaluate(log, [*others, noisy], features=features)["noisy"]
    assert together.interval == pytest.approx(alone.interval, rel=1e-3 if kind == "learned" else 1e-9)
    assert evaluate(log, noisy, features=features, seed=1)["noisy"].value != alone.value


def test_a_users_module_is_tapped_and_left_as_it_was(cartpole_log):
    torch.manual_seed(0)
    policy = nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.ReLU(), nn.Linear(16, 2)
    ).double()
    before, random_state = copy.deepcopy(policy.state_dict()), torch.get_rng_state()
    found = [
        evaluate(cartpole_log, policy, features=f, epsilon=0.8, reweight=False)[0]
        for f in ("agent", "agent:3", policy[:4])
    ]
    assert found[0].value == found[1].value == pytest.approx(found[2].value, rel=1e-2)
    assert all(module.training and not module._forward_hooks for module in policy.modules())
    assert not policy[4]._forward_pre_hooks
    torch.testing.assert_close(policy.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_real_run_is_close_to_its_rollouts(cartpole_log):
    results = evaluate(cartpole_log, RUN, features="agent", stochastic=True, rollouts=100)
    assert [result.step for result in results] == list(range(2048, 16385, 2048))
    values, truths = np.array([(result.value, result.truth.value) for result in results]).T
    assert np.abs(values - truths).mean() < 0.15 * np.ptp(truths)


def test_rollouts_lift_the_time_limit():
    idle = lambda s: torch.ones(len(s), dtype=torch.long)  # noqa: E731
    log = torch_ope.collect("MountainCar-v0", idle, 1000)
    for span, expected in (({}, -100), ({"horizon": 300}, -300)):
        (result,) = evaluate(log, idle, features=state, rollouts=2, **span)
        assert (result.value, result.truth.value) == pytest.approx((expected, expected), rel=1.1e-4)


def test_a_log_cannot_name_a_module_to_import(cartpole_log, checkpoint, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    log = torch_ope.load_log(cartpole_log)
    with pytest.raises(InputError, match="--env"):
        evaluate(replace(log, spaces=replace(log.spaces, env="planted:CartPole-v1")), checkpoint, rollouts=1)
    assert not (tmp_path / "marker").exists()


def test_a_policy_from_another_environment_is_named(cartpole_log, checkpoint):
    log = torch_ope.load_log(cartpole_log)
    with pytest.raises(InputError, match=r"8192_steps\.zip.*actions are Discrete\(2\), not Discrete\(3\)"):
        evaluate(replace(log, spaces=replace(log.spaces, action=Discrete(3))), checkpoint)
    with pytest.raises(InputError, match=r"shape \(1,\), but .*8192_steps\.zip has Box\(4,\)"):
        evaluate(linear_system_log(), checkpoint)
    with pytest.raises(InputError, match="made for Twin-v0, not CartPole-v1"):
        evaluate(log, {"path": checkpoint, "env": "Twin-v0"})
    with pytest.raises(InputError, match="'actions' is 2 at row 7"):
        evaluate(replace(log, spaces=None, actions=np.where(np.arange(len(log)) == 7, 2, 0)), checkpoint)
    with pytest.raises(InputError, match="outside the bounds"):
        evaluate(replace(bounded_log(), actions=2 * bounded_log().actions), constant(0.0), features=state)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (nn.Linear(5, 2), {}, "Linear: failed on a batch"),
        (nn.Linear(4, 3), {}, r"does not fit the actions, Discrete\(2\)"),
        (lambda s: (s, s), {}, "returned a tuple"),
        (lambda s: torch.full((len(s),), 2), {}, "an action outside"),
        (lambda s: torch.where(s[:, 3:] > 1.5, torch.nan, s[:, :2]), {"features": state}, "NaN"),
        (lambda s: s[:, :2], {"features": "agent"}, "no layers to read"),
        (nn.Linear(4, 2), {"stochastic": True}, "no distribution"),
        (nn.Linear(4, 2), {"action_noise": 0.1}, "needs continuous"),
        (nn.Linear(4, 2), {"features": "onehot"}, "needs discrete"),
        (nn.Linear(4, 2), {"features": lambda s: s.log()}, "features are NaN"),
        (nn.Linear(4, 2), {"features": lambda s: s.sum(0)}, "one tensor"),
        (nn.Linear(4, 2), {"gamma": 1.0}, "--horizon"),
        (nn.Linear(4, 2), {"epsilon": float("nan")}, "--epsilon"),
        ([], {}, "none were given"),
    ],
)
def test_misuse_is_named(cartpole_log, policy, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(cartpole_log, policy, **options)


@pytest.mark.parametrize("discrete", [True, False])
def test_an_agent_whose_layer_is_dead_is_valued_on_its_actions_alone(discrete):
    policy = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1 + discrete)).requires_grad_(False)
    policy[0].bias -= 100
    policy[2].bias[:] = torch.tensor([0.5, 1.0][: 1 + discrete])
    log = linear_system_log()
    actions = (log.actions > 0).astype(int) if discrete else log.actions
    (result,) = evaluate(
        replace(log, actions=actions, rewards=3 * actions), policy, features="agent", gamma=0.9
    )
    assert result.value == pytest.approx(30 if discrete else 15, rel=1e-3)


def test_an_impossible_value_is_not_clipped_into_first_place():
    # No reward is above 0, yet a straight line through them reaches +10 at the start state.
    s, none = np.linspace(1, 100, 2000)[:, None], np.zeros(2000, int)
    log = Transitions(s, none, 1 - s, s, none + 1, none, start_observations=np.array([[-9.0]]))
    (result,) = evaluate(log, lambda s: torch.zeros(len(s), dtype=torch.long), features=state)
    assert result.trust == "weak" and result.value < 0


def test_options_are_never_dropped_for_a_loaded_policy(cartpole_log, checkpoint):
    loaded = torch_ope.load_policies(checkpoint, epsilon=0.9)
    assert evaluate(cartpole_log, loaded)[0] == evaluate(cartpole_log, checkpoint, epsilon=0.9)[0]
    with pytest.raises(InputError, match="Pass epsilon to load_policies"):
        evaluate(cartpole_log, torch_ope.load_policies(checkpoint), epsilon=0.9)
