"""Estimates from learned features, against values that are known exactly."""

import re
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import constant, linear_system_log, linear_system_value

import torch_ope
from torch_ope import Transitions, evaluate, train
from torch_ope.demo import RUN
from torch_ope.tuning import EFFORTS

pytestmark = pytest.mark.usefixtures("brief_training")


@pytest.mark.parametrize("span", [{"gamma": 0.9}, {"horizon": 30}, {"gamma": 0.9, "horizon": 5}])
def test_the_default_trains_and_finds_exact_values(span):
    actions = (-0.5, 0.0, 0.5)
    results = evaluate(linear_system_log(episodes=1000), map(constant, actions), **span)
    truths = [linear_system_value(a, a * a, span.get("gamma", 1), span.get("horizon", 2000)) for a in actions]
    assert results.settings["features"] == "learned"
    np.testing.assert_allclose([result.value for result in results], truths, atol=0.07 * np.ptp(truths))


@pytest.mark.parametrize("objective", ["bellman", "bcrl", "td+bellman+bcrl"])
def test_every_objective_gives_usable_features(objective):
    (result,) = evaluate(linear_system_log(episodes=1000), constant(0.5), gamma=0.9, objective=objective)
    assert result.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.17)


@pytest.mark.parametrize("options", [{}, {"reweight": False}, {"imagine": False}])
def test_saved_features_value_a_policy_that_they_never_saw(options, tmp_path):
    log = linear_system_log(episodes=1000)
    train(log, [constant(-0.5), constant(0.0)], gamma=0.9, out=tmp_path)
    (result,) = evaluate(log, constant(0.5), features=tmp_path / "features.safetensors", gamma=0.9, **options)
    assert result.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.07)
    assert not (options and result.imagined)


def regulator_log(noise, episodes=600, length=25):
    """s′ = 0.8 s + 0.3 a + noise and r = −s², from s₀ = ±1."""
    rng = np.random.default_rng(0)
    actions, states = rng.uniform(-1, 1, (length, episodes)), [rng.choice([-1.0, 1.0], episodes)]
    for action in actions:
        states.append(0.8 * states[-1] + 0.3 * action + rng.normal(0, noise, episodes))
    s, a, following = (np.transpose(x).reshape(-1, 1) for x in (states[:-1], actions, states[1:]))
    last = np.arange(len(s)) % length == length - 1
    return Transitions(s, a, -(s**2), following, 0 * last, last)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_the_model_earns_weight_only_where_steps_are_predictable(noise):
    # With noise, most of the cost comes from it, and a model of the mean step would miss that.
    # These features are too narrow to fit the steps as well as a model does.
    narrow = replace(EFFORTS["default"], widths=(48, 48 if noise else 3))
    (result,) = evaluate(regulator_log(noise), constant(0.0), gamma=0.9, effort=narrow)
    assert result.value == pytest.approx(-(1 + 9 * noise**2) / (1 - 0.9 * 0.64), rel=0.12)
    assert result.imagined < 0.1 if noise else result.imagined > 0.5


def test_units_do_not_matter():
    log = linear_system_log(episodes=2000)
    moved = {name: 1e4 + 1e-2 * getattr(log, name) for name in ("observations", "next_observations")}
    scaled = replace(log, rewards=1e6 * log.rewards, actions=1e-3 * log.actions, **moved)
    (result,) = evaluate(scaled, constant(0.5e-3), gamma=0.9)
    assert result.value == pytest.approx(1e6 * linear_system_value(0.5, 0.25, 0.9), rel=0.08)


class Corridor(gymnasium.Env):
    """Each step right earns the cell's number, and leaving the last of five cells ends the episode."""

    action_space = Discrete(2)

    def __init__(self, view):
        self.observation_space, self._show = VIEWS[view]

    def reset(self, *, seed=None, options=None):
        self._cell = 0
        return self._show(0), {}

    def step(self, action):
        reward, ended = float(self._cell * action), bool(self._cell == 4 and action)
        self._cell = int(np.clip(self._cell + 2 * action - 1, 0, 4))
        return self._show(self._cell), reward, ended, False, {}


def picture(cell):
    image = np.zeros((10, 10, 3), np.uint8)
    image[4:6, 2 * cell : 2 * cell + 2] = 255
    return image


IMAGE, NUMBER = Box(0, 255, (10, 10, 3), np.uint8), Box(0, 4, (1,))
VIEWS = {
    "discrete": (Discrete(5), int),
    "image": (IMAGE, picture),
    "channels-first": (Box(0, 1, (3, 10, 10)), lambda cell: picture(cell).T.astype(np.float32) / 255),
    "gray": (Box(0, 255, (10, 10), np.uint8), lambda cell: picture(cell)[..., 0]),
    # No one part tells the cell.
    "dict": (
        Dict(parity=Discrete(2), half=NUMBER, far=IMAGE),
        lambda cell: {"parity": cell % 2, "half": np.float32([cell // 2 % 2]), "far": picture(cell // 4)},
    ),
    "dict-of-vectors": (
        Dict(parity=NUMBER, half=NUMBER),
        lambda cell: {"parity": np.float32([cell % 2]), "half": np.float32([cell // 2])},
    ),
}
for name in VIEWS:
    gymnasium.register(f"Corridor-{name}-v0", Corridor, max_episode_steps=30, kwargs={"view": name})


def rightwards(observations):
    rows = observations["half"] if isinstance(observations, dict) else observations
    return torch.ones(len(rows), dtype=torch.long)


@pytest.mark.parametrize("view", VIEWS)
def test_each_kind_of_observation(view, tmp_path):
    torch_ope.collect(f"Corridor-{view}-v0", rightwards, 4000, epsilon=0.8, out=tmp_path / "log.hdf5")
    train(tmp_path / "log.hdf5", rightwards, gamma=0.9, out=tmp_path)
    (result,) = evaluate(tmp_path / "log.hdf5", rightwards, features=tmp_path, gamma=0.9, rollouts=1)
    exact = sum(0.9**cell * cell for cell in range(5))
    assert (result.value, result.truth.value) == pytest.approx((exact, exact), rel=0.02)


def test_a_small_table_is_solved_exactly_by_default():
    log = torch_ope.collect("Corridor-discrete-v0", rightwards, 2000, epsilon=0.8)
    results = evaluate(log, rightwards, horizon=4)
    assert (results.settings["features"], results[0].value) == ("onehot", pytest.approx(6))


@pytest.mark.parametrize("options", [{}, {"encoder": "agent"}, {"finetune": True}])
def test_a_real_run_is_close_to_its_rollouts(cartpole_log, options):
    results = evaluate(cartpole_log, RUN, stochastic=True, rollouts=200, **options)
    values, truths = np.array([(result.value, result.truth.value) for result in results]).T
    assert np.abs(values - truths).mean() < 0.07 * np.ptp(truths)


def test_more_policies_than_heads():
    actions = np.linspace(-0.8, 0.8, 40)
    results = evaluate(linear_system_log(episodes=1000), map(constant, actions.tolist()), gamma=0.9)
    truths = [linear_system_value(a, a * a, 0.9) for a in actions]
    np.testing.assert_allclose([result.value for result in results], truths, atol=0.05 * np.ptp(truths))


def test_a_bandit_log_whose_every_step_ends_an_episode():
    log = linear_system_log(episodes=4000, length=1)
    (result,) = evaluate(replace(log, terminated=log.truncated), constant(0.5))
    assert result.value == pytest.approx(0.75, abs=0.03)


def test_shuffled_rows_and_rewards_of_zero():
    log = linear_system_log(episodes=1000)
    order = np.random.default_rng(0).permutation(len(log))
    columns = [
        getattr(log, name)[order] for name in ("observations", "actions", "rewards", "next_observations")
    ]
    shuffled = Transitions(*columns, log.terminated, log.terminated, log.starts)
    (result,) = evaluate(shuffled, constant(0.5), gamma=0.9)
    assert result.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.07)
    assert evaluate(replace(log, rewards=0 * log.rewards), constant(0.5))[0].value == 0


@pytest.mark.parametrize("width", [0.0, 0.1])
def test_continuous_actions_beyond_the_logs_are_unsupported(width):
    log = linear_system_log(episodes=1000)
    inside, outside = evaluate(replace(log, actions=width * log.actions), [constant(0.0), constant(0.5)])
    assert (inside.trust, outside.trust, outside.value) == ("ok", "unsupported", None)


def test_a_discrete_action_that_the_log_lacks_is_unsupported():
    log = torch_ope.collect("Corridor-dict-of-vectors-v0", lambda seen: 0 * rightwards(seen), 1000)
    (result,) = evaluate(log, rightwards)
    assert (result.trust, result.value) == ("unsupported", None)


def test_a_policy_that_fails_on_imagined_states_is_valued_from_the_log_alone():
    log = regulator_log(0.0)
    known = torch.as_tensor(np.concatenate([log.observations, log.next_observations])).float()
    fussy = lambda s: torch.where(torch.isin(s, known), 0.0, torch.nan)  # noqa: E731
    (result,) = evaluate(log, fussy, gamma=0.9)
    assert (result.value, result.imagined) == (pytest.approx(-1 / (1 - 0.9 * 0.64), rel=0.07), 0)


def against_and_along(next_states):
    """Every state and action is in the log's range, but the log only ever pushes against the state."""
    rng = np.random.default_rng(0)
    s = rng.uniform(-1, 1, (6000, 1))
    a, none = -s + rng.normal(0, 0.03, s.shape), np.zeros(6000)
    starts = s[np.abs(s[:, 0]) > 0.5]
    log = Transitions(s, a, s * a, next_states(s, a), none, none, start_observations=starts)
    return *evaluate(log, [lambda s: -s, lambda s: s], gamma=0.9), np.mean(starts**2)


def test_a_policy_that_leaves_a_narrow_log_is_weak_and_the_missing_rows_are_named():
    against, along, first_cost = against_and_along(lambda s, a: np.roll(s, 1))
    assert against.value == pytest.approx(-first_cost - 9 / 3, rel=0.05)
    assert (against.trust, along.trust) == ("ok", "weak")
    assert np.ptp(along.interval) > 2 * np.ptp(against.interval)
    lacking = re.search(
        r"lacks action\[0\] near (\S+) where observation\[0\] is near (\S+)", along.reasons[0]
    )
    assert float(lacking[1]) == pytest.approx(float(lacking[2]))


def test_a_policy_that_the_model_may_lead_back_into_a_narrow_log_is_not_ok():
    # The log cannot tell the state's effect from the action's. A model may send both policies to s = a = 0.
    against, along, first_cost = against_and_along(lambda s, a: 0.7 * s + 0.3 * a)
    assert against.value == pytest.approx(-first_cost / (1 - 0.9 * 0.16), rel=0.05)
    assert along.trust != "ok" and "unlike any in the log" in along.reasons[0]


@pytest.mark.parametrize("options", [{}, {"imagine": False}])
def test_a_horizon_that_cuts_nothing_off_loses_no_late_reward(options):
    # Each episode has eight steps, and the last pays its action.
    step, rng = np.tile(np.arange(8.0), 500)[:, None], np.random.default_rng(0)
    actions, last = rng.integers(2, size=4000), step[:, 0] == 7
    log = Transitions(step, actions, actions * last, step + 1, last, 0 * last)
    (result,) = evaluate(log, lambda s: torch.ones(len(s), dtype=torch.long), horizon=8, **options)
    assert result.value == pytest.approx(1, abs=0.06)
