"""d3rlpy's models: the file that `save` writes, or the weights from `save_model` beside their `params.json`.

The policy is rebuilt from its config and weights, without d3rlpy.
"""

import io
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Normal, Transform, constraints

from torch_ope.data import inert_pickle
from torch_ope.errors import InputError, reading
from torch_ope.limits import MOST_CHECKPOINT_BYTES, check_limit
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.formats import pytorch
from torch_ope.policies.formats.base import Checkpoint, Format, Loaded
from torch_ope.policies.formats.d3rlpy_encoders import Unsupported, encoder, head
from torch_ope.policies.formats.networks import Logits, Rebuilt, Squashed, layer, to_bounds
from torch_ope.policies.formats.weights import checked, safe_load
from torch_ope.policies.normalizers import Normalizer
from torch_ope.spaces import box

_GREEDY = ("dqn", "double_dqn", "nfq", "discrete_cql", "discrete_bcq")
_DETERMINISTIC = ("ddpg", "td3", "td3_plus_bc", "rebrac", "prdc", "bc")
# The range of each Gaussian's log standard deviation.
_LOG_STD = {"sac": (-20, 2), "cql": (-20, 2), "cal_ql": (-20, 2), "iql": (-5, 2), "awac": (-6, 0)}


class _Greedy(nn.Module):
    """The mean Q over critics and quantiles. BCQ keeps to actions that its `imitator` finds likely enough."""

    def __init__(
        self, critics: list[nn.Sequential], actions: int, imitator: nn.Module | None, flexibility: float
    ) -> None:
        super().__init__()
        self.critics, self.imitator = nn.ModuleList(critics), imitator
        self._actions, self._flexibility = actions, flexibility

    def forward(self, observations: Tensor) -> Tensor:
        values = torch.stack([critic(observations) for critic in self.critics])
        values = values.unflatten(2, (self._actions, -1)).mean((0, 3))
        if self.imitator is None:
            return values
        logits = self.imitator(observations)
        return values.where((logits - logits.amax(1, keepdim=True)).exp() > self._flexibility, -torch.inf)


class _Clip(Transform):
    domain = codomain = constraints.real

    def _call(self, x: Tensor) -> Tensor:
        return x.clamp(-1, 1)


class _Gaussian(Squashed):
    """A Gaussian policy's last layers. It squashes each sample; or if it `clips`, squashes only the mean."""

    def __init__(
        self,
        weights: dict[str, Tensor],
        limits: tuple[int, int],
        clips: bool,
        middle: Tensor,
        half_range: Tensor,
    ) -> None:
        super().__init__(middle, half_range)
        self.mean, self._limits, self._clips = layer(weights, "_mu"), limits, clips
        self.log_std = None if "_logstd" in weights else layer(weights, "_logstd")
        self.parameter = nn.Buffer(weights.get("_logstd", torch.zeros(1)))

    def forward(self, hidden: Tensor) -> Any:
        mean, (low, high) = self.mean(hidden), self._limits
        if self.log_std is None:
            log_std = low + (high - low) * self.parameter.sigmoid()
        else:
            log_std = self.log_std(hidden).clamp(low, high)
        gaussian = Normal(mean.tanh() if self._clips else mean, log_std.exp(), validate_args=False)
        return to_bounds(gaussian, self.middle, self.half_range, _Clip() if self._clips else None)


def _range(params: dict[str, Any]) -> tuple[Any, Any]:
    """A min-max scaler's middle and half-range."""
    low, high = (np.array(params[key], np.float32) for key in ("minimum", "maximum"))
    return (high + low) / 2, (high - low) / 2


def _normalizer(scaler: dict[str, Any]) -> Normalizer | None:
    kind, params = scaler["type"], scaler["params"]
    if kind not in ("none", "pixel", "min_max", "standard"):
        raise Unsupported(f"the observation scaler {kind}")
    if kind in ("none", "pixel"):
        return None if kind == "none" else Normalizer.dividing(255.0)
    mean, std = (
        _range(params) if kind == "min_max" else (params["mean"], np.add(params["std"], params["eps"]))
    )
    return Normalizer(mean, np.square(std, dtype=np.float64), 0.0, math.inf, 0)


def _network(
    kind: str, params: dict[str, Any], saved: dict[str, Any], actions: int, source: Path
) -> nn.Module:
    factory = params.get("actor_encoder_factory") or params["encoder_factory"]
    if kind in _GREEDY:
        if params["q_func_factory"]["type"] not in ("mean", "qr"):
            raise Unsupported(f"the Q-function {params['q_func_factory']['type']}")
        weights = checked(saved.get("q_funcs") or saved["q_func"], source)
        critics = [
            head(weights, name.removesuffix("_fc.bias"), factory)
            for name in weights
            if name.endswith("_fc.bias") and "_encoder" not in name
        ]
        imitator = head(checked(saved["imitator"], source), "", factory) if kind == "discrete_bcq" else None
        return _Greedy(critics, actions, imitator, params.get("action_flexibility", 0.0))
    weights = checked(saved["imitator" if kind.endswith("bc") and "imitator" in saved else "policy"], source)
    if kind.startswith("discrete_"):
        scores = head(weights, "", factory)
        return scores.append(Logits()) if kind == "discrete_sac" else scores
    scaler = params["action_scaler"]
    if scaler["type"] not in ("none", "min_max"):
        raise Unsupported(f"the action scaler {scaler['type']}")
    middle, half = map(torch.tensor, (0.0, 1.0) if scaler["type"] == "none" else _range(scaler["params"]))
    layers = encoder(weights, "", factory)
    if kind in _LOG_STD:
        # That option went in release 1.1, where these two stopped squashing their samples.
        clips = kind in ("iql", "awac") and "target_reduction_type" not in params
        return layers.append(_Gaussian(weights, _LOG_STD[kind], clips, middle, half))
    return layers.extend([layer(weights, "_fc" if "_fc.bias" in weights else "_mu"), Squashed(middle, half)])


def _from_release_1(saved: dict[str, Any]) -> dict[str, Any]:
    """A `params.json` of d3rlpy 1, in the form that d3rlpy 2 gives it."""
    none = {"type": "none", "params": {}}
    scaler: dict[str, Any] = saved["scaler"] or none
    if scaler["type"] == "min_max":
        # It scaled to [0, 1], which is the upper half of the later [−1, 1].
        low, high = (np.array(scaler["params"][key]) for key in ("minimum", "maximum"))
        scaler = {"type": "min_max", "params": {"minimum": 2 * low - high, "maximum": high}}
    params = saved | {"observation_scaler": scaler, "action_scaler": saved.get("action_scaler") or none}
    kind = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", saved["algorithm"]).lower()
    return saved | {"config": {"type": kind, "params": params}}


def _is_whole_model(checkpoint: Checkpoint) -> bool:
    """Whether it is a pickle of a dict whose first key is 'torch'."""
    return checkpoint.head.startswith(b"\x80") and bool(
        re.search(rb"}.{1,10}torch", checkpoint.head, re.DOTALL)
    )


def _is_weights(checkpoint: Checkpoint) -> bool:
    saved = checkpoint.tensors if isinstance(checkpoint.tensors, dict) else {}
    networks = (
        saved[key] for key in saved if str(key).lstrip("_") in ("q_func", "q_funcs", "policy", "imitator")
    )
    layers = (str(name) for weights in networks if isinstance(weights, dict) for name in weights)
    return any("_encoder._" in name for name in layers)


def _config_and_weights(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    path = checkpoint.path
    check_limit(path, path.stat().st_size, MOST_CHECKPOINT_BYTES, "bytes", "Save the policy alone")
    if not _is_weights(checkpoint):
        content = inert_pickle.loads(path.read_bytes())
        weights = safe_load(io.BytesIO(content["torch"]), path, "it", "Save the model again")
        return json.loads(content["config"]), weights
    if not (described := path.with_name("params.json")).exists():
        cause = "it holds a d3rlpy model's weights, but the params.json that describes them is not beside it"
        raise InputError(path, cause, "Copy that from the run's folder, or give the file that save writes")
    with reading(described, "a d3rlpy config"):
        about = json.loads(described.read_bytes())
        return about if "config" in about else _from_release_1(about), checkpoint.tensors


def _load(checkpoint: Checkpoint, spec: PolicySpec) -> Loaded:
    """With `normalizer: none`, the agent's own observation scaler is left out."""
    if spec.factory is not None and _is_weights(checkpoint):
        return pytorch.FILE.load(checkpoint, spec)
    path, (about, saved) = checkpoint.path, _config_and_weights(checkpoint)
    kind, params, shape = about["config"]["type"], about["config"]["params"], about["observation_shape"]
    saved = {key.lstrip("_"): weights for key, weights in saved.items()}
    scaled = spec.normalizer is None
    try:
        if kind not in (*_GREEDY, *_DETERMINISTIC, *_LOG_STD, "discrete_bc", "discrete_sac"):
            raise Unsupported(f"the algorithm {kind}")
        if isinstance(shape[0], list):
            raise Unsupported("Tuple observations")
        network = _network(kind, params, saved, about["action_size"], path)
        normalizer = _normalizer(params["observation_scaler"]) if scaled else None
    except Unsupported as error:
        remedy = "Export it to ONNX with save_policy, or give its actions as a table"
        raise InputError(path, f"it uses {error}, which is not supported", remedy) from error
    actions = Discrete(about["action_size"]) if kind in _GREEDY or kind.startswith("discrete_") else None
    pixels = params["observation_scaler"]["type"] == "pixel" and scaled
    observations = box(shape, path, np.uint8 if pixels else np.float32)
    samples = kind in (*_LOG_STD, "discrete_sac")
    return Loaded(Rebuilt(observations, actions, normalizer, network, samples))


FILE = Format[Checkpoint](
    "a d3rlpy model",
    lambda checkpoint: _is_whole_model(checkpoint) or _is_weights(checkpoint),
    _load,
    (".d3",),
)
