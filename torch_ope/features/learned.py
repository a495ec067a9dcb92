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

from torch_ope.dynamics.ensemble import EnsembleShape
from torch_ope.dynamics.trained import TrainedModel
from torch_ope.encoders import Encoder, SpaceEncoder
from torch_ope.errors import InputError, reading
from torch_ope.features.agent_encoder import AgentEncoder, CopiedEncoder, OwnEncoder
from torch_ope.features.network import FeatureNetwork
from torch_ope.files import atomic
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces
from torch_ope.training.loop import under

FORMAT = 3
FILE_NAME = "features.safetensors"
OWN = "own"
_KEY = "torch_ope_features"
_TRAIN_AGAIN = "Train one for this job with torch-ope train"


@dataclass(frozen=True)
class Architecture:
    """`encoder` is None for a new one, `OWN` for a user's, or else "agent" or "agent:LAYER"."""

    spaces: Spaces
    widths: tuple[int, ...]
    encoder: str | None

    def network(self, agent: Target, device: torch.device, finetune: bool, own: Any) -> FeatureNetwork:
        """An untrained one. Its encoder is new, or a copy of `agent`'s or of the user's `own`."""
        encoder: Encoder
        if self.encoder is None:
            encoder = SpaceEncoder(self.spaces.observation)
        elif self.encoder == OWN:
            if not isinstance(own, nn.Module):
                raise InputError("encoder", f"it is a {type(own).__name__}", "Give an instance of nn.Module")
            encoder = OwnEncoder(own, self.spaces.observation, device)
        else:
            layer = self.encoder.partition(":")[2] or None
            encoder = AgentEncoder(agent, layer, self.spaces.observation, device, finetune)
        return FeatureNetwork(encoder, self.spaces.action, self.widths).to(device)


@dataclass(frozen=True, eq=False)
class LearnedFeatures:
    """What `train` returns, and `evaluate` takes as `features`. `training` records how it was made.

    `model` is the transition model that was trained on the same log, where there is one. `encoder` lends
    its code to a network that was built on a user's own.
    """

    architecture: Architecture
    training: dict[str, Any]
    weights: dict[str, Tensor] = field(repr=False)
    source: str = "learned"
    model: TrainedModel | None = None
    encoder: nn.Module | None = field(default=None, repr=False)

    def network(self, spaces: Spaces, targets: list[Target], device: torch.device) -> FeatureNetwork:
        """The network, ready for a job in `spaces`. An agent's encoder takes its code from `targets`."""
        shape = self.architecture
        if difference := shape.spaces.difference(spaces):
            raise InputError(self.source, f"it does not match this job: {difference}", _TRAIN_AGAIN)
        for target in targets if shape.encoder else targets[:1]:
            with suppress(InputError, RuntimeError):
                network = shape.network(target, device, False, self.encoder).eval().requires_grad_(False)
                network.load_state_dict(self.weights)
                if not isinstance(network.encoder, CopiedEncoder) or network.encoder.is_as_signed():
                    return network
        if shape.encoder == OWN:
            cause = "it is built on an encoder of your own, whose code a file does not hold"
            raise InputError(
                self.source, cause, "Pass the same network, as in load_features(path, encoder=...)"
            )
        if shape.encoder:
            cause = "it is built on an agent's encoder, and none of the policies has that architecture"
            raise InputError(self.source, cause, "Add a checkpoint of that agent to --policies")
        raise InputError(self.source, "its weights do not fit its config", _TRAIN_AGAIN)


def save_features(features: LearnedFeatures, path: str | PathLike[str]) -> None:
    """Write a safetensors file atomically, with the config in its metadata."""
    if not isinstance(features, LearnedFeatures):
        cause = f"it saves what train returns, and not a {type(features).__name__}"
        raise InputError("save_features", cause, "Save your own network with torch, and pass it as features")
    shape, model = features.architecture, features.model
    config = {
        "format": FORMAT,
        **vars(shape),
        "spaces": shape.spaces.to_json(),
        "training": features.training,
    }
    config["model"] = model and model.shape._asdict()
    parts = {"features": features.weights, "model": model.weights if model else {}}
    weights = {f"{part}.{name}": weight for part, own in parts.items() for name, weight in own.items()}
    with atomic(Path(path).expanduser()) as partial:
        partial.write_bytes(safetensors.torch.save(weights, {_KEY: json.dumps(config)}))


def load_features(path: str | PathLike[str], encoder: nn.Module | None = None) -> LearnedFeatures:
    """Read a saved feature network, or the one in a folder. Nothing in it is run.

    One that was built on an encoder of your own needs that `encoder` again, with any weights.
    """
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
        own, modelled = (under(weights, prefix) for prefix in ("features.", "model."))
        # A model's limits are infinite where there is none.
        if any(w.isnan().any() for w in modelled.values()) or not all(
            w.isfinite().all() for w in own.values()
        ):
            raise InputError(path, "its weights are NaN or infinite", _TRAIN_AGAIN)
        shape = Architecture(Spaces.from_json(config["spaces"]), tuple(config["widths"]), config["encoder"])
        _check_size(path, EnsembleShape(1, shape.widths), own)
        model = _model(path, config, shape.spaces, modelled) if modelled else None
        return LearnedFeatures(shape, config["training"], own, str(path), model, encoder)


def _check_size(path: Path, shape: EnsembleShape, weights: dict[str, Tensor]) -> None:
    """A config must not ask for far more memory than its file fills."""
    asked = shape.members * sum(a * b for a, b in pairwise(shape.widths[:1] + shape.widths))
    if not 0 < asked <= 32 * sum(weight.numel() for weight in weights.values()):
        raise InputError(path, "its weights do not fit its config", _TRAIN_AGAIN)


def _model(path: Path, config: dict[str, Any], spaces: Spaces, weights: dict[str, Tensor]) -> TrainedModel:
    given = {"members": 1, "widths": config["model_widths"]} if config["format"] == 1 else config["model"]
    shape = EnsembleShape(**given | {"widths": tuple(given["widths"])})
    _check_size(path, shape, weights)
    if config["format"] == 1:
        return TrainedModel.of_format_1(spaces, shape.widths, weights)
    is_old = config["format"] == 2
    model = TrainedModel.of_format_2(spaces, shape, weights) if is_old else TrainedModel(shape, weights)
    with torch.random.fork_rng([]):
        model.network(spaces, torch.device("cpu"))
    return model
