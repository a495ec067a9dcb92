"""Logs that would silently give a wrong value are repaired, or refused with the option that settles them."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_log, constant
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import torch_ope
from torch_ope import InputError, Transitions, evaluate, load_log
from torch_ope.data.formats.named_arrays import to_arrays

LOG = torch_ope.collect("Pendulum-v1", constant(0.0), 3000, epsilon=1.0)
ARRAYS = dict(list(to_arrays(LOG).items())[:6])
QUICK = {"features": lambda s: s, "gamma": 0.9}


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def value(data, policy=None, **options):
    return evaluate(data, policy or constant(0.5), **QUICK, **options)[0].value


def vector_rows(env_id, copies, steps=300):
    """What a plain loop over a vector environment records, and which rows are only resets."""
    envs = gymnasium.make_vec(env_id, copies, "sync")
    envs.action_space.seed(0)
    observations, rows, over = envs.reset(seed=0)[0], [], [np.zeros(copies, bool)]
    for _ in range(steps):
        actions = envs.action_space.sample()
        following, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append((observations, actions, rewards, following, terminated, truncated))
        observations = following
        over.append(terminated | truncated)
    arrays = dict(zip(ARRAYS, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    arrays["timeouts"][-copies:] |= ~arrays["terminals"][-copies:]
    order = np.argsort(np.arange(steps * copies) % copies, kind="stable")
    real = order[~np.concatenate(over[:-1])[order]]
    return arrays, Transitions(*(array[real] for array in arrays.values()))


@pytest.mark.parametrize(("env_id", "copies"), [("CartPole-v1", 1), ("CartPole-v1", 5), ("Pendulum-v1", 3)])
def test_autoreset_rows_are_removed_and_environments_put_apart(env_id, copies):
    arrays, clean = vector_rows(env_id, copies)
    for data in (arrays, Transitions(*arrays.values())):
        found = load_log(data)
        np.testing.assert_array_equal(found.observations, clean.observations)
        np.testing.assert_array_equal(found.starts, clean.starts)
        assert "autoreset rows were removed" in found.notes[-1]


def test_autoreset_rows_supply_the_successors_that_a_log_lacks():
    arrays, clean = vector_rows("Pendulum-v1", 1, 700)
    found = load_log(without(arrays, "next_observations"))
    np.testing.assert_array_equal(found.next_observations, clean.next_observations[:-1])


def test_with_sparse_rewards_the_user_says_whether_they_are_resets():
    arrays, clean = vector_rows("FrozenLake-v1", 1, 600)
    with pytest.raises(InputError, match="--autoreset true"):
        load_log(arrays)
    np.testing.assert_array_equal(load_log(arrays, autoreset=True).observations, clean.observations)
    with pytest.raises(InputError, match="Leave out --autoreset"):
        load_log(ARRAYS, autoreset=True)


@pytest.mark.parametrize("mode", [*gymnasium.vector.AutoresetMode, "num_envs", "one"])
def test_collect_records_only_real_steps_of_a_vector_environment(mode):
    if mode in ("num_envs", "one"):
        env, options = (
            ("CartPole-v1", {"num_envs": 4}) if mode == "num_envs" else (gymnasium.make("CartPole-v1"), {})
        )
    else:
        env, options = gymnasium.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": mode}), {}
    log = torch_ope.collect(env, lambda s: s[:, :2], 1001, epsilon=1.0, **options)
    assert (
        len(log) == 1001 and log.rewards.all() and not log.breaks.any() and np.abs(log.starts).max() <= 0.05
    )
    np.testing.assert_allclose(log.next_observations[:, 0], log.observations[:, :2] @ [1, 0.02], atol=1e-6)
    assert log.terminated.sum() > 30


@pytest.mark.parametrize("successors", [True, False])
@pytest.mark.parametrize("timeouts", [True, False])
def test_time_limits_recorded_as_terminations(successors, timeouts):
    arrays = without(ARRAYS | {"terminals": LOG.truncated}, "next_observations" * (not successors))
    arrays = arrays if timeouts else without(arrays, "timeouts")
    for options in ({"env": "Pendulum-v1"}, {"time_limit": 200}):
        assert_same_log(load_log(arrays, **options), LOG, dropped=not successors)
    with pytest.raises(InputError, match="--time_limit"):
        value(arrays)
    assert load_log(arrays, time_limit=0).terminated.sum() == 15


def test_a_doubt_stays_with_a_loaded_log_until_it_is_settled():
    arrays = ARRAYS | {"terminals": LOG.truncated}
    with pytest.raises(InputError, match="15 episodes terminate at step 200"):
        value(load_log(arrays))
    assert value(load_log(arrays), time_limit=200) == value(ARRAYS)
    assert value(load_log(arrays, time_limit=0)) == value(arrays, time_limit=0) > value(ARRAYS)


def test_actions_in_scaled_units_or_before_clipping():
    expected, options = value(LOG), {"env": "Pendulum-v1"}
    scaled = ARRAYS | {"actions": LOG.actions / 2}
    with pytest.raises(InputError, match="--actions scaled"):
        value(scaled, **options)
    assert value(scaled, actions="scaled", **options) == pytest.approx(expected, rel=1e-4)
    assert value(scaled, actions="as-is", **options) != pytest.approx(expected, rel=1e-4)
    wide = ARRAYS | {"actions": 1.5 * LOG.actions}
    with pytest.raises(InputError, match=r"outside the bounds.*--actions clip"):
        value(wide, **options)
    assert value(wide, actions="clip", **options) == value(
        wide | {"actions": wide["actions"].clip(-2, 2)}, **options
    )


def test_observations_that_are_normalised_already():
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    agent = SAC("MlpPolicy", env, learning_starts=10**6, buffer_size=10, seed=0).learn(2000)
    twice = ARRAYS | {name: env.normalize_obs(ARRAYS[name]) for name in ("observations", "next_observations")}
    with pytest.raises(InputError, match=r"look normalised.*--normalizer none"):
        value(twice, agent)
    assert value(twice, agent, normalizer="none") == pytest.approx(value(ARRAYS, agent), rel=1e-3)
    assert value(twice, agent, observations="as-is") is not None


def test_shuffled_rows():
    order = np.random.default_rng(0).permutation(len(LOG))
    shuffled = {name: array[order] for name, array in ARRAYS.items()}
    with pytest.raises(InputError, match="--starts"):
        value(shuffled)
    assert value(shuffled, starts=LOG.starts) == pytest.approx(value(LOG), rel=1e-3)
    with pytest.raises(InputError, match=r"as if they were shuffled.*--observations as-is"):
        value(without(shuffled, "next_observations"), starts=LOG.starts)
    assert not load_log(without(ARRAYS, "next_observations")).doubts


def test_a_clean_log_is_left_alone(cartpole_log):
    for log in (LOG, load_log(cartpole_log)):
        found = load_log(replace(log, spaces=None, doubts=None, notes=()))
        assert_same_log(found, log)
        assert found.notes == found.doubts == ()


def test_a_time_limit_that_is_settled_later_leaves_no_false_successor():
    loaded = load_log(
        without(ARRAYS, "next_observations", "terminals", "timeouts") | {"dones": LOG.truncated}
    )
    assert_same_log(load_log(loaded, time_limit=200), LOG, dropped=True)


def test_a_real_termination_at_the_limit_stands_where_timeouts_are_not_marked():
    terminals = np.isin(np.arange(len(LOG)), [199, 999])
    assert (
        load_log(without(ARRAYS, "timeouts") | {"terminals": terminals}, env="Pendulum-v1").terminated.sum()
        == 2
    )


def test_resets_stored_as_successors_by_several_environments():
    following = np.roll(LOG.observations.reshape(3, 1000, 3), -1, 1).reshape(3000, 3)
    turns = np.arange(3000).reshape(3, 1000).T.ravel()
    arrays = {name: array[turns] for name, array in (ARRAYS | {"next_observations": following}).items()}
    assert_same_log(load_log(arrays), LOG, dropped=True)


def test_rows_shuffled_within_their_episodes():
    order = np.random.default_rng(0).permuted(np.arange(3000).reshape(15, 200), axis=1).ravel()
    arrays = without(ARRAYS, "next_observations") | {"observations": LOG.observations[order]}
    assert "shuffled" in load_log(arrays).doubts[0].cause
