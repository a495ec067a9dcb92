"""d3rlpy's FQE with its defaults, run by another interpreter: d3rlpy pins an old Gymnasium."""

import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from peers.tensors import LogTensors
from torch_ope import Transitions
from torch_ope.policies.target import Target


class _Acting(nn.Module):
    """The policy's deterministic action, from the standardised observations that d3rlpy trains on."""

    def __init__(self, data: LogTensors, target: Target) -> None:
        super().__init__()
        self.data, self.target, self.policy = data, target, target.policy

    def forward(self, standardised: Tensor) -> Tensor:
        observations, space = standardised * self.data.std + self.data.mean, self.data.space
        if isinstance(space, Discrete):
            return self.target.probabilities(observations, space).argmax(1)
        return self.target.draws(observations, space, 1)[0]


def d3rlpy_fqe(
    log: Transitions, target: Target, gamma: float, python: Path, steps: int = 100_000
) -> tuple[float, float]:
    """The estimate, and the seconds that fitting took."""
    data = LogTensors(log)
    observations, starts = ((rows - data.mean) / data.std for rows in (data.observations, data.starts))
    acting = _Acting(data, target)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        # The trace fixes the batch's size, at d3rlpy's default.
        traced = torch.jit.trace(acting, observations[:100])
        torch.testing.assert_close(traced(observations[-100:]), acting(observations[-100:]))
        traced.save(f"{folder}/policy.pt")
        np.savez(
            f"{folder}/log.npz",
            observations=observations,
            actions=log.actions.reshape(len(log), -1),
            rewards=data.rewards[:, None],
            terminals=log.terminated,
            timeouts=log.truncated & ~log.terminated,
            starts=starts,
            start_actions=acting(starts),
        )
        worker = Path(__file__).with_name("d3rlpy_worker.py")
        command = [str(python), "-P", str(worker), str(gamma), str(steps), str(torch.get_num_threads())]
        printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    value, seconds = map(float, printed.split()[-2:])
    return value, seconds
