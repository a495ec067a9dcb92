"""The readable contents of a Stable-Baselines3 zip. The classes pickled in it are never built."""

import base64
import io
import json
import re
import zipfile
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.policies import inert_pickle
from torch_ope.spaces import ObservationSpace, Space, Spaces, supported


def class_path(text: object) -> str:
    """'torch.nn.ReLU' from "<class 'torch.nn.ReLU'>"."""
    match = re.fullmatch(r"<class '(.+)'>", str(text))
    return match[1] if match else str(text)


def _space(fields: dict[str, Any], source: str, *, needs_bounds: bool) -> Space:
    kind = class_path(fields[":type:"]).rpartition(".")[2]
    if kind == "Discrete":
        return supported(Discrete(int(fields["n"]), start=int(fields.get("start", 0))), source)
    if kind != "Box":
        return supported(kind, source)
    shape = tuple(fields.get("_shape") or fields["shape"])
    dtype = np.dtype(fields["dtype"])
    if not needs_bounds and "..." in fields["low"]:
        return Box(0, 255, shape, np.uint8) if dtype == np.uint8 else Box(-np.inf, np.inf, shape)
    low, high = (
        np.array(re.sub(r"[\[\]]", " ", fields[key]).split(), np.float64).astype(dtype).reshape(shape)
        for key in ("low", "high")
    )
    return Box(low, high, dtype=dtype.type)


def _part(record: inert_pickle.Record, source: str) -> Space:
    state, numbers = record.state, inert_pickle.numbers
    if record.name == "Discrete":
        return supported(
            Discrete(int(numbers(state["n"])), start=int(numbers(state.get("start", 0)))), source
        )
    if record.name != "Box":
        return supported(record.name, source)
    low, high = numbers(state["low"]), numbers(state["high"])
    return Box(low, high, dtype=low.dtype.type)


def _observation_space(fields: dict[str, Any], source: str) -> ObservationSpace:
    if class_path(fields[":type:"]).rpartition(".")[2] != "Dict":
        return _space(fields, source, needs_bounds=False)
    # A Dict has no readable fields. Its order is kept, since the agent joins its parts in that order.
    parts = inert_pickle.loads(base64.b64decode(fields[":serialized:"])).state["spaces"]
    return Dict([(key, _part(part, source)) for key, part in parts.items()])


@dataclass(frozen=True, eq=False)
class Archive:
    """`data` is the zip's JSON, and `weights` the policy's state dict."""

    source: str
    data: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, file: IO[bytes], source: str) -> "Archive":
        with zipfile.ZipFile(file) as archive:
            if not {"data", "policy.pth"} <= set(archive.namelist()):
                cause = "it lacks 'data' or 'policy.pth', so it is not a Stable-Baselines3 checkpoint"
                raise InputError(source, cause, "Give the zip that model.save wrote")
            data = json.loads(archive.read("data"))
            stream = io.BytesIO(archive.read("policy.pth"))
        try:
            weights = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:
            # torch's own message advises turning `weights_only` off.
            cause = "'policy.pth' is damaged, or holds more than tensors and could run code"
            raise InputError(source, cause, "Save the model again with model.save") from error
        for name, weight in weights.items():
            if not weight.isfinite().all():
                raise InputError(source, f"the weights '{name}' are NaN or infinite", "Leave this one out")
        return cls(source, data, weights)

    @property
    def family(self) -> str:
        """The module of the policy's class."""
        return str(self.data["policy_class"].get("__module__"))

    @property
    def step(self) -> int:
        return int(self.data.get("num_timesteps", 0))

    @cached_property
    def spaces(self) -> Spaces:
        return Spaces(
            _observation_space(self.data["observation_space"], self.source),
            _space(self.data["action_space"], self.source, needs_bounds=True),
        )

    @property
    def used_vec_normalize(self) -> bool | None:
        """Whether training ran inside VecNormalize; None where the zip does not tell."""
        last = self.data.get("_last_obs")
        if last is None:
            return None
        if "buffer_size" not in self.data:
            # On-policy algorithms keep an original observation only under VecNormalize.
            return self.data.get("_last_original_obs") is not None
        space = self.spaces.observation
        if not isinstance(space, Box):
            return None if isinstance(space, Dict) else False
        seen = inert_pickle.numbers(inert_pickle.loads(base64.b64decode(last[":serialized:"])))
        # The network's last input betrays VecNormalize if it is outside the space, or was cast to float32.
        recast = space.dtype == np.float64 and seen.dtype == np.float32
        slack = 1e-3 * (space.high.astype(float) - space.low)
        return True if recast or ((seen < space.low - slack) | (seen > space.high + slack)).any() else None
