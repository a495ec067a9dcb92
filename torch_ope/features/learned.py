"""A trained feature network as plain data, and its safetensors file."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from torch_ope.dynamics.model import TransitionModel
from torch_ope.errors import InputError, reading
from torch_ope.features.agent_encoder import AgentEncoder
from torch_ope.features.encoders import Encoder, SpaceEncoder
from torch_ope.features.network import FeatureNetwork
from torch_ope.files import atomic
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces

FORMAT = 1
FILE_NAME = "features.safetensors"
_KEY = "torch_ope_features"
_TRAIN_AGAIN = "Train one for this job with torch-ope train"


@dataclass(frozen=True)
class Architecture:
    """`encoder` is None for a new one, or else "agent" or "agent:LAYER". No `model_widths` means no model."""

    spaces: Spaces
    widths: tuple[int, ...]
    model_widths: tuple[int, ...]
    encoder: str | None


class Networks(nn.Module):
    """The feature network, and the transition model where there is one. `agent` lends its encoder."""

    def __init__(self, shape: Architecture, agent: Target, device: torch.device, finetune: bool) -> None:
        super().__init__()
        spaces = shape.spaces
        encoder: Encoder
        if shape.encoder is None:
            encoder = SpaceEncoder(spaces.observation)
        else:
            layer = shape.encoder.partition(":")[2] or None
            encoder = AgentEncoder(agent, layer, spaces.observation, device, finetune)
        self.features = FeatureNetwork(encoder, spaces.action, shape.widths)
        self.model = TransitionModel(spaces, shape.model_widths) if shape.model_widths else None
        self.to(device)


@dataclass(frozen=True, eq=False)
class LearnedFeatures:
    """What `train` returns, and `evaluate` takes as `features`. `training` records how it was made."""

    architecture: Architecture
    training: dict[str, Any]
    weights: dict[str, Tensor] = field(repr=False)
    source: str = "learned"

    def networks(self, spaces: Spaces, targets: list[Target], device: torch.device) -> Networks:
        """The networks, ready for a job in `spaces`. An agent's encoder takes its code from `targets`."""
        shape = self.architecture
        if difference := shape.spaces.difference(spaces):
            raise InputError(self.source, f"it does not match this job: {difference}", _TRAIN_AGAIN)
        for target in targets if shape.encoder else targets[:1]:
            with suppress(InputError, RuntimeError):
                networks = Networks(shape, target, device, finetune=False).eval()
                networks.load_state_dict(self.weights)
                encoder = networks.features.encoder
                if not isinstance(encoder, AgentEncoder) or encoder.is_as_signed():
                    return networks
        if shape.encoder:
            cause = "it is built on an agent's encoder, and none of the policies has that architecture"
            raise InputError(self.source, cause, "Add a checkpoint of that agent to --policies")
        raise InputError(self.source, "its weights do not fit its config", _TRAIN_AGAIN)


def save_features(features: LearnedFeatures, path: str | PathLike[str]) -> None:
    """Write a safetensors file atomically, with the config in its metadata."""
    if not isinstance(features, LearnedFeatures):
        cause = f"it saves what train returns, and not a {type(features).__name__}"
        raise InputError("save_features", cause, "Save your own network with torch, and pass it as features")
    shape = features.architecture
    config = {
        "format": FORMAT,
        **vars(shape),
        "spaces": shape.spaces.to_json(),
        "training": features.training,
    }
    with atomic(Path(path).expanduser()) as partial:
        partial.write_bytes(safetensors.torch.save(features.weights, {_KEY: json.dumps(config)}))


def load_features(path: str | PathLike[str]) -> LearnedFeatures:
    """Read a saved feature network, or the one in a folder. Nothing in it is run."""
    path = Path(path).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    with reading(path, "a feature network"), safetensors.safe_open(path, "pt") as file:
        if _KEY not in (metadata := file.metadata() or {}):
            raise InputError(path, "it is not a feature network of torch_ope", _TRAIN_AGAIN)
        config = json.loads(metadata[_KEY])
        if config["format"] > FORMAT:
            cause = f"its format, {config['format']}, is newer than this release"
            raise InputError(path, cause, "Upgrade torch_ope")
        weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        widths, model_widths = tuple(config["widths"]), tuple(config["model_widths"])
        stored = sum(weight.numel() for weight in weights.values())
        layers = [a * b for stack in (widths, model_widths) for a, b in pairwise(stack[:1] + stack)]
        if not widths or sum(layers) > 2 * stored:
            raise InputError(path, "its weights do not fit its config", _TRAIN_AGAIN)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise InputError(path, "its weights are NaN or infinite", _TRAIN_AGAIN)
        shape = Architecture(Spaces.from_json(config["spaces"]), widths, model_widths, config["encoder"])
        return LearnedFeatures(shape, config["training"], weights, str(path))
