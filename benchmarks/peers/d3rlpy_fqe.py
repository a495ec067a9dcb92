"""d3rlpy's FQE with its defaults, run by another interpreter: d3rlpy pins an old Gymnasium."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from peers.tensors import LogTensors
from torch_ope import Transitions
from torch_ope.policies.target import Target
from torch_ope.spaces import Space


def _actions(target: Target, observations: Tensor, space: Space) -> Tensor:
    if isinstance(space, Discrete):
        return target.probabilities(observations, space).argmax(1)
    return target.draws(observations, space, 1)[0]


def d3rlpy_fqe(
    log: Transitions, target: Target, gamma: float, python: Path, steps: int = 100_000
) -> tuple[float, float]:
    """The estimate, and the seconds that fitting took."""
    data = LogTensors(log)
    observations, starts = ((rows - data.mean) / data.std for rows in (data.observations, data.starts))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            f"{folder}/log.npz",
            observations=observations,
            actions=log.actions.reshape(len(log), -1),
            rewards=data.rewards[:, None],
            terminals=log.terminated,
            timeouts=log.truncated & ~log.terminated,
            starts=starts,
            policy_actions=_actions(target, data.observations, data.space),
            start_actions=_actions(target, data.starts, data.space),
        )
        worker = Path(__file__).with_name("d3rlpy_worker.py")
        command = [str(python), "-P", str(worker), str(gamma), str(steps), str(torch.get_num_threads())]
        printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    value, seconds = map(float, printed.split()[-2:])
    return value, seconds
