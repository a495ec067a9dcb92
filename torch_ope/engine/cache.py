"""Finished estimates on disk, so that evaluating one more checkpoint costs only its own part."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from torch_ope.errors import InputError, reading
from torch_ope.features.learned import LearnedFeatures
from torch_ope.features.representation import Part, Representation
from torch_ope.files import atomic, writing
from torch_ope.policies.agent import Agent
from torch_ope.policies.target import Target
from torch_ope.results import PolicyResult, plain
from torch_ope.uncertainty.assessment import Estimate
from torch_ope.uncertainty.sampling import Error

FORMAT = 1
_SUFFIX = ".torch_ope_estimate"
_KNOWN_CODE = ("torch", "torch_ope", "stable_baselines3", "sb3_contrib")


def digest(text: object, tensors: Iterable[Tensor] = ()) -> str:
    found = hashlib.sha256(repr(text).encode())
    for tensor in tensors:
        found.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()[:24]


@cache
def code_digest() -> str:
    """Of this package's own source, since any change there may change an estimate."""
    return digest([file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def policy_key(target: Target) -> str | None:
    """None for a policy that runs its user's code, which could change unseen."""
    agent = target.policy
    if not isinstance(agent, Agent):
        return None
    if any(type(part).__module__.partition(".")[0] not in _KNOWN_CODE for part in agent.modules()):
        return None
    acting = target.stochastic, target.epsilon, target.action_noise, target.notes
    return digest((agent.architecture(), acting), agent.tensors().values())


def _unknown(_: object) -> None:
    return None


def features_key(
    features: Representation,
    of_policy: Callable[[Target], str | None] = policy_key,
    of_network: Callable[[Any], str | None] = _unknown,
) -> str | None:
    """By default None for any that run their user's code."""

    def key(part: Part) -> str | None:
        if isinstance(learned := part.network, LearnedFeatures):
            shape, tensors = learned.architecture, (learned.weights[name] for name in sorted(learned.weights))
            return digest((shape.widths, shape.model_widths, shape.encoder), tensors)
        if part.network is not None:
            return of_network(part.network)
        return of_policy(part.lender) if part.lender else part.kind

    keys = [(key(part), part.kind, part.argument, part.size) for part in features.parts]
    return digest((keys, features.components)) if all(each[0] for each in keys) else None


def recall(path: Path) -> tuple[Any, dict[str, Tensor]] | None:
    """What `remember` wrote. A damaged file counts as a missing one."""
    with suppress(InputError), reading(path, "saved work"), safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["fields"]), tensors
    return None


def remember(path: Path, fields: Any, tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"fields": json.dumps(fields, default=plain)}))


class Cache:
    """The estimates in `folder` that were made in the same `context`. Any others are removed."""

    def __init__(self, folder: Path, context: object, device: torch.device) -> None:
        self._folder, self._prefix, self._device = folder, f"{digest((FORMAT, context))}-", device
        self._pruned = False

    def keys(self) -> list[str]:
        files = self._folder.glob(f"{self._prefix}*{_SUFFIX}")
        return sorted(file.stem.removeprefix(self._prefix) for file in files)

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._prefix}{key}{_SUFFIX}"

    def drop(self, key: str) -> None:
        with writing(self._folder):
            self._path(key).unlink(missing_ok=True)

    def get(self, key: str) -> Estimate | None:
        if (kept := recall(self._path(key))) is None:
            return None
        (result, own), tensors = kept
        error = None if own is None else Error(tensors["shared"].to(self._device), own)
        return Estimate(PolicyResult.from_fields(result), error)

    def put(self, key: str, estimate: Estimate) -> None:
        error = estimate.error
        fields = [asdict(estimate.result), error and error.own]
        remember(self._path(key), fields, {"shared": error.shared} if error else {})
        if not self._pruned:
            self._pruned = True
            with writing(self._folder):
                for file in self._folder.glob(f"*{_SUFFIX}"):
                    if not file.name.startswith(self._prefix):
                        file.unlink()
