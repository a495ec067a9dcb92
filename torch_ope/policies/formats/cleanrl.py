"""The `.cleanrl_model` files of CleanRL's PyTorch scripts, told apart by their weights' names."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.distributions import Normal

from torch_ope.errors import InputError
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.formats import pytorch
from torch_ope.policies.formats.base import Checkpoint, Format, Loaded
from torch_ope.policies.formats.networks import Logits, Rebuilt, Squashed, layer
from torch_ope.policies.formats.weights import checked, safe_load, state_dicts
from torch_ope.policies.normalizers import Normalizer, load_normalizer
from torch_ope.spaces import box

_OWN = "Give the script's network with --factory module:name"


def _names(*layers: str) -> set[str]:
    return {f"{name}.{kind}" for name in layers for kind in ("weight", "bias")}


def _numbered(prefix: str, *numbers: int) -> list[str]:
    return [f"{prefix}.{number}" for number in numbers]


_Q, _ATARI_Q = _numbered("network", 0, 2, 4), _numbered("network", 0, 2, 4, 7, 9)
_CRITIC, _LOGITS, _MEAN = (_numbered(name, 0, 2, 4) for name in ("critic", "actor", "actor_mean"))
_ACTOR = ["fc1", "fc2", "fc_mu"]


class _Expectation(nn.Module):
    """C51's Q-values, from its logits over `atoms`."""

    def __init__(self, atoms: Tensor) -> None:
        super().__init__()
        self.atoms = nn.Buffer(atoms)

    def forward(self, logits: Tensor) -> Tensor:
        return logits.unflatten(1, (-1, len(self.atoms))).softmax(2) @ self.atoms


class _Gaussian(nn.Module):
    def __init__(self, log_std: Tensor) -> None:
        super().__init__()
        self.std = nn.Buffer(log_std.exp())

    def forward(self, mean: Tensor) -> Normal:
        return Normal(mean, self.std, validate_args=False)


def _mlp(weights: dict[str, Tensor], names: list[str], activation: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*[part for name in names for part in (layer(weights, name), activation())][:-1])


def _q_network(weights: dict[str, Tensor], normalizer: nn.Module | None) -> Rebuilt:
    if weights[f"{_Q[0]}.weight"].ndim == 4:
        strides = zip(_ATARI_Q[:3], (4, 2, 1), strict=True)
        network = nn.Sequential(
            *(part for name, s in strides for part in (layer(weights, name, s), nn.ReLU()))
        )
        network.append(nn.Flatten()).extend(_mlp(weights, _ATARI_Q[3:], nn.ReLU))
        observations, normalizer = box((4, 84, 84), "", np.uint8), Normalizer.dividing(255.0)
    else:
        network = _mlp(weights, _Q, nn.ReLU)
        observations = box(weights[f"{_Q[0]}.weight"].shape[1:], "")
    actions = len(network[-1].get_parameter("bias"))
    if "atoms" in weights:
        network.append(_Expectation(weights["atoms"]))
        actions //= len(weights["atoms"])
    return Rebuilt(observations, Discrete(actions), normalizer, network, samples=False)


def _agent(path: Path, normalizer: nn.Module | None, normalizer_settled: bool) -> Rebuilt:
    with path.open("rb") as file:
        # Flax's MessagePack opens with a map of one entry, where torch has a zip or a pickle.
        if file.read(1) in (b"\x81", b"\x82"):
            raise InputError(path, "it is from one of CleanRL's JAX scripts", "Give its actions as a table")
        file.seek(0)
        content = safe_load(file, path, "it", "Save the model again")
    weights = checked(next(state_dicts(content), {}), path)
    names = set(weights)
    if names - {"atoms"} in (_names(*_Q), _names(*_ATARI_Q)):
        return _q_network(weights, normalizer)

    actions: Any = None
    if names == _names(*_ACTOR) | {"action_scale", "action_bias"}:
        # Some releases took these from a vector environment, with a leading axis.
        middle, half = (weights[name].flatten() for name in ("action_bias", "action_scale"))
        network = _mlp(weights, _ACTOR, nn.ReLU).append(Squashed(middle, half))
        actions = Box((middle - half).numpy(), (middle + half).numpy())
    elif names == _names(*_CRITIC, *_LOGITS):
        network, actions = (
            _mlp(weights, _LOGITS, nn.Tanh).append(Logits()),
            Discrete(len(weights["actor.4.bias"])),
        )
    elif names == _names(*_CRITIC, *_MEAN) | {"actor_logstd"}:
        if not normalizer_settled:
            cause = "CleanRL's continuous PPO normalises observations, and does not save the statistics"
            remedy = "Give --normalizer FILE, an .npz of obs_rms's mean and var, or --normalizer none"
            raise InputError(path, cause, remedy)
        network = _mlp(weights, _MEAN, nn.Tanh).append(_Gaussian(weights["actor_logstd"]))
    else:
        raise InputError(path, "its weights are not those of CleanRL's DQN, C51, PPO, DDPG or TD3", _OWN)
    observations = box(network[0].get_parameter("weight").shape[1:], path)
    return Rebuilt(observations, actions, normalizer, network, samples="critic.0.bias" in names)


def _load(checkpoint: Checkpoint, spec: PolicySpec) -> Loaded:
    if spec.factory is not None and spec.normalizer_file is None:
        return pytorch.FILE.load(checkpoint, spec)
    if spec.factory is not None:
        cause = "a normaliser cannot be applied to the network of --factory"
        raise InputError(checkpoint.path, cause, "Normalise inside that network")
    agent = _agent(checkpoint.path, load_normalizer(spec.normalizer_file), spec.normalizer is not None)
    return Loaded(agent, normalizer=spec.normalizer_file)


def _recognises(checkpoint: Checkpoint) -> bool:
    # Weights do not show their activations, so only the suffix tells CleanRL's from a network like them.
    return checkpoint.path.suffix.lower() == ".cleanrl_model" and checkpoint.is_from_torch_save


FILE = Format("a CleanRL model", _recognises, _load, (".cleanrl_model",), ("normalizer",))
