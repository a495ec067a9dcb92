"""Stable-Baselines3's own policy classes, built from what a zip says in plain text."""

import importlib
import inspect
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, flatdim
from torch import Tensor, nn

from torch_ope.errors import InputError
from torch_ope.policies.formats.sb3.archive import Archive, class_path
from torch_ope.spaces import Spaces, subspaces

# The policy class in each of the libraries' modules.
_CLASSES = {
    "stable_baselines3.common.policies": "ActorCriticPolicy",
    "stable_baselines3.dqn.policies": "DQNPolicy",
    "stable_baselines3.sac.policies": "SACPolicy",
    "stable_baselines3.td3.policies": "TD3Policy",
    "sb3_contrib.qrdqn.policies": "QRDQNPolicy",
    "sb3_contrib.tqc.policies": "TQCPolicy",
    "sb3_contrib.common.recurrent.policies": "RecurrentActorCriticPolicy",
    "sb3_contrib.ars.policies": "ARSPolicy",
}
_LAYERS = "stable_baselines3.common.torch_layers"
_TRAINING_ONLY = {":type:", ":serialized:", "optimizer_class", "optimizer_kwargs", "ortho_init", "device"}


def check_spaces(observation_space: Any, action_space: Any, source: object) -> None:
    Spaces.of(observation_space, action_space, source)
    if any(
        np.any(getattr(part, "start", 0)) for part in (action_space, *subspaces(observation_space).values())
    ):
        cause = "it has a discrete space that does not start at 0, which Stable-Baselines3 does not handle"
        raise InputError(source, cause, "Train it with a wrapper that shifts the space")


class _GoalExtractor(nn.Module):
    """A features extractor that joins the observation and the desired goal."""

    def __init__(self, space: Dict) -> None:
        super().__init__()
        self.features_dim = flatdim(space["observation"]) + flatdim(space["desired_goal"])

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return torch.cat([observations["observation"], observations["desired_goal"]], 1)


def _with_todays_names(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """An actor-critic's weights, with a copy for actor and critic of what old releases kept once for both.

    That is the features extractor before 1.7, and the first layers before 1.8.
    """
    if "value_net.weight" not in saved:
        return saved
    shared = sum(name.startswith("mlp_extractor.shared_net.") for name in saved)
    weights: dict[str, Tensor] = {}
    for name, weight in saved.items():
        if name.startswith("features_extractor."):
            weights |= {prefix + name: saved.get(prefix + name, weight) for prefix in ("", "pi_", "vf_")}
        elif name.startswith("mlp_extractor.shared_net."):
            weights |= {name.replace("shared", own): weight for own in ("policy", "value")}
        elif name.startswith("mlp_extractor.") and shared:
            # A layer has two weights, and with its activation takes two places.
            stack, place, kind = name.rsplit(".", 2)
            weights[f"{stack}.{int(place) + shared}.{kind}"] = weight
        else:
            weights[name] = weight
    return weights


def build(archive: Archive) -> nn.Module:
    """The library's policy module that `archive` describes, holding its weights."""
    source, weights = archive.source, _with_todays_names(archive.weights)
    check_spaces(archive.observation_space, archive.action_space, source)
    if archive.family not in _CLASSES:
        cause = f"its policy class is from {archive.family}, which is not supported"
        raise InputError(source, cause, "Load it yourself, and pass the model to torch_ope.evaluate")
    try:
        policy_class = getattr(importlib.import_module(archive.family), _CLASSES[archive.family])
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

    remedy = "Load it yourself, and pass the model to torch_ope.evaluate"
    misfit = InputError(source, "its weights do not fit its config", remedy)
    if not _plausible(kwargs, archive):
        raise misfit
    with torch.random.fork_rng([]):
        agent: nn.Module = policy_class(archive.observation_space, archive.action_space, **kwargs)
    if {k: w.shape for k, w in agent.state_dict().items()} != {k: w.shape for k, w in weights.items()}:
        raise misfit
    agent.load_state_dict(weights)
    return agent


def _plausible(kwargs: dict[str, Any], archive: Archive) -> bool:
    """Whether the layers that the config asks for are no larger than the weights, before any is made."""
    stored = sum(weight.numel() for weight in archive.weights.values())
    layout = kwargs.get("net_arch") or []
    stacks = list(layout.values()) if isinstance(layout, dict) else [layout]
    # A custom extractor may make the observation as small as it likes, and an image's always does.
    recurrent = "lstm_actor.weight_hh_l0" in archive.weights
    spaces = [] if "features_extractor_class" in kwargs or recurrent else [archive.observation_space]
    inputs = max((flatdim(space) for space in spaces), default=1)
    outputs = flatdim(archive.action_space) * kwargs.get("n_quantiles", 1)
    sizes = [sum(a * b for a, b in pairwise([inputs, *widths])) for widths in stacks]
    extractor = {} if archive.classes else kwargs.get("features_extractor_kwargs") or {}
    sizes += [outputs, *(size for size in extractor.values() if isinstance(size, int))]
    sizes += [kwargs.get("lstm_hidden_size", 0) ** 2 * kwargs.get("n_lstm_layers", 1)]
    return max(sizes) <= stored and kwargs.get("n_critics", 1) <= len(archive.weights)


def _policy_kwargs(archive: Archive) -> dict[str, Any]:
    saved = archive.options | archive.classes
    kwargs = {key: value for key, value in saved.items() if key not in _TRAINING_ONLY and value is not None}
    # CnnPolicy and MultiInputPolicy differ from MlpPolicy only in their default extractor.
    standard = (
        "NatureCNN" if any("extractor.cnn." in name for name in archive.weights) else "FlattenExtractor"
    )
    standard = "CombinedExtractor" if isinstance(archive.observation_space, Dict) else standard
    if archive.joins_goal:
        kwargs["features_extractor_class"] = _GoalExtractor
    if not callable(kwargs.get("features_extractor_class")):
        extractor = class_path(kwargs.pop("features_extractor_class", ""))
        if extractor not in ("", f"{_LAYERS}.{standard}"):
            remedy = "Name that class with --factory module:name, or pass --allow_code if you trust the file"
            raise InputError(archive.source, f"its features extractor, {extractor}, is its own", remedy)
        if standard != "FlattenExtractor":
            kwargs["features_extractor_class"] = getattr(importlib.import_module(_LAYERS), standard)
    if not callable(kwargs.get("activation_fn", nn.Tanh)):
        module, _, name = class_path(kwargs["activation_fn"]).rpartition(".")
        if module != "torch.nn.modules.activation" or name not in nn.modules.activation.__all__:
            cause = f"its activation, {kwargs['activation_fn']}, is not one of torch.nn's"
            raise InputError(archive.source, cause, "Pass --allow_code if you trust the file")
        kwargs["activation_fn"] = getattr(nn, name)
    net_arch = kwargs.get("net_arch")
    if isinstance(net_arch, list) and net_arch and isinstance(net_arch[-1], dict):
        kwargs["net_arch"] = {own: [*net_arch[:-1], *net_arch[-1].get(own, [])] for own in ("pi", "vf")}
    return kwargs
