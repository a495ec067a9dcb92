"""Watching a folder, the callback and the monitor."""

import random
import shutil
import threading
import time
from contextlib import contextmanager
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from helpers import linear_system_log, linear_system_value, points
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import torch_ope
from torch_ope import InputError
from torch_ope.cli.main import main
from torch_ope.demo import ENV, RUN
from torch_ope.engine.cache import Cache
from torch_ope.jobs import watching
from torch_ope.jobs.job import Job
from torch_ope.policies import new_checkpoints

OPTIONS = {"features": "actor", "stochastic": True}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(watching, "_POLL", 0.01)
    monkeypatch.setattr(new_checkpoints, "_SETTLED", 0.03)
    monkeypatch.setattr(new_checkpoints, "_PATIENCE", 0.05)


def saved(step):
    return RUN / f"rl_model_{step}_steps.zip"


def copied(folder, *steps):
    folder.mkdir(exist_ok=True)
    for step in steps:
        shutil.copy(saved(step), folder)


def watched(log, folder, **options):
    return list(torch_ope.watch(log, folder / "run", out=folder / "out", idle=0, **OPTIONS | options))[-1]


def steps(folder):
    return [step for step, _ in points(folder / "out", "ope/value")]


def test_a_restart_adds_only_the_new_points(cartpole_log, tmp_path):
    copied(tmp_path / "run", 2048, 4096)
    first = watched(cartpole_log, tmp_path)
    assert watched(cartpole_log, tmp_path) == first and steps(tmp_path) == [2048, 4096]
    (tmp_path / "run" / saved(2048).name).unlink()
    copied(tmp_path / "run", 10240, 6144)
    shutil.copy(saved(10240), tmp_path / "run" / "zfinal.zip")
    results = watched(cartpole_log, tmp_path)
    whole = torch_ope.evaluate(cartpole_log, map(saved, (2048, 4096, 6144, 10240, 10240)), **OPTIONS)
    np.testing.assert_allclose(results.covariance, whole.covariance)
    drawn = [(policy.step, policy.value) for policy in whole][:4]
    np.testing.assert_allclose(points(tmp_path / "out", "ope/value"), drawn, rtol=1e-6)
    assert torch_ope.load_results(tmp_path / "out") == results
    assert len(watched(cartpole_log, tmp_path, gamma=0.9)) == 4 and steps(tmp_path) == [4096, 6144, 10240]


def test_a_late_checkpoint_leaves_the_points_in_the_order_of_their_steps(cartpole_log, tmp_path):
    copied(tmp_path / "run", 2048, 6144, 8192)
    watched(cartpole_log, tmp_path)
    first = min((tmp_path / "out").glob("*tfevents*"))
    copied(tmp_path / "run", 4096)
    watched(cartpole_log, tmp_path)
    assert steps(tmp_path) == [2048, 4096, 6144, 8192] and first.exists()


def test_it_starts_afresh_if_its_results_were_replaced(cartpole_log, tmp_path):
    copied(tmp_path / "run", 2048, 4096)
    first = watched(cartpole_log, tmp_path)
    torch_ope.evaluate(cartpole_log, saved(6144), out=tmp_path / "out", **OPTIONS)
    assert watched(cartpole_log, tmp_path) == first and steps(tmp_path) == [2048, 4096]
    (tmp_path / "out" / "results.json").unlink()
    assert watched(cartpole_log, tmp_path) == first and steps(tmp_path) == [2048, 4096]


def test_an_interrupt_between_the_writes_leaves_no_duplicate(cartpole_log, tmp_path, monkeypatch):
    copied(tmp_path / "run", 2048, 4096)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Cache, "put", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        watched(cartpole_log, tmp_path)
    assert len(watched(cartpole_log, tmp_path)) == 2 and steps(tmp_path) == [2048, 4096]


def test_it_waits_for_the_folder_and_for_a_half_written_file(cartpole_log, tmp_path):
    said, content = [], saved(2048).read_bytes()

    def until(count):
        deadline = time.monotonic() + 60
        while len(said) < count and time.monotonic() < deadline:
            time.sleep(0.01)

    def write():
        until(1)
        (tmp_path / "run").mkdir()
        with (tmp_path / "run" / saved(2048).name).open("wb", buffering=0) as file:
            file.write(content[:5000])
            until(2)
            file.write(content[5000:])

    (writer := threading.Thread(target=write)).start()
    watch = torch_ope.watch(
        cartpole_log, tmp_path / "run", out=tmp_path / "out", idle=60, say=said.append, **OPTIONS
    )
    assert next(watch)[0].value == torch_ope.evaluate(cartpole_log, saved(2048), **OPTIONS)[0].value
    writer.join()
    assert said[0].startswith("Waiting for checkpoints") and saved(2048).name in said[1]


def test_a_file_that_is_saved_over_adds_a_point_each_time(cartpole_log, tmp_path):
    (tmp_path / "run").mkdir()
    for step in (2048, 4096):
        shutil.copy(saved(step), tmp_path / "run" / "latest.zip")
        results = watched(cartpole_log, tmp_path)
    assert steps(tmp_path) == [2048, 4096] and len({policy.name for policy in results}) == 2


def test_a_bad_checkpoint_fails_last_and_spares_the_others(cartpole_log, tmp_path, capsys):
    copied(tmp_path / "run", 2048, 6144)
    PPO("MlpPolicy", "Acrobot-v1").save(tmp_path / "run" / "rl_model_4096_steps.zip")
    command = ["evaluate", "--data", str(cartpole_log), "--watch", str(tmp_path / "run"), "--idle", "0"]
    command += ["--features", "actor", "--stochastic"]
    assert main(command) == 2 and "Give --out" in capsys.readouterr().err
    assert main([*command, "--out", str(tmp_path / "out")]) == 2
    assert "rl_model_4096_steps.zip: it does not match" in capsys.readouterr().err
    assert steps(tmp_path) == [2048, 6144]
    (tmp_path / "run" / "rl_model_4096_steps.zip").unlink()
    assert main([*command, "--out", str(tmp_path / "out")]) == 0 and "Pick:" in capsys.readouterr().out


def test_features_are_trained_when_the_count_doubles(cartpole_log, tmp_path, monkeypatch, brief_training):
    trained, train = [], Job.train
    monkeypatch.setattr(Job, "train", lambda *given: trained.append(step) or train(*given))
    for step in (2048, 4096, 6144):
        copied(tmp_path / "run", step)
        results = watched(cartpole_log, tmp_path, features="auto")
    assert trained == [2048, 4096] and len(list(tmp_path.glob("out/cache/networks/*"))) == 1
    assert results[0].value < results[2].value


class Restless(gymnasium.Wrapper):
    """Draws on the global generators, as home-made environments do."""

    def step(self, action):
        random.random(), np.random.rand(), torch.rand(1)
        return super().step(action)


gymnasium.register("Restless-v0", lambda: Restless(gymnasium.make(ENV)))


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_callback_leaves_a_seeded_run_as_it_was(algorithm, tmp_path, brief_training):
    log = torch_ope.collect("Restless-v0", RUN, 4000, stochastic=True)

    def learn(watched):
        env = VecNormalize(make_vec_env("Restless-v0", 2, seed=0))
        more = {"n_steps": 64} if algorithm is PPO else {"learning_starts": 32}
        model = algorithm("MlpPolicy", env, seed=0, tensorboard_log=str(tmp_path / str(watched)), **more)
        features = "learned" if algorithm is PPO else "agent"
        callback = torch_ope.EstimateCallback(log, 256, features=features, rollouts=2) if watched else None
        model.learn(640, callback, tb_log_name="run")
        return model, callback, (env.obs_rms.mean.tolist(), random.random(), np.random.rand(), torch.rand(1))

    (plain, _, before), (model, callback, after) = learn(False), learn(True)
    torch.testing.assert_close(model.policy.state_dict(), plain.policy.state_dict(), rtol=0, atol=0)
    assert before == after and model.policy.training == plain.policy.training
    assert [policy.step for policy in callback.results] == [256, 512, 640]
    wanted = [(policy.step, policy.truth.value) for policy in callback.results]
    np.testing.assert_allclose(points(tmp_path / "True" / "run_1", "ope/truth"), wanted, rtol=1e-6)


def test_the_callback_refuses_another_tasks_log_at_once(cartpole_log):
    model = PPO("MlpPolicy", "Acrobot-v1")
    with pytest.raises(InputError, match="does not match"):
        model.learn(10_000, torch_ope.EstimateCallback(cartpole_log))
    assert model.num_timesteps == 0


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def precisions():
    matmuls = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    return torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), [m.fp32_precision for m in matmuls]


@pytest.mark.parametrize(
    "callers",
    [
        partial(torch.autocast, "cpu", torch.bfloat16),
        partial(setting, torch.set_default_dtype, torch.float64, torch.float32),
        partial(setting, torch.set_float32_matmul_precision, "medium", "highest"),
        partial(setting, partial(setattr, torch.backends.mkldnn.matmul, "fp32_precision"), "bf16", "none"),
    ],
)
def test_the_callers_precision_changes_no_estimate_and_stays(
    callers, cartpole_log, checkpoint, brief_training
):
    def estimates():
        frozen = torch_ope.evaluate(cartpole_log, checkpoint, features="agent")[0]
        return frozen, torch_ope.Monitor(cartpole_log).evaluate(checkpoint, 1)

    usual = estimates()
    with callers():
        before = precisions()
        assert estimates() == usual and precisions() == before


def test_a_monitor_leaves_any_loop_as_it_was(tmp_path, brief_training):
    log = linear_system_log(episodes=2000)

    def learn(writer):
        torch.manual_seed(0)
        policy = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1), nn.Tanh())
        optimizer = torch.optim.Adam(policy.parameters(), 0.02)
        monitor = writer and torch_ope.Monitor(log, writer, gamma=0.9)
        for step in range(1, 301):
            optimizer.zero_grad()
            (policy(torch.randn(64, 1)) - 0.5).square().mean().backward()
            if monitor and step % 100 == 0:
                monitor.evaluate(policy, step)
            optimizer.step()
        return policy, monitor

    with SummaryWriter(str(tmp_path)) as writer:
        (plain, _), (policy, monitor) = learn(None), learn(writer)
    torch.testing.assert_close(policy.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in policy.modules())
    assert [step for step, _ in points(tmp_path, "ope/upper")] == [100, 200, 300]
    assert monitor.results["step 300"].value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.1)
