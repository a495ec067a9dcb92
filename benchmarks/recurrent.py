"""Estimates of RecurrentPPO's checkpoints against Monte Carlo values, on tasks that need memory.

Each log comes from the run's own checkpoints, with random actions mixed in. Runs are kept in --runs.
"""

import argparse
from pathlib import Path
from typing import Any

import memory_tasks  # noqa: F401
import numpy as np
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import torch_ope

CHECKPOINTS, ENVS = 6, 16
# Each task's training steps, the size of its agents' LSTM, and the rows of its log.
TASKS = {"Cue-v0": (12_288, 256, 20_000), "CartPoleNoVelocity-v0": (9_216, 64, 30_000)}


def train(task: str, folder: Path) -> None:
    steps, size, _ = TASKS[task]
    env = VecNormalize(make_vec_env(task, ENVS, seed=0))
    options: dict[str, Any] = {"n_steps": 32, "batch_size": 256, "n_epochs": 6, "learning_rate": 1e-3}
    network = {"lstm_hidden_size": size, "net_arch": [64]}
    model = RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, seed=0, device="cpu", **options)
    model.learn(steps, CheckpointCallback(steps // (CHECKPOINTS * ENVS), str(folder), save_vecnormalize=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/recurrent"))
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--effort", default="default")
    given = parser.parse_args()
    for task in given.tasks:
        if not (run := given.runs / task).exists():
            train(task, run)
        for seed in range(given.seeds):
            log = torch_ope.collect(task, run, TASKS[task][2], epsilon=0.3, seed=seed)
            results = torch_ope.evaluate(log, run, gamma=0.98, rollouts=400, seed=seed, effort=given.effort)
            truths = np.array([each.truth.value for each in results if each.truth])
            values = np.array([np.nan if each.value is None else each.value for each in results])
            errors = np.abs(values - truths) / np.ptp(truths)
            print(f"{task}, seed {seed}: error {errors.mean():.3f} of the spread, at most {errors.max():.3f}")
            for each, value, truth in zip(results, values, truths, strict=True):
                print(f"  {each.step:>7,}  {value:8.2f}  true {truth:8.2f}  {each.trust}")


if __name__ == "__main__":
    main()
