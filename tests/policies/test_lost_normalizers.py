"""Agents whose VecNormalize file is in another folder, or gone."""

import pytest
import torch
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from torch_ope import InputError, load_log, load_policies
from torch_ope.options.jobs import TrainOptions
from torch_ope.policies.agreement import conform


def saved(root, algorithm, steps=200, normalize=True, seed=0):
    """`root`/models/agent.zip, and its statistics in `root`/stats."""
    env = make_vec_env("CartPole-v1", seed=seed)
    env = VecNormalize(env) if normalize else env
    options = {"buffer_size": 500, "learning_starts": 500, "train_freq": 1} if algorithm is DQN else {}
    model = algorithm("MlpPolicy", env, seed=seed, device="cpu", **options).learn(steps)
    model.save(root / "models/agent.zip")
    if normalize:
        (root / "stats").mkdir()
        env.save(root / "stats/run.pkl")
    return root / "models/agent.zip"


def meet(log, policy):
    conform(load_log(log), load_policies(policy), None, TrainOptions(), torch.device("cpu"))


def test_a_normaliser_in_another_folder_is_taken_on_proof(tmp_path):
    assert load_policies(saved(tmp_path, DQN))[0].normalizer == str(tmp_path / "stats/run.pkl")


@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_an_agent_saved_again_with_a_plain_environment_is_refused(algorithm, tmp_path):
    path = saved(tmp_path, algorithm)
    algorithm.load(path, make_vec_env("CartPole-v1")).save(path)
    with pytest.raises(InputError, match=r"run\.pkl is its normaliser.*--normalizer"):
        load_policies(path)


@pytest.mark.parametrize("seed", range(4))
def test_the_log_shows_that_a_normaliser_is_lost(seed, cartpole_log, tmp_path):
    path = saved(tmp_path, DQN, seed=seed)
    (tmp_path / "stats/run.pkl").unlink()
    with pytest.raises(InputError, match=r"trained with VecNormalize.*--normalizer"):
        meet(cartpole_log, path)
    meet(cartpole_log, {"path": path, "normalizer": "none"})


def test_an_agent_that_had_none_passes_at_every_step(cartpole_log, tmp_path):
    saved(tmp_path, DQN)
    log, resets = load_log(cartpole_log), 0
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=99, learning_starts=99, train_freq=1, seed=1)
    for _ in range(40):
        model.learn(1, reset_num_timesteps=False).save(tmp_path / "other/agent.zip")
        meet(log, tmp_path / "other/agent.zip")
        resets = model._episode_num
    assert resets
