"""The readable contents of a Stable-Baselines3 zip. The classes pickled in it are never built."""

import base64
import io
import json
import pickle
import re
import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from gymnasium.spaces import Dict
from torch import Tensor

from torch_ope.data import inert_pickle
from torch_ope.errors import InputError
from torch_ope.observations import Array
from torch_ope.policies.factories import importable
from torch_ope.policies.formats.sb3.normalizer_search import LastStep
from torch_ope.policies.formats.weights import checked, safe_load
from torch_ope.spaces import box


def class_path(text: object) -> str:
    """'torch.nn.ReLU' from "<class 'torch.nn.ReLU'>"."""
    match = re.fullmatch(r"<class '(.+)'>", str(text))
    return match[1] if match else str(text)


def _unpickled(field: dict[str, Any]) -> Any:
    return inert_pickle.loads(base64.b64decode(field[":serialized:"]))


def _parts(field: dict[str, Any] | None) -> dict[str, Array]:
    """A saved batch of observations, by key. One that has no parts has the key ''."""
    if field is None:
        return {}
    saved = _unpickled(field)
    return {key: inert_pickle.numbers(part) for key, part in (dict(saved.items()) or {"": saved}).items()}


@dataclass(frozen=True, eq=False)
class Archive:
    """The contents of a checkpoint: `data` is the zip's JSON, and `weights` the policy's state dict.

    `classes` are policy options that came from the user or from a trusted file, in place of the saved names.
    """

    source: str
    data: dict[str, Any]
    weights: dict[str, Tensor]
    classes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Archive:
        source = str(path)
        with zipfile.ZipFile(path) as archive:
            if not {"data", "policy.pth"} <= set(archive.namelist()):
                cause = "it lacks 'data' or 'policy.pth', so it is not a Stable-Baselines3 checkpoint"
                raise InputError(source, cause, "Give the zip that model.save wrote")
            data = json.loads(archive.read("data"))
            stream = io.BytesIO(archive.read("policy.pth"))
        weights = safe_load(stream, source, "'policy.pth'", "Save the model again with model.save")
        return cls(source, data, checked(weights, source))

    @property
    def options(self) -> dict[str, Any]:
        """The readable `policy_kwargs`."""
        return self.data.get("policy_kwargs") or {}

    @property
    def has_own_classes(self) -> bool:
        named = (
            class_path(self.options.get(key, "torch."))
            for key in ("features_extractor_class", "activation_fn")
        )
        return not all(name.startswith(("torch.", "stable_baselines3.")) for name in named)

    def unpickled_options(self) -> dict[str, Any]:
        """The `policy_kwargs` with their classes. This runs the file's code."""
        with importable(Path()):
            return pickle.loads(base64.b64decode(self.options[":serialized:"]))

    @property
    def family(self) -> str:
        """The module of the policy's class."""
        return str(self.data["policy_class"].get("__module__"))

    @property
    def joins_goal(self) -> bool:
        """Whether it is from release 1.0's HER class, which joined observation and goal in one Box."""
        return "goal_selection_strategy" in self.data

    # The readable bounds of a space are rounded, and cut short where they are many.
    @cached_property
    def observation_space(self) -> Any:
        if self.joins_goal:
            return Dict({key: box(part.shape[1:], self.source) for key, part in self.last_step.seen.items()})
        return inert_pickle.space(_unpickled(self.data["observation_space"]), self.source)

    @cached_property
    def action_space(self) -> Any:
        return inert_pickle.space(_unpickled(self.data["action_space"]), self.source)

    @cached_property
    def last_step(self) -> LastStep:
        data = self.data
        seen, original = (_parts(data.get(key)) for key in ("_last_obs", "_last_original_obs"))
        number, envs = int(data.get("num_timesteps", 0)), int(data.get("n_envs", 1))
        return LastStep(number, envs, "buffer_size" in data, seen, original)
