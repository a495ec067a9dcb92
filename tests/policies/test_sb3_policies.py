"""Checkpoints that Stable-Baselines3 wrote, against its own `predict`."""

import base64
import io
import pickle
import sys

import gymnasium
import numpy as np
import pytest
import torch
from helpers import Touch, edit_zip
from sb3_contrib import ARS, QRDQN, TQC, TRPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import torch_ope
from torch_ope import InputError, load_policies
from torch_ope.features.layers import agent_layer

DISCRETE, CONTINUOUS = "CartPole-v1", "Pendulum-v1"
SMALL = {"net_arch": [16, 12]}
AGENTS = {
    "ppo": (PPO, DISCRETE, {}),
    "ppo-box": (
        PPO,
        CONTINUOUS,
        {"policy_kwargs": {"activation_fn": nn.ELU, "net_arch": {"pi": [8], "vf": [9]}}},
    ),
    "ppo-unshared": (PPO, CONTINUOUS, {"policy_kwargs": {"share_features_extractor": False}}),
    "ppo-sde": (PPO, CONTINUOUS, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "a2c": (A2C, DISCRETE, {}),
    "a2c-box": (A2C, CONTINUOUS, {}),
    "trpo": (TRPO, CONTINUOUS, {}),
    "dqn": (DQN, DISCRETE, {"policy_kwargs": SMALL}),
    "qrdqn": (QRDQN, DISCRETE, {"policy_kwargs": SMALL | {"n_quantiles": 7}}),
    "sac": (SAC, CONTINUOUS, {"policy_kwargs": SMALL}),
    "sac-sde": (SAC, CONTINUOUS, {"use_sde": True, "policy_kwargs": SMALL}),
    "tqc": (TQC, CONTINUOUS, {"policy_kwargs": SMALL}),
    "td3": (TD3, CONTINUOUS, {"policy_kwargs": SMALL}),
    "ddpg": (DDPG, CONTINUOUS, {"policy_kwargs": SMALL}),
    "ars": (ARS, CONTINUOUS, {}),
    "ars-discrete": (ARS, DISCRETE, {}),
    "ars-linear": (ARS, CONTINUOUS, {"policy": "LinearPolicy"}),
}


def shifted_bounds(env):
    """Lopsided action bounds, so that a missing rescale or clip shows."""
    continuous = isinstance(env.action_space, gymnasium.spaces.Box)
    return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(3)) if continuous else env


def make_agent(name, folder):
    """A saved agent with random weights and normaliser, and raw observations for it."""
    algorithm, env_id, kwargs = AGENTS[name]
    env = VecNormalize(make_vec_env(env_id, seed=0, wrapper_class=shifted_bounds), clip_obs=2.0)
    model = algorithm(
        **{"policy": "MlpPolicy", **pickle.loads(pickle.dumps(kwargs))}, env=env, seed=0, device="cpu"
    )
    for parameter in model.policy.parameters():
        nn.init.normal_(parameter, std=0.3)
    env.reset()
    for _ in range(50):
        env.step(np.array([env.action_space.sample()]))
    model.save(folder / "model.zip")
    env.save(folder / "stats.pkl")
    normal = np.random.default_rng(0).normal(size=(300, *env.observation_space.shape))
    return model, env, (env.obs_rms.mean + 1.5 * np.sqrt(env.obs_rms.var) * normal).astype(np.float32)


@pytest.mark.parametrize("name", AGENTS)
def test_actions_equal_predict(name, tmp_path):
    model, env, observations = make_agent(name, tmp_path)
    expected = model.predict(env.normalize_obs(observations), deterministic=True)[0]
    assert len(np.unique(expected)) > 1
    for target in load_policies([tmp_path / "model.zip", model]):
        np.testing.assert_allclose(
            target.sample(torch.tensor(observations), env.action_space), expected, atol=1e-5
        )


@pytest.mark.parametrize("name", ["ppo", "ppo-box", "trpo", "sac", "tqc", "td3", "dqn"])
def test_samples_match_predict_in_distribution(name, tmp_path):
    model, env, observations = make_agent(name, tmp_path)
    if name == "dqn":
        model.exploration_rate = 0.4
        model.save(tmp_path / "model.zip")
    (target,) = load_policies(tmp_path, stochastic=True)
    repeated = np.repeat(observations[:1], 4000, 0)
    # DQN throws one coin for a whole batch.
    batches = np.split(env.normalize_obs(repeated), 4000 if name == "dqn" else 1)
    theirs = np.concatenate([model.predict(batch)[0] for batch in batches]).ravel()
    ours = target.sample(torch.tensor(repeated), env.action_space).numpy().ravel()
    for point in np.quantile(theirs, np.linspace(0, 1, 21)):
        assert np.mean(ours <= point + 1e-5) == pytest.approx(np.mean(theirs <= point + 1e-5), abs=0.04)


@pytest.mark.parametrize("name", ["ppo-sde", "sac-sde"])
def test_gsde_samples_as_with_a_new_noise_matrix_for_each_row(name, tmp_path):
    model, env, observations = make_agent(name, tmp_path)
    (target,), repeated = load_policies(tmp_path, stochastic=True), np.repeat(observations[:1], 4000, 0)
    model.policy.reset_noise(4000)
    theirs = model.predict(env.normalize_obs(repeated))[0].ravel()
    ours = target.sample(torch.tensor(repeated), env.action_space).numpy().ravel()
    assert theirs.std() > 0.05 and "afresh" in target.notes[0]
    for point in np.quantile(theirs, np.linspace(0.05, 0.95, 10)):
        assert np.mean(ours <= point + 1e-5) == pytest.approx(np.mean(theirs <= point + 1e-5), abs=0.04)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "td3", "ars-linear"])
def test_features_are_what_the_critics_head_reads(name, tmp_path):
    model, env, observations = make_agent(name, tmp_path)
    agent, inputs = model.policy, torch.tensor(env.normalize_obs(observations))
    actions = np.array([env.action_space.sample() for _ in observations])
    expected = {
        "ppo": lambda: agent.mlp_extractor.value_net(inputs),
        "dqn": lambda: agent.q_net.q_net[:-1](inputs),
        "ars-linear": lambda: inputs,
    }.get(
        name, lambda: agent.critic.qf0[:-1](torch.cat([inputs, torch.tensor(agent.scale_action(actions))], 1))
    )
    sample = torch.tensor(observations), torch.tensor(actions)
    layer = agent_layer(load_policies(tmp_path)[0], None, *sample)
    torch.testing.assert_close(layer(*sample), expected())


def test_a_layer_can_be_named(tmp_path):
    model, env, observations = make_agent("sac", tmp_path)
    (target,) = load_policies(tmp_path)
    sample = torch.tensor(observations), torch.zeros(len(observations), 1)
    expected = model.policy.actor.latent_pi[:2](torch.tensor(env.normalize_obs(observations)))
    torch.testing.assert_close(agent_layer(target, "actor.latent_pi.1", *sample)(*sample), expected)
    assert agent_layer(target, "critic.qf1.1", *sample).sees_actions
    with pytest.raises(InputError, match=r"no layer called 'typo'.*actor\.latent_pi\.1.*critic\.qf0"):
        agent_layer(target, "typo", *sample)


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_evaluates_its_own_log(name, tmp_path):
    make_agent(name, tmp_path)
    env_id = f"Shifted{AGENTS[name][1]}"
    if env_id not in gymnasium.registry:
        gymnasium.register(
            env_id, lambda: shifted_bounds(gymnasium.make(AGENTS[name][1]).unwrapped), max_episode_steps=10
        )
    log = torch_ope.collect(env_id, tmp_path, 6000, epsilon=0.5)
    (result,) = torch_ope.evaluate(log, tmp_path, features="agent", epsilon=0.5, horizon=10, rollouts=400)
    assert result.value == pytest.approx(result.truth.value, rel=0.15)


def test_discrete_observations(tmp_path):
    model = DQN("MlpPolicy", "FrozenLake-v1", seed=1, device="cpu")
    model.save(tmp_path / "model")
    (target,) = load_policies(tmp_path / "model")
    expected = model.predict(np.arange(16), deterministic=True)[0]
    np.testing.assert_array_equal(target.sample(torch.arange(16), model.action_space), expected)


def test_unsupported_agents_are_refused_by_name(tmp_path):
    class Halve(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)

        def forward(self, observations):
            return observations / 2

    class Sine(nn.Module):
        def forward(self, inputs):
            return inputs.sin()

    for reason, model in {
        "extractor.*Halve": PPO("MlpPolicy", DISCRETE, policy_kwargs={"features_extractor_class": Halve}),
        "activation.*Sine": PPO("MlpPolicy", DISCRETE, policy_kwargs={"activation_fn": Sine}),
    }.items():
        model.save(tmp_path / "model.zip")
        with pytest.raises(InputError, match=rf"model\.zip.*({reason})"):
            load_policies(tmp_path / "model.zip", stochastic=True)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    make_agent("tqc", tmp_path)
    monkeypatch.setitem(sys.modules, "sb3_contrib.tqc.policies", None)
    with pytest.raises(InputError, match="'contrib' extra"):
        load_policies(tmp_path)


def test_loading_runs_no_code(checkpoint, tmp_path):
    marker = tmp_path / "marker"
    payload = pickle.dumps(Touch(marker))
    field = {":serialized:": base64.b64encode(payload).decode()}
    policy_class = field | {"__module__": "stable_baselines3.common.policies"}
    edited = edit_zip(checkpoint, tmp_path / "a.zip", policy_class=policy_class, lr_schedule=field)
    assert load_policies(edited)[0].step == 8192

    weights = io.BytesIO()
    torch.save(Touch(marker), weights)
    (tmp_path / "stats.pkl").write_bytes(payload)
    for entry in (
        edit_zip(checkpoint, tmp_path / "b.zip", {"policy.pth": weights.getvalue()}),
        edit_zip(checkpoint, tmp_path / "c.zip", _last_obs=field, buffer_size=1),
        {"path": checkpoint, "normalizer": tmp_path / "stats.pkl"},
    ):
        with pytest.raises(InputError):
            load_policies(entry)
    assert not marker.exists()


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_cut_checkpoint_is_named(checkpoint, tmp_path, share):
    content = checkpoint.read_bytes()
    (tmp_path / "cut.zip").write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=r"cut\.zip: cannot be read"):
        load_policies(tmp_path)


def test_nan_weights_are_named(checkpoint, tmp_path):
    weights, stream = load_policies(checkpoint)[0].policy.agent.state_dict(), io.BytesIO()
    weights["action_net.bias"][0] = torch.nan
    torch.save(weights, stream)
    with pytest.raises(InputError, match=r"action_net\.bias' are NaN"):
        load_policies(edit_zip(checkpoint, tmp_path / "a.zip", {"policy.pth": stream.getvalue()}))


@pytest.mark.parametrize(
    ("name", "part"), [("sac", ""), ("sac", "actor"), ("td3", "actor"), ("ppo-box", ""), ("dqn", "q_net")]
)
def test_a_bare_policy_module_acts_as_predict(name, part, tmp_path):
    model, env, observations = make_agent(name, tmp_path)
    (target,) = load_policies(model.policy.get_submodule(part))
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(
        target.sample(torch.tensor(observations), env.action_space), expected, atol=1e-5
    )
    assert all(weight.requires_grad for weight in model.policy.parameters())


def test_a_live_policy_of_the_users_own_class():
    class Reversed(ActorCriticPolicy):
        def _get_action_dist_from_latent(self, latent):
            return super()._get_action_dist_from_latent(-latent)

    model, seen = PPO(Reversed, CONTINUOUS, seed=0), torch.randn(9, 3)
    found = load_policies(model)[0].sample(seen, model.action_space)
    np.testing.assert_allclose(found, model.predict(seen.numpy(), deterministic=True)[0], atol=1e-7)
