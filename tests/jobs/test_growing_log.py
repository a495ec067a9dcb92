"""The callback and the monitor on logs that grow."""

import random
import warnings

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import constant, linear_system_log, linear_system_value
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from torch.nn.utils import parameters_to_vector

import torch_ope
from torch_ope.engine import training

FIXED = {"features": "observations", "gamma": 0.9}


class Reference(BaseCallback):
    """After each of the callback's estimates, evaluates the buffer from scratch."""

    def __init__(self, watched):
        super().__init__()
        self.watched, self.found = watched, {}

    def _on_rollout_start(self):
        if self.num_timesteps in self.watched:
            results = torch_ope.evaluate(self.model.replay_buffer, self.model, epsilon=0.5, **FIXED)
            self.found[self.num_timesteps] = results[0]

    def _on_step(self):
        return True


def test_each_estimate_uses_the_rows_that_the_buffer_holds_then():
    model = DQN("MlpPolicy", make_vec_env("CartPole-v1", 2, seed=0), buffer_size=400, train_freq=40, seed=0)
    callback = torch_ope.EstimateCallback(model.replay_buffer, 80, epsilon=0.5, **FIXED)
    reference = Reference((160, 400, 640))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.learn(720, [callback, reference])
    results = callback.results
    assert [policy.step for policy in results] == list(range(160, 721, 80)) and results.log.transitions <= 400
    assert len({policy.chi2 for policy in reference.found.values()}) == 3
    for step, wanted in reference.found.items():
        assert (results[f"step {step}"].interval, results[f"step {step}"].chi2) == (
            wanted.interval,
            wanted.chi2,
        )


@pytest.mark.parametrize("features", ["observations", "learned"])
def test_following_its_buffer_leaves_the_agents_training_as_it_was(features, brief_training):
    def learn(watched):
        env = make_vec_env(lambda: gymnasium.make("Pendulum-v1", max_episode_steps=20), 2, seed=0)
        small = {"buffer_size": 300, "batch_size": 16, "train_freq": 10, "policy_kwargs": {"net_arch": [8]}}
        model = SAC("MlpPolicy", env, seed=0, **small)
        callback = torch_ope.EstimateCallback(model.replay_buffer, 200, features=features, gamma=0.5)
        model.learn(600, callback if watched else None)
        state = model.policy.state_dict(), model.replay_buffer.actions, model.replay_buffer.observations
        return callback, (*state, random.random(), np.random.rand(), torch.rand(1))

    (_, plain), (callback, watched) = learn(False), learn(True)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert [policy.step for policy in callback.results] == [200, 400, 600]


@pytest.mark.parametrize("form", ["columns", "episodes", "function"])
def test_a_monitor_follows_a_log_of_each_growing_form(form):
    whole, policy = linear_system_log(episodes=40), constant(0.5)
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    columns, episodes = {name: [] for name in names}, []

    def frame():
        return pd.DataFrame({name: np.ravel(column) for name, column in columns.items()})

    monitor = torch_ope.Monitor({"columns": columns, "episodes": episodes, "function": frame}[form], **FIXED)
    found = []
    for first, end in ((0, 0), (0, 40), (40, 400), (400, 800), (800, 800)):
        for name in names:
            columns[name].extend(getattr(whole, name)[first:end])
        episodes += [whole.only(slice(row, row + 20), "") for row in range(first, end, 20)]
        found.append(monitor.evaluate(policy, end))
    wanted = [torch_ope.evaluate(whole.only(slice(end), ""), policy, **FIXED)[0] for end in (400, 800, 800)]
    assert found[:2] == [None, None]
    np.testing.assert_allclose([p.interval for p in found[2:]], [p.interval for p in wanted], rtol=1e-5)

    results = monitor.results
    half_widths = [(policy.interval[1] - policy.interval[0]) / 2 for policy in results]
    across = torch_ope.difference(results, "step 800", "step 400")
    assert across.interval[1] - across.value == pytest.approx(np.hypot(*half_widths[:2]))
    assert results.covariance[1][2] > 0 and sum(policy.p_best for policy in results) == pytest.approx(1)


def test_an_agents_own_buffer_is_read_in_its_units_however_gently_it_acts():
    model = TD3("MlpPolicy", "Pendulum-v1", learning_starts=0, train_freq=300, gradient_steps=0, seed=0)
    model.action_noise = NormalActionNoise(np.zeros(1), np.full(1, 0.05))
    callback = torch_ope.EstimateCallback(model.replay_buffer, 300, action_noise=0.05, **FIXED)
    model.learn(600, callback)
    assert np.abs(model.replay_buffer.actions).max() < 0.9
    wanted = torch_ope.evaluate(model.replay_buffer, model, actions="scaled", action_noise=0.05, **FIXED)
    assert len(callback.results) == 2 and callback.results[1].interval == wanted[0].interval


def test_on_a_grown_log_all_networks_continue_from_the_last(monkeypatch, brief_training):
    runs, run_loop = {}, training.run_loop

    def noted(learner, rounds, *more):
        trained = [weight for weight in learner.network.parameters() if weight in learner.rates()]
        before = parameters_to_vector(trained)
        steps = run_loop(learner, rounds, *more)
        runs.setdefault(type(learner), []).append((rounds, before, parameters_to_vector(trained)))
        return steps

    monkeypatch.setattr(training, "run_loop", noted)
    whole = linear_system_log(episodes=240)
    logs = [whole.only(slice(4000), "")]
    monitor = torch_ope.Monitor(logs, gamma=0.9)
    monitor.evaluate(constant(0.5), 1)
    logs.append(whole.only(slice(4000, None), ""))
    found = monitor.evaluate(constant(-0.5), 2)
    for (rounds, _, ended), (fewer, began, _) in runs.values():
        assert torch.equal(began, ended) and fewer < rounds / 2
    assert len(runs) == 3 and found.value == pytest.approx(linear_system_value(-0.5, 0.25, 0.9), rel=0.15)
