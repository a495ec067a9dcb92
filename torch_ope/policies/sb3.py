"""Stable-Baselines3 and sb3-contrib agents, rebuilt as the library's own policy classes."""

import importlib
import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    Categorical,
    Distribution,
    Normal,
    TanhTransform,
    TransformedDistribution,
)

from torch_ope.errors import InputError
from torch_ope.observations import Observations
from torch_ope.policies.sb3_archive import Archive, class_path
from torch_ope.policies.vec_normalize import Normalizer
from torch_ope.spaces import Space, describe, subspaces


class _Family(NamedTuple):
    policy_class: str
    algorithms: str
    # The module whose last linear layer reads the agent's features: the critic, where there is one.
    head: str


_FAMILIES = {
    "stable_baselines3.common.policies": _Family("ActorCriticPolicy", "PPO, A2C, TRPO", "value_net"),
    "stable_baselines3.dqn.policies": _Family("DQNPolicy", "DQN", "q_net"),
    "stable_baselines3.sac.policies": _Family("SACPolicy", "SAC", "critic.qf0"),
    "stable_baselines3.td3.policies": _Family("TD3Policy", "TD3, DDPG", "critic.qf0"),
    "sb3_contrib.qrdqn.policies": _Family("QRDQNPolicy", "QR-DQN", "quantile_net"),
    "sb3_contrib.tqc.policies": _Family("TQCPolicy", "TQC", "critic.qf0"),
    "sb3_contrib.ars.policies": _Family("ARSPolicy", "ARS", "action_net"),
}
_LAYERS = "stable_baselines3.common.torch_layers"
_TRAINING_ONLY = {":type:", ":serialized:", "optimizer_class", "optimizer_kwargs", "ortho_init", "device"}


def channels_last(space: Space) -> Space | None:
    """The space that an image had if the library moved its channels to the front; None if it is no image."""
    if isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) == 3:
        return Box(0, 255, (*space.shape[1:], space.shape[0]), np.uint8)
    return None


class SB3Policy(nn.Module):
    """An agent behind its normaliser. It takes raw observations and acts in the environment's units.

    As in the library's `predict`, images may have their channels first or last.
    """

    def __init__(self, archive: Archive, normalizer: Normalizer | None) -> None:
        super().__init__()
        spaces = archive.spaces
        self.observation_space, self.action_space = spaces.observation, spaces.action
        if normalizer is not None and normalizer.mean.shape != self.observation_space.shape:
            raise InputError(
                archive.source,
                f"it takes {describe(self.observation_space)}, but its normaliser has shape "
                f"{tuple(normalizer.mean.shape)}",
                "Give its own with --normalizer; frame stacking is not supported",
            )
        self._parts = subspaces(self.observation_space)
        self.normalizer = normalizer or nn.Identity()
        # VecNormalize works in float64, and rounding first would show in a coordinate that hardly varies.
        self.input_dtype = torch.float32 if normalizer is None else torch.float64
        self.agent: Any = _build(archive)
        self.head = _FAMILIES[archive.family].head
        self.uses_sde = bool(archive.data.get("use_sde"))
        self.is_distribution = hasattr(self.agent, "action_dist") or hasattr(
            getattr(self.agent, "actor", None), "action_dist"
        )
        self.exploration_rate = float(archive.data.get("exploration_rate", 0.0))
        if isinstance(space := self.action_space, Box):
            low, high = torch.tensor(space.low).float().flatten(), torch.tensor(space.high).float().flatten()
            self.middle, self.half_range = nn.Buffer((high + low) / 2), nn.Buffer((high - low) / 2)
        self.eval().requires_grad_(False)

    def _inputs(self, observations: Observations) -> Observations:
        def upright(part: Tensor, space: Space) -> Tensor:
            return part.permute(0, 3, 1, 2) if part.ndim == 4 and part.shape[1:] != space.shape else part

        if isinstance(observations, Tensor):
            return self.normalizer(upright(observations, self._parts[""]))
        return {key: upright(observations[key], space) for key, space in self._parts.items()}

    def forward(self, observations: Observations) -> Tensor | Distribution:
        agent, inputs = self.agent, self._inputs(observations)
        discrete = isinstance(self.action_space, Discrete)
        if not self.is_distribution:
            actions = agent._predict(inputs, deterministic=True)
            return (
                self.middle + self.half_range * actions if agent.squash_output and not discrete else actions
            )
        # The library's own distributions check their arguments, which waits for the device at every call.
        if hasattr(agent, "actor"):
            mean, log_std, _ = agent.actor.get_action_dist_params(inputs)
        else:
            features = agent.extract_features(inputs)
            features = features if agent.share_features_extractor else features[0]
            mean = agent.action_net(agent.mlp_extractor.forward_actor(features))
            if discrete:
                return Categorical(logits=mean, validate_args=False)
            log_std = agent.log_std
        return self._to_bounds(mean if self.uses_sde else Normal(mean, log_std.exp(), validate_args=False))

    def _to_bounds(self, action: Tensor | Normal) -> Tensor | Distribution:
        """A Gaussian or its mean, taken through tanh to the action bounds if the agent does so."""
        if not self.agent.squash_output:
            return action
        if isinstance(action, Tensor):
            return self.middle + self.half_range * action.tanh()
        transforms = [TanhTransform(), AffineTransform(self.middle, self.half_range)]
        return TransformedDistribution(action, transforms, validate_args=False)

    def state_critic(self, observations: Observations) -> None:
        """Run the critic that sees only the state, if there is one, for the sake of hooks on its layers."""
        if hasattr(self.agent, "predict_values"):
            self.agent.predict_values(self._inputs(observations))

    def action_critic(self, observations: Observations, actions: Tensor) -> None:
        """Likewise for a critic of state and action, which was trained on actions scaled to [−1, 1]."""
        if hasattr(self.agent, "critic") and not isinstance(self.action_space, Discrete):
            scaled = (actions.flatten(1).float() - self.middle) / self.half_range
            self.agent.critic(self._inputs(observations), scaled)


def _build(archive: Archive) -> nn.Module:
    source, weights = archive.source, dict(archive.weights)
    if archive.family not in _FAMILIES:
        recurrent = "recurrent" in archive.family
        cause = "its policy is recurrent" if recurrent else f"its policy class is from {archive.family}"
        algorithms = ", ".join(family.algorithms for family in _FAMILIES.values())
        raise InputError(source, f"{cause}, which is not supported", f"Give a standard one of {algorithms}")
    try:
        policy_class = getattr(
            importlib.import_module(archive.family), _FAMILIES[archive.family].policy_class
        )
    except ModuleNotFoundError as error:
        remedy = "Install this package's 'contrib' extra, or run: pip install sb3-contrib"
        raise InputError(source, f"it needs {error.name}", remedy) from error

    kwargs = _policy_kwargs(archive)
    parameters = inspect.signature(policy_class).parameters
    if "lr_schedule" in parameters:
        # Making a real optimiser imports torch's compiler, which takes about a second.
        kwargs |= {"lr_schedule": lambda _: 0.0, "optimizer_class": lambda *args, **kwargs: None}
    if "ortho_init" in parameters:
        kwargs |= {"ortho_init": False, "use_sde": bool(archive.data.get("use_sde"))}
    if "with_bias" in parameters:
        # ARS. Early releases stored the linear policy as a bare layer.
        if "action_net.weight" in weights:
            weights = {key.replace("action_net.", "action_net.0."): value for key, value in weights.items()}
        if "ARSLinearPolicy" in str(archive.data["policy_class"].get("__init__")):
            kwargs = {"net_arch": [], "with_bias": False, "squash_output": False} | kwargs
    if unknown := sorted(set(kwargs) - set(parameters)):
        cause = f"the installed Stable-Baselines3 has no policy option {', '.join(unknown)}"
        raise InputError(source, cause, "Load it in the release that saved it, and pass the module itself")

    spaces = archive.spaces
    with torch.random.fork_rng([]):
        agent: nn.Module = policy_class(spaces.observation, spaces.action, **kwargs)
    if {k: w.shape for k, w in agent.state_dict().items()} != {k: w.shape for k, w in weights.items()}:
        raise InputError(
            source,
            "its weights do not fit a standard policy; custom extractors and shared layers are not supported",
            "Load it yourself, and pass it to torch_ope.evaluate as an nn.Module",
        )
    agent.load_state_dict(weights)
    return agent


def _policy_kwargs(archive: Archive) -> dict[str, Any]:
    saved = archive.data.get("policy_kwargs") or {}
    kwargs = {key: value for key, value in saved.items() if key not in _TRAINING_ONLY and value is not None}
    remedy = "Load it yourself, and pass it to torch_ope.evaluate as an nn.Module"
    # CnnPolicy and MultiInputPolicy differ from MlpPolicy only in their default extractor.
    standard = (
        "NatureCNN" if any("extractor.cnn." in name for name in archive.weights) else "FlattenExtractor"
    )
    standard = "CombinedExtractor" if isinstance(archive.spaces.observation, Dict) else standard
    extractor = class_path(kwargs.pop("features_extractor_class", ""))
    if extractor not in ("", f"{_LAYERS}.{standard}"):
        raise InputError(archive.source, f"its features extractor, {extractor}, is not supported", remedy)
    if standard != "FlattenExtractor":
        kwargs["features_extractor_class"] = getattr(importlib.import_module(_LAYERS), standard)
    if "activation_fn" in kwargs:
        module, _, name = class_path(kwargs["activation_fn"]).rpartition(".")
        if module != "torch.nn.modules.activation" or name not in nn.modules.activation.__all__:
            cause = f"its activation, {kwargs['activation_fn']}, is not one of torch.nn's"
            raise InputError(archive.source, cause, remedy)
        kwargs["activation_fn"] = getattr(nn, name)
    net_arch = kwargs.get("net_arch")
    if isinstance(net_arch, list) and net_arch and isinstance(net_arch[-1], dict):
        kwargs["net_arch"] = net_arch[-1]
    return kwargs
