"""Observation statistics: Stable-Baselines3's VecNormalize, or a plain file of a mean and a variance."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_ope.data import inert_pickle
from torch_ope.data.arrays import open_npz
from torch_ope.errors import InputError, reading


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

    @classmethod
    def dividing(cls, divisor: float) -> Normalizer:
        return cls(0.0, divisor**2, 0.0, np.inf, 0).float()

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations - self.mean) / self.std).clamp(-self.clip, self.clip).float()


class DictNormalizer(nn.Module):
    """A `Normalizer` for some of a Dict's keys."""

    def __init__(self, parts: dict[str, Normalizer]) -> None:
        super().__init__()
        self.parts, self.registered = parts, nn.ModuleList(parts.values())
        self.count = next(iter(parts.values())).count

    def forward(self, observations: dict[str, Tensor]) -> dict[str, Tensor]:
        return observations | {key: part(observations[key]) for key, part in self.parts.items()}


Statistics = Normalizer | DictNormalizer


def normalizers(statistics: nn.Module | None) -> dict[str, Normalizer]:
    """The normaliser of each part of an observation, by key. That is '' for an observation with no parts."""
    if isinstance(statistics, DictNormalizer):
        return statistics.parts
    return {"": statistics} if isinstance(statistics, Normalizer) else {}


def _normalizer(running: Any, epsilon: Any, clip: Any, source: object) -> Normalizer:
    values = running["mean"], running["var"], epsilon, clip, running.get("count", 0)
    mean, var, epsilon, clip, count = map(inert_pickle.numbers, values)
    if mean.shape != var.shape or not (np.isfinite(mean + var).all() and (var + epsilon > 0).all()):
        raise InputError(source, "its statistics are NaN or invalid", "Use an earlier checkpoint")
    return Normalizer(mean, var, epsilon, clip, count)


def from_state(state: dict[str, Any], attributes: Callable[[Any], Any], source: object) -> Statistics | None:
    """The statistics in a VecNormalize's attributes; None if it normalised rewards alone."""
    if not state["norm_obs"] or state["obs_rms"] == {}:
        return None
    running, more = state["obs_rms"], (state["epsilon"], state["clip_obs"], source)
    if isinstance(running, dict):
        return DictNormalizer({key: _normalizer(attributes(part), *more) for key, part in running.items()})
    return _normalizer(attributes(running), *more)


def load_normalizer(path: Path | None) -> Statistics | None:
    """The statistics in a file; None with no file, or if it normalised rewards alone."""
    if path is None:
        return None
    with reading(path, "a VecNormalize file"):
        if path.suffix.lower() == ".npz":
            with open_npz(path) as arrays:
                return _normalizer(arrays, arrays.get("epsilon", 1e-8), arrays.get("clip", 10.0), path)
        state = getattr(inert_pickle.loads(path.read_bytes()), "state", None)
        if not isinstance(state, dict) or "norm_obs" not in state:
            raise InputError(path, "it holds no VecNormalize", "Give the file that VecNormalize.save wrote")
        return from_state(state, lambda record: record.state, path)
