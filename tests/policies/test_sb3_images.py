"""Stable-Baselines3 agents on images and Dicts, against its own `predict`."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import torch_ope
from torch_ope import load_policies
from torch_ope.cli.main import main
from torch_ope.observations import fields, to_tensors

IMAGE, VECTOR = Box(0, 255, (36, 40, 3), np.uint8), Box(-1, 1, (2,))
VIEWS = {
    "image": IMAGE,
    "upright": Box(0, 255, (3, 36, 40), np.uint8),
    # Not in alphabetical order, and with two parts of one shape.
    "dict": Dict([("z", VECTOR), ("view", IMAGE), ("a", VECTOR), ("gear", Discrete(3))]),
    "vectors": Dict([("z", VECTOR), ("a", VECTOR)]),
}


class Static(gymnasium.Env):
    """Shows noise, and pays 1 a step."""

    def __init__(self, view, discrete):
        self.observation_space, self.action_space = VIEWS[view], Discrete(4) if discrete else VECTOR

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def agent(algorithm, view):
    name = f"Static-{view}-{algorithm.__name__}-v0"
    if name not in gymnasium.registry:
        kwargs = {"view": view, "discrete": algorithm is DQN}
        gymnasium.register(name, Static, max_episode_steps=10, kwargs=kwargs)
    multiple = isinstance(VIEWS[view], Dict)
    extractor = {"cnn_output_dim" if multiple else "features_dim": 16}
    model = algorithm(
        "MultiInputPolicy" if multiple else "CnnPolicy",
        gymnasium.make(name),
        policy_kwargs={"net_arch": [16], "features_extractor_kwargs": extractor},
        seed=0,
        device="cpu",
        **({} if algorithm is PPO else {"buffer_size": 10}),
    )
    for parameter in model.policy.parameters():
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5 * (parameter.ndim > 1) * 1.5 + 1e-9)
    return name, model


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC, TD3])
@pytest.mark.parametrize("view", ["image", "upright", "dict"])
def test_actions_equal_predict(algorithm, view, tmp_path):
    name, model = agent(algorithm, view)
    model.save(tmp_path / "model.zip")
    log = torch_ope.collect(name, tmp_path / "model.zip", 60)
    named = {key: part.copy() for key, part in fields(log.observations).items()}
    expected = model.predict(named.get("", named), deterministic=True)[0]
    assert algorithm is DQN or np.ptp(expected, axis=0).max() > 0.01
    np.testing.assert_allclose(log.actions, expected, atol=1e-4)
    (live,) = load_policies(model)
    found = live.sample(to_tensors(log.observations, "cpu"), model.action_space)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("view", "flags"), [("image", ["--encoder", "agent"]), ("dict", [])])
def test_the_command_line_trains_on_a_log_that_declares_no_spaces(view, flags, brief_training, tmp_path):
    name, model = agent(DQN, view)
    model.save(tmp_path / "model.zip")
    log = torch_ope.collect(name, model, 400, epsilon=1.0)
    torch_ope.save_log(replace(log, spaces=None), tmp_path / "log.npz")
    job = ["--data", tmp_path / "log.npz", "--policies", tmp_path / "model.zip", "--out", tmp_path]
    assert main(list(map(str, ["train", *job, "--horizon", 7, *flags]))) == 0
    assert main(list(map(str, ["evaluate", *job, "--horizon", 7, "--features", tmp_path]))) == 0
    assert torch_ope.load_results(tmp_path)[0].value == pytest.approx(7, rel=1e-3)


def test_normalised_dicts(tmp_path):
    inner = Static("vectors", discrete=False)
    keys = [key for key, part in inner.observation_space.items() if isinstance(part, gymnasium.spaces.Box)][
        :1
    ]
    env = VecNormalize(make_vec_env(lambda: inner), norm_obs_keys=keys)
    env.obs_rms[keys[0]].mean += 2
    model = SAC("MultiInputPolicy", env, buffer_size=10, device="cpu")
    model.save(tmp_path / "model.zip")
    env.save(tmp_path / "stats.pkl")
    for policy in (model, tmp_path / "model.zip"):
        log = torch_ope.collect(inner, policy, 20)
        seen = env.normalize_obs({key: part.copy() for key, part in fields(log.observations).items()})
        np.testing.assert_allclose(log.actions, model.predict(seen, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize("high", [1, 255])
def test_bounds_too_long_to_print_are_read_whole(high, tmp_path):
    env = Static("image", discrete=False)
    env.observation_space = Box(0, high, (2, 24, 24), np.uint8)
    env.action_space = Box(-1, np.linspace(1, 2, 1200, dtype=np.float32))
    model = TD3("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [8]}, seed=0)
    model.save(tmp_path / "model.zip")
    log = torch_ope.collect(env, tmp_path / "model.zip", 5)
    np.testing.assert_allclose(log.actions, model.predict(log.observations, deterministic=True)[0], atol=1e-5)
