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
from typing import IO, Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor

from torch_ope.data import inert_pickle
from torch_ope.errors import InputError
from torch_ope.policies.factories import importable
from torch_ope.policies.weights import checked, members, safe_load
from torch_ope.spaces import box


def class_path(text: object) -> str:
    """'torch.nn.ReLU' from "<class 'torch.nn.ReLU'>"."""
    match = re.fullmatch(r"<class '(.+)'>", str(text))
    return match[1] if match else str(text)


def _space(fields: dict[str, Any], source: str, *, needs_bounds: bool) -> Any:
    kind = class_path(fields[":type:"]).rpartition(".")[2]
    if kind == "Discrete":
        return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
    if kind != "Box":
        # These have no readable fields.
        return inert_pickle.space(inert_pickle.loads(base64.b64decode(fields[":serialized:"])), source)
    shape = tuple(fields.get("_shape") or fields["shape"])
    dtype = np.dtype(fields["dtype"])
    if not needs_bounds and "..." in fields["low"]:
        return box(shape, source, dtype)
    low, high = (
        np.array(re.sub(r"[\[\]]", " ", fields[key]).split(), np.float64).astype(dtype).reshape(shape)
        for key in ("low", "high")
    )
    return Box(low, high, dtype=dtype.type)


@dataclass(frozen=True, eq=False)
class Archive:
    """`data` is the zip's JSON, and `weights` the policy's state dict.

    `classes` are policy options that came from the user or from a trusted file, in place of the saved names.
    """

    source: str
    data: dict[str, Any]
    weights: dict[str, Tensor]
    classes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, file: IO[bytes], source: str) -> Archive:
        names = members(file, source)
        with zipfile.ZipFile(file) as archive:
            if not {"data", "policy.pth"} <= set(names):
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
        """This runs the file's code."""
        with importable(Path()):
            return pickle.loads(base64.b64decode(self.options[":serialized:"]))

    @property
    def family(self) -> str:
        """The module of the policy's class."""
        return str(self.data["policy_class"].get("__module__"))

    @property
    def step(self) -> int:
        return int(self.data.get("num_timesteps", 0))

    @cached_property
    def observation_space(self) -> Any:
        return _space(self.data["observation_space"], self.source, needs_bounds=False)

    @cached_property
    def action_space(self) -> Any:
        return _space(self.data["action_space"], self.source, needs_bounds=True)

    @property
    def used_vec_normalize(self) -> bool | None:
        """Whether training ran inside VecNormalize; None where the zip does not tell."""
        last = self.data.get("_last_obs")
        if last is None:
            return None
        if "buffer_size" not in self.data:
            # On-policy algorithms keep an original observation only under VecNormalize.
            return self.data.get("_last_original_obs") is not None
        space = self.observation_space
        if not isinstance(space, Box):
            return None if isinstance(space, Dict) else False
        seen = inert_pickle.numbers(inert_pickle.loads(base64.b64decode(last[":serialized:"])))
        # The network's last input betrays VecNormalize if it is outside the space, or was cast to float32.
        recast = space.dtype == np.float64 and seen.dtype == np.float32
        slack = 1e-3 * (space.high.astype(float) - space.low)
        return True if recast or ((seen < space.low - slack) | (seen > space.high + slack)).any() else None
