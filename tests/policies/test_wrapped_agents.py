"""Agents with a time feature, stacked frames or their own extractor, against Stable-Baselines3's wrappers."""

from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Dict
from helpers import edit_zip
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

import torch_ope
from torch_ope import InputError, evaluate, load_policies
from torch_ope.data.frame_history import FrameHistory
from torch_ope.observations import to_tensors

TIME_FEATURE = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


class Drift(gymnasium.Env):
    """The same path in every episode, whatever is done. The reward is the action."""

    def __init__(self, images=False):
        self.observation_space = Box(0, 255, (36, 36, 1), np.uint8) if images else Box(-9, 9, (2,))
        self.action_space = Box(-1, 1, (1,))

    def _seen(self):
        space = self.observation_space
        wave = np.sin(self.steps * np.arange(1, 1 + np.prod(space.shape)) + 1).reshape(space.shape)
        return (127 + 127 * wave if space.dtype == np.uint8 else 3 + wave).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self._seen(), {}

    def step(self, action):
        self.steps += 1
        return self._seen(), float(action[0]), False, False, {}


gymnasium.register("Drift-v0", Drift, max_episode_steps=8)
gymnasium.register("DriftImages-v0", Drift, max_episode_steps=8, kwargs={"images": True})


def zoo_agent(folder, env_id, timed, frames):
    """An agent in RL Zoo's layout, and the actions of one episode under the library's own wrappers."""
    images = "Images" in env_id
    env = make_vec_env(lambda: gymnasium.make(env_id), wrapper_class=TimeFeatureWrapper if timed else None)
    (folder / env_id).mkdir()
    if not images:
        env = VecNormalize(env, training=False)
        env.obs_rms.mean += 2.5
        env.save(folder / env_id / "vecnormalize.pkl")
    env = VecFrameStack(env, frames) if frames > 1 else env
    model = PPO("CnnPolicy" if images else "MlpPolicy", env, seed=0)
    nn.init.normal_(model.policy.action_net.weight, std=0.1)
    model.save(folder / f"{env_id}.zip")
    config = OrderedDict(
        normalize=not images, frame_stack=frames, env_wrapper=[TIME_FEATURE] if timed else None
    )
    (folder / env_id / "config.yml").write_text(yaml.dump(config))
    seen, actions = env.reset(), []
    for _ in range(8):
        actions.append(model.predict(seen, deterministic=True)[0])
        seen = env.step(actions[-1])[0]
    return np.concatenate(actions)


@pytest.mark.parametrize(
    ("env_id", "timed", "frames"),
    [("Drift-v0", True, 1), ("Drift-v0", False, 3), ("Drift-v0", True, 2), ("DriftImages-v0", False, 4)],
)
def test_actions_in_an_environment_and_on_a_log_equal_the_librarys(env_id, timed, frames, tmp_path):
    expected = np.tile(zoo_agent(tmp_path, env_id, timed, frames), (3, 1))
    assert np.ptp(expected) > 0.02
    log, (target,) = torch_ope.collect(env_id, tmp_path, 24), load_policies(tmp_path)
    np.testing.assert_allclose(log.actions, expected, atol=1e-5)
    with_history, spaces = FrameHistory.of_all([target.history, FrameHistory(5, 20)]).added(log, log.spaces)
    for column, shift in ((with_history.observations, 0), (with_history.next_observations, 1)):
        found = target.sample(to_tensors(column[:7], "cpu"), spaces.action)
        np.testing.assert_allclose(found, expected[shift : 7 + shift], atol=1e-5)


@pytest.mark.parametrize("frames", [1, 3])
def test_a_goal_conditioned_agent_sees_the_time_in_its_observation(frames, tmp_path):
    def make():
        env = gymnasium.make("Drift-v0")
        space = Dict({"observation": env.observation_space, "desired_goal": Box(-9, 9, (1,))})
        return gymnasium.wrappers.TransformObservation(
            env, lambda seen: {"observation": seen, "desired_goal": -seen[:1]}, space
        )

    normalized = VecNormalize(make_vec_env(make, wrapper_class=TimeFeatureWrapper), training=False)
    normalized.obs_rms["observation"].mean += 2.5
    normalized.save(tmp_path / "stats.pkl")
    env = VecFrameStack(normalized, frames)
    model = PPO("MultiInputPolicy", env, seed=0)
    nn.init.normal_(model.policy.action_net.weight, std=0.1)
    model.save(tmp_path / "model.zip")
    seen, expected = env.reset(), []
    for _ in range(8):
        expected.append(model.predict(seen, deterministic=True)[0])
        seen = env.step(expected[-1])[0]
    entry = {"path": tmp_path, "time_feature": 8, "frame_stack": frames}
    np.testing.assert_allclose(
        torch_ope.collect(make(), entry, 8).actions, np.concatenate(expected), atol=1e-5
    )

    plain = lambda s: s["desired_goal"] * 0 + 0.25  # noqa: E731
    log = torch_ope.collect(make(), plain, 2000, epsilon=1.0)
    results = evaluate(log, [entry, plain], horizon=8, features="fourier")
    assert [each.value for each in results] == pytest.approx([np.sum(expected), 2], abs=0.2)


def test_an_atari_agent_takes_the_wrappers_frames(tmp_path):
    expected = zoo_agent(tmp_path, "DriftImages-v0", False, 4)
    config = OrderedDict(frame_stack=4, env_wrapper=["stable_baselines3.common.atari_wrappers.AtariWrapper"])
    (tmp_path / "DriftImages-v0/config.yml").write_text(yaml.dump(config))
    np.testing.assert_allclose(torch_ope.collect("DriftImages-v0", tmp_path, 8).actions, expected, atol=1e-5)


def test_the_time_limit_is_the_one_that_training_had(tmp_path):
    zoo_agent(tmp_path, "Drift-v0", True, 1)
    (tmp_path / "Drift-v0/args.yml").write_text(yaml.dump(OrderedDict(env_kwargs={"max_episode_steps": 5})))
    assert load_policies(tmp_path)[0].policy.wrappers.time_limit == 5

    (tmp_path / "Drift-v0/args.yml").unlink()
    (tmp_path / "Drift-v0").rename(tmp_path / "Unknown-v0")
    (tmp_path / "Drift-v0.zip").rename(tmp_path / "Unknown-v0.zip")
    with pytest.raises(InputError, match=r"time limit of Unknown-v0.*time_feature"):
        load_policies(tmp_path)
    np.savez(tmp_path / "evaluations.npz", ep_lengths=[[150, 150], [150, 31]])
    assert load_policies(tmp_path)[0].policy.wrappers.time_limit == 150


def test_a_stack_whose_axis_the_shapes_do_not_show(tmp_path):
    board = gymnasium.wrappers.TransformObservation(
        Drift(), lambda seen: np.resize(seen, (3, 3)) * np.tri(3, dtype=np.float32), Box(-9, 9, (3, 3))
    )
    env = gymnasium.wrappers.FrameStackObservation(board, 3)
    model = PPO("MlpPolicy", env, seed=0)
    model.save(tmp_path / "model.zip")
    log = torch_ope.collect(env, {"path": tmp_path, "stack_axis": "last"}, 40)
    turned = np.moveaxis(log.observations, 1, -1)
    np.testing.assert_allclose(log.actions, model.predict(turned, deterministic=True)[0], atol=1e-6)
    with pytest.raises(InputError, match=r"first axis.*stack_axis: last"):
        evaluate(log, tmp_path, features="observations")


def test_such_an_agent_is_valued_beside_a_plain_one(tmp_path, brief_training):
    truth = zoo_agent(tmp_path, "Drift-v0", True, 2).sum()
    plain = lambda s: s[:, 1:] * 0 + 0.25  # noqa: E731
    log = torch_ope.collect("Drift-v0", plain, 4000, epsilon=1.0)
    # A briefly trained model can miss this task's eight exact states, and so take a policy for unsupported.
    wrapped, other = evaluate(log, [tmp_path, plain], horizon=8, rollouts=1, imagine=False)
    assert wrapped.truth.value == pytest.approx(truth, abs=1e-4)
    assert (wrapped.value, other.value) == pytest.approx((truth, 2), abs=0.15)
    shuffled = log.only(np.random.default_rng(0).permutation(4000), "")
    with pytest.raises(InputError, match="not in time order"):
        evaluate(shuffled, tmp_path, starts=log.starts)


def test_wrappers_can_be_given_by_hand_or_left_to_the_log(tmp_path):
    expected = zoo_agent(tmp_path, "Drift-v0", True, 2)
    entry = {"path": tmp_path, "wrapped": True}
    assert load_policies(entry | {"frame_stack": 2})[0].spaces.observation.shape == (3,)
    log = torch_ope.collect("Drift-v0", entry | {"frame_stack": 2, "time_feature": 8}, 8)
    np.testing.assert_allclose(log.actions, expected, atol=1e-5)
    with pytest.raises(InputError, match="no stack of 4"):
        load_policies(entry | {"frame_stack": 4})


class Halve(BaseFeaturesExtractor):
    def __init__(self, space, width):
        super().__init__(space, width)
        self.layer = nn.Linear(2, width)

    def forward(self, observations):
        return self.layer(observations / 2).sin()


def test_a_custom_extractor_is_named_trusted_or_live(tmp_path):
    options = {"features_extractor_class": Halve, "features_extractor_kwargs": {"width": 5}}
    model = PPO("MlpPolicy", Drift(), policy_kwargs=options, seed=0)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match=r"Halve.*--factory.*--allow_code"):
        load_policies(tmp_path)
    seen = torch.randn(9, 2)
    for entry in (
        model,
        {"path": tmp_path, "allow_code": True},
        {"path": tmp_path, "factory": f"{__name__}:Halve"},
    ):
        found = load_policies(entry)[0].sample(seen, model.action_space)
        np.testing.assert_allclose(found, model.predict(seen.numpy(), deterministic=True)[0], atol=1e-6)


@pytest.mark.parametrize("options", [{"net_arch": [10**6, 10**6]}, {"net_arch": {"pi": [10**12], "vf": []}}])
def test_a_config_cannot_ask_for_more_than_its_weights(options, checkpoint, tmp_path):
    with pytest.raises(InputError, match="do not fit its config"):
        load_policies(edit_zip(checkpoint, tmp_path / "a.zip", policy_kwargs=options))


@pytest.mark.parametrize(("contacts", "width"), [(False, 27), (False, 105), (True, 105), (True, 111)])
def test_an_old_ant_agent_takes_newer_observations(contacts, width, tmp_path):
    def shown(rows):
        env = Drift()
        env.observation_space, env._seen = Box(-9, 9, rows.shape[1:]), lambda: rows[env.steps % 8]
        return env

    new = np.random.default_rng(0).normal(size=(8, 111)).astype(np.float32)
    new[:, 27:33] = 0
    old = np.where(contacts | (np.arange(111) < 27), new, 0)
    model = PPO("MlpPolicy", shown(old), n_steps=2, batch_size=2, n_epochs=1, seed=0).learn(2)
    model.save(tmp_path / "Ant-v3.zip")
    (tmp_path / "Ant-v3").mkdir()
    (tmp_path / "Ant-v3/config.yml").write_text("normalize: false")
    given = {27: new[:, :27], 105: np.delete(new, range(27, 33), 1), 111: new}[width]
    log = torch_ope.collect(shown(given), tmp_path, 8)
    np.testing.assert_allclose(log.actions, model.predict(old, deterministic=True)[0], atol=1e-6)
    if contacts:
        with pytest.raises(InputError, match=r"Box\(111,\), not Box\(27,\)"):
            torch_ope.collect(shown(new[:, :27]), tmp_path, 8)
