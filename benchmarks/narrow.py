"""Logs from one behaviour, and candidates that never acted in them: the protocol of DOPE (Fu et al., 2021).

The policies are those of github.com/google-research/deep_ope (Apache-2.0). docs/benchmarks.md gives the
layout of their folder.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tasks import BaseTask, Places, Policies
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, TanhTransform, TransformedDistribution

from torch_ope.linear.horizon import Horizon


class Actor(nn.Module):
    """Two ReLU layers and a squashed Gaussian, which has no spread unless the file holds one."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.weights = nn.ParameterDict({name: torch.tensor(x).float() for name, x in np.load(path).items()})

    def _layer(self, name: str, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weights[f"w{name}"], self.weights[f"b{name}"])

    def hidden(self, observations: Tensor) -> Tensor:
        return self._layer("1", self._layer("0", observations).relu()).relu()

    def forward(self, observations: Tensor) -> Tensor | Distribution:
        return self._layer("_mean", self.hidden(observations)).tanh()


class Sampler(Actor):
    def forward(self, observations: Tensor) -> Distribution:
        hidden = self.hidden(observations)
        gaussian = Normal(self._layer("_mean", hidden), self._layer("_log_std", hidden).exp())
        return TransformedDistribution(gaussian, [TanhTransform()])


@dataclass(frozen=True)
class Task(BaseTask):
    """The log is sampled from the `robot`'s policies with these numbers."""

    name: str
    env: str
    robot: str
    behaviours: tuple[int, ...]
    candidates: str
    rollouts = 40
    discounted = Horizon(None, 0.995)

    def policies(self, places: Places) -> Policies:
        files = sorted((places.dope / self.candidates).glob("*.npz"))
        if not files:
            raise SystemExit(f"error: {places.dope / self.candidates}: no policies here. Give --dope.")
        return [{"policy": Actor(file), "name": file.stem} for file in files]

    def behaviour(self, places: Places) -> Policies:
        files = (places.dope / self.robot / f"policy{number:02}.npz" for number in self.behaviours)
        return [{"policy": Sampler(file), "name": file.stem, "stochastic": True} for file in files]


_ROBOTS = {"hopper": "Hopper-v4", "walker": "Walker2d-v4", "halfcheetah": "HalfCheetah-v4"}
_LOGS = {"medium": (5,), "replay": (0, 1, 2, 3, 4, 5), "expert": (10,)}
DOPE = (
    Task("hopper-learners", "Hopper-v4", "hopper", _LOGS["medium"], "hopper-learners"),
    *(
        Task(f"{robot}-{log}", env, robot, behaviours, robot)
        for log, behaviours in _LOGS.items()
        for robot, env in _ROBOTS.items()
    ),
)
QUICK = DOPE[:4]
