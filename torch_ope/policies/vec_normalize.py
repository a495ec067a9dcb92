"""Stable-Baselines3's VecNormalize statistics."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_ope.errors import InputError, reading
from torch_ope.policies import inert_pickle


class Normalizer(nn.Module):
    """clip((x − mean) / √(var + ε), ±clip). `count` is the number of observations behind the statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any, var: Any, epsilon: Any, clip: Any, count: Any) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(np.array(mean, np.float64)))
        self.register_buffer("std", torch.tensor(np.sqrt(np.array(var, np.float64) + epsilon)))
        self.clip = float(clip)
        self.count = float(count)

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations - self.mean) / self.std).clamp(-self.clip, self.clip).float()


def one_set_of_statistics(running: Any, source: object) -> Any:
    """A VecNormalize's `obs_rms`, unless it has one for each key of a Dict."""
    if isinstance(running, dict):
        cause = "it normalises Dict observations, which is not supported"
        raise InputError(source, cause, "Normalise inside an nn.Module, and pass that from Python")
    return running


def load_normalizer(path: Path) -> Normalizer | None:
    """The statistics in a VecNormalize pickle; None if it normalised rewards alone."""
    with reading(path, "a VecNormalize file"):
        state = getattr(inert_pickle.loads(path.read_bytes()), "state", None)
        if not isinstance(state, dict) or "norm_obs" not in state:
            raise InputError(path, "it holds no VecNormalize", "Give the file that VecNormalize.save wrote")
        if not state["norm_obs"]:
            return None
        running = one_set_of_statistics(state["obs_rms"], path).state
        values = running["mean"], running["var"], state["epsilon"], state["clip_obs"], running["count"]
        mean, var, epsilon, clip, count = map(inert_pickle.numbers, values)
        if mean.shape != var.shape or not (np.isfinite(mean + var).all() and (var + epsilon > 0).all()):
            raise InputError(path, "its statistics are NaN or invalid", "Use an earlier checkpoint")
        return Normalizer(mean, var, epsilon, clip, count)
