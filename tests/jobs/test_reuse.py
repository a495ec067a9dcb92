"""Work that is done once: cached estimates, shared forward passes and replayed training steps."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import gymnasium
import pytest
import torch
from helpers import constant, linear_system_log
from stable_baselines3 import DQN, PPO, SAC, TD3
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ope
from torch_ope.demo import RUN
from torch_ope.engine import pipeline, training
from torch_ope.modules import seeded
from torch_ope.policies.stacked import StackedPolicies
from torch_ope.training import loop, stepping

pytestmark = pytest.mark.usefixtures("brief_training")
CPU = torch.device("cpu")


@pytest.fixture
def fitted(monkeypatch):
    """The names of the policies that were fitted."""
    names, estimate = [], pipeline.estimate

    def noting(targets, *more):
        names.extend(target.name for target in targets)
        return estimate(targets, *more)

    monkeypatch.setattr(pipeline, "estimate", noting)
    return names


@pytest.mark.parametrize("features", ["agent", "learned"])
def test_one_more_checkpoint_costs_only_its_own_part(features, cartpole_log, tmp_path, fitted):
    files = sorted(RUN.iterdir())[:3]
    if features == "learned":
        features = torch_ope.train(cartpole_log, files, stochastic=True)
    job = {"features": features, "stochastic": True, "rollouts": 2}
    torch_ope.evaluate(cartpole_log, files[:2], out=tmp_path, **job)
    fitted.clear()
    found = torch_ope.evaluate(cartpole_log, files, out=tmp_path, **job)
    assert fitted == [f"{files[2].stem} stochastic"]
    fresh = torch_ope.evaluate(cartpole_log, files, **job)
    for ours, theirs in zip(found, fresh, strict=True):
        assert (ours.name, ours.truth, ours.trust) == (theirs.name, theirs.truth, theirs.trust)
        assert ours.interval == pytest.approx(theirs.interval, rel=1e-3)
    torch.testing.assert_close(found.covariance, fresh.covariance, rtol=0.05, atol=0.01)


def test_estimates_on_a_users_own_encoder_are_never_cached(cartpole_log, checkpoint, tmp_path, fitted):
    features = torch_ope.train(cartpole_log, checkpoint, encoder=torch.nn.Linear(4, 8), imagine=False)
    for _ in range(2):
        torch_ope.evaluate(cartpole_log, checkpoint, features=features, out=tmp_path)
    assert len(fitted) == 2


def test_nothing_stale_or_damaged_is_read_from_the_cache(cartpole_log, tmp_path, fitted):
    log, file, files = torch_ope.load_log(cartpole_log), tmp_path / "model.zip", sorted(RUN.iterdir())
    shutil.copy(files[0], file)
    job = {"data": log, "policies": file, "features": "agent", "out": tmp_path / "out"}
    changes = [{}, {"gamma": 0.9}, {"epsilon": 0.1}, {"data": replace(log, rewards=2 * log.rewards)}]
    changes += [
        {"features": "agent:mlp_extractor.policy_net"},
        {"policies": {"path": file, "stochastic": True}},
    ]
    for count, change in enumerate(changes, 1):
        job |= change
        torch_ope.evaluate(**job)
        assert len(fitted) == count
    shutil.copy(files[1], file)
    expected = torch_ope.evaluate(**job)
    assert torch_ope.evaluate(**job) == expected and len(fitted) == len(changes) + 1
    for entry in (tmp_path / "out" / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert torch_ope.evaluate(**job) == expected and len(fitted) == len(changes) + 2


def test_a_users_own_code_is_never_cached(tmp_path):
    log = linear_system_log()
    values = {
        torch_ope.evaluate(log, constant(a), features=lambda s: s, out=tmp_path)[0].value for a in (0.1, 0.2)
    }
    assert len(values) == 2 and not (tmp_path / "cache").exists()


def test_two_hundred_checkpoints_in_one_call(cartpole_log, checkpoint):
    policies = [{"path": checkpoint, "epsilon": 0.2 + k / 250} for k in range(200)]
    log = torch_ope.load_log(cartpole_log).only(slice(3000), "")
    results = torch_ope.evaluate(log, policies, features=lambda s: s, gamma=0.9)
    assert len(results) == 200 and sum(policy.p_best or 0 for policy in results) == pytest.approx(1)
    assert results[150].value == pytest.approx(
        torch_ope.evaluate(log, policies[150], features=lambda s: s, gamma=0.9)[0].value
    )


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [(PPO, "CartPole-v1"), (DQN, "CartPole-v1"), *((a, "Pendulum-v1") for a in (PPO, SAC, TD3))],
)
def test_checkpoints_in_one_forward_pass_act_as_each_does_alone(algorithm, env):
    models = [
        algorithm("MlpPolicy", env, seed=seed, policy_kwargs={"net_arch": [w]})
        for seed, w in enumerate((8, 8, 9, 8))
    ]
    targets, env = torch_ope.load_policies(models, stochastic=True), gymnasium.make(env)
    observations = torch.randn(600, *env.observation_space.shape)
    team = StackedPolicies(targets, observations, stack=True)
    assert [len(stack.targets) for stack in team._stacks] == [3]
    for target, output in zip(targets, team.outputs(observations), strict=True):
        choices = []
        for known in (output, None):
            with seeded(0, CPU):
                choices.append(target.choice(observations, env.action_space, 2, known))
        torch.testing.assert_close(*choices, atol=1e-4, rtol=0)


def test_a_recorded_training_step_gives_the_same_network(monkeypatch):
    """A trace, like a CUDA graph, freezes every Python value and tensor address, and reads no tensor."""
    # As on a GPU, one network trains at a time.
    monkeypatch.setattr(training, "paired", lambda *_: nullcontext())
    log, policy, optimizers, graphs = linear_system_log(100), constant(0.5), [], []
    expected = torch_ope.train(log, policy).weights

    class Noted(loop.WhitenedAdam):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            optimizers.append([*arguments[0], *self.buffers()])

    def traced(work):
        before = [tensor.clone() for tensor in optimizers[-1]]
        graphs.append(make_fx(work)())
        for tensor, old in zip(optimizers[-1], before, strict=True):
            tensor.data.copy_(old)
        return torch.no_grad()(graphs[-1])

    monkeypatch.setattr(loop, "WhitenedAdam", Noted)
    monkeypatch.setattr(loop, "can_record", lambda device: True)
    monkeypatch.setattr(stepping, "recorded", traced)
    torch.testing.assert_close(torch_ope.train(log, policy).weights, expected, rtol=0, atol=0)
    assert len(graphs) == 6
