"""The `.d3` files of d3rlpy 2. The policy is rebuilt from its config and weights, without d3rlpy."""

import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Normal, Transform, constraints

from torch_ope.data import inert_pickle
from torch_ope.errors import InputError
from torch_ope.limits import MOST_CHECKPOINT_BYTES, check_limit
from torch_ope.policies.agent import Logits, Rebuilt, Squashed, layer, to_bounds
from torch_ope.policies.vec_normalize import Normalizer
from torch_ope.policies.weights import checked, recurrent, safe_load
from torch_ope.spaces import box

_GREEDY = ("dqn", "double_dqn", "nfq", "discrete_cql", "discrete_bcq")
_DETERMINISTIC = ("ddpg", "td3", "td3_plus_bc", "rebrac", "prdc", "bc")
# The range of each Gaussian's log standard deviation.
_LOG_STD = {"sac": (-20, 2), "cql": (-20, 2), "cal_ql": (-20, 2), "iql": (-5, 2), "awac": (-6, 0)}
_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "swish": nn.SiLU, "none": nn.Identity}
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


class _Unsupported(Exception):
    """Names the part of the config that cannot be rebuilt."""


def _activation(name: str) -> nn.Module:
    if name not in _ACTIVATIONS:
        raise _Unsupported(f"the activation {name}")
    return _ACTIVATIONS[name]()


def _norm(kind: Any, weights: dict[str, Tensor], name: str) -> nn.Module:
    made: nn.Module = kind(len(weights[f"{name}.weight"]))
    made.load_state_dict({key: weights[f"{name}.{key}"] for key in made.state_dict()})
    return made


def _blocks(
    weights: dict[str, Tensor], prefix: str, params: dict[str, Any], strides: list[int]
) -> nn.Sequential:
    """Each layer with what follows it, numbered as in d3rlpy. `strides` make them convolutions."""
    count = sum(name.startswith(f"{prefix}.") and weight.ndim > 1 for name, weight in weights.items())
    blocks = nn.Sequential()
    for number in range(count):
        blocks.append(layer(weights, f"{prefix}.{len(blocks)}", *strides[number : number + 1]))
        if strides or number < count - 1:
            blocks.append(_activation(params["activation"]))
        elif not params.get("exclude_last_activation"):
            blocks.append(_activation(params.get("last_activation") or params["activation"]))
        for option, kind in (
            ("batch", nn.BatchNorm2d if strides else nn.BatchNorm1d),
            ("layer", nn.LayerNorm),
        ):
            if params.get(f"use_{option}_norm"):
                blocks.append(_norm(kind, weights, f"{prefix}.{len(blocks)}"))
        if params.get("dropout_rate") is not None:
            blocks.append(nn.Identity())
    return blocks


def _encoder(weights: dict[str, Tensor], prefix: str, factory: dict[str, Any]) -> nn.Sequential:
    if factory["type"] not in ("default", "vector", "pixel"):
        raise _Unsupported(f"the encoder {factory['type']}")
    params, prefix = factory["params"], f"{prefix}_encoder"
    if f"{prefix}._layers.0.weight" in weights:
        return _blocks(weights, f"{prefix}._layers", params, [])
    convolutions = _blocks(
        weights, f"{prefix}._cnn_layers", params, [f[2] for f in params.get("filters", _NATURE)]
    )
    return convolutions.append(nn.Flatten()).extend(_blocks(weights, f"{prefix}._last_layers", params, []))


def _head(weights: dict[str, Tensor], prefix: str, factory: dict[str, Any]) -> nn.Sequential:
    return _encoder(weights, prefix, factory).append(layer(weights, f"{prefix}_fc"))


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
    """SAC and CQL squash a sample. IQL and AWAC, whose deviation is a parameter, squash the mean and clip."""

    def __init__(
        self, weights: dict[str, Tensor], limits: tuple[int, int], middle: Tensor, half_range: Tensor
    ) -> None:
        super().__init__(middle, half_range)
        self.mean, self._limits = layer(weights, "_mu"), limits
        self.log_std = None if "_logstd" in weights else layer(weights, "_logstd")
        self.parameter = nn.Buffer(weights.get("_logstd", torch.zeros(1)))

    def forward(self, hidden: Tensor) -> Any:
        mean, (low, high) = self.mean(hidden), self._limits
        if self.log_std is not None:
            std = self.log_std(hidden).clamp(low, high).exp()
            return to_bounds(Normal(mean, std, validate_args=False), self.middle, self.half_range)
        std = (low + (high - low) * self.parameter.sigmoid()).exp()
        return to_bounds(Normal(mean.tanh(), std, validate_args=False), self.middle, self.half_range, _Clip())


def _range(params: dict[str, Any]) -> tuple[Any, Any]:
    """A min-max scaler's middle and half-range."""
    low, high = (np.array(params[key], np.float32) for key in ("minimum", "maximum"))
    return (high + low) / 2, (high - low) / 2


def _normalizer(scaler: dict[str, Any]) -> Normalizer | None:
    kind, params = scaler["type"], scaler["params"]
    if kind not in ("none", "pixel", "min_max", "standard"):
        raise _Unsupported(f"the observation scaler {kind}")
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
            raise _Unsupported(f"the Q-function {params['q_func_factory']['type']}")
        weights = checked(saved["q_funcs"], source)
        critics = [
            _head(weights, name.removesuffix("_fc.bias"), factory)
            for name in weights
            if name.endswith("_fc.bias")
        ]
        imitator = _head(checked(saved["imitator"], source), "", factory) if kind == "discrete_bcq" else None
        return _Greedy(critics, actions, imitator, params.get("action_flexibility", 0.0))
    weights = checked(saved["imitator" if kind.endswith("bc") and "imitator" in saved else "policy"], source)
    if kind.startswith("discrete_"):
        scores = _head(weights, "", factory)
        return scores.append(Logits()) if kind == "discrete_sac" else scores
    scaler = params["action_scaler"]
    if scaler["type"] not in ("none", "min_max"):
        raise _Unsupported(f"the action scaler {scaler['type']}")
    middle, half = map(torch.tensor, (0.0, 1.0) if scaler["type"] == "none" else _range(scaler["params"]))
    encoder = _encoder(weights, "", factory)
    if kind in _LOG_STD:
        return encoder.append(_Gaussian(weights, _LOG_STD[kind], middle, half))
    return encoder.extend([layer(weights, "_fc" if "_fc.bias" in weights else "_mu"), Squashed(middle, half)])


def load_d3rlpy(path: Path, scaled: bool) -> Rebuilt:
    """Unless `scaled`, the agent's own observation scaler is left out."""
    check_limit(path, path.stat().st_size, MOST_CHECKPOINT_BYTES, "bytes", "Save the policy alone")
    content = inert_pickle.loads(path.read_bytes())
    about = json.loads(content["config"])
    kind, params, shape = about["config"]["type"], about["config"]["params"], about["observation_shape"]
    saved = safe_load(io.BytesIO(content["torch"]), path, "it", "Save the model again")
    try:
        if kind not in (*_GREEDY, *_DETERMINISTIC, *_LOG_STD, "discrete_bc", "discrete_sac"):
            if "decision_transformer" in kind or kind == "tacr":
                raise recurrent(path)
            raise _Unsupported(f"the algorithm {kind}")
        if isinstance(shape[0], list):
            raise _Unsupported("Tuple observations")
        network = _network(kind, params, saved, about["action_size"], path)
        normalizer = _normalizer(params["observation_scaler"]) if scaled else None
    except _Unsupported as error:
        remedy = "Give its actions as a table"
        raise InputError(path, f"it uses {error}, which is not supported", remedy) from error
    actions = Discrete(about["action_size"]) if kind in _GREEDY or kind.startswith("discrete_") else None
    pixels = params["observation_scaler"]["type"] == "pixel" and scaled
    observations = box(shape, path, np.uint8 if pixels else np.float32)
    return Rebuilt(observations, actions, normalizer, network, samples=kind in (*_LOG_STD, "discrete_sac"))
