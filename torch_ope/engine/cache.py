"""Saved estimates, and the keys of the policies and features that they depend on."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from torch_ope.engine.fits import PolicyFit
from torch_ope.features.learned import LearnedFeatures
from torch_ope.features.representation import Part, Representation
from torch_ope.linear.kernels import is_bare
from torch_ope.policies.agent import Agent
from torch_ope.policies.target import Target
from torch_ope.results import PolicyResult
from torch_ope.store import Saved, Store, digest
from torch_ope.uncertainty.assessment import Estimate
from torch_ope.uncertainty.sampling import Error

_KNOWN_CODE = ("torch", "torch_ope", "stable_baselines3", "sb3_contrib")


@cache
def code_digest() -> str:
    """A hash of this package's own source, since any change there may change an estimate."""
    return digest([file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def is_known_code(target: Target) -> bool:
    """Whether it was rebuilt from libraries' layers alone, and so runs none of its user's code."""
    return isinstance(target.policy, Agent) and all(
        type(part).__module__.partition(".")[0] in _KNOWN_CODE and is_bare(part)
        for part in target.policy.modules()
    )


def policy_key(target: Target) -> str | None:
    """A hash of how a policy acts. None if it runs its user's code, which could change unseen."""
    agent = target.policy
    if not isinstance(agent, Agent) or not is_known_code(target):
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
    """A hash of the features. By default None for any that run their user's code."""

    def key(part: Part) -> str | None:
        if isinstance(learned := part.network, LearnedFeatures):
            shape, tensors = learned.architecture, (learned.weights[name] for name in sorted(learned.weights))
            return digest((shape.widths, shape.encoder), tensors)
        if part.network is not None:
            return of_network(part.network)
        return of_policy(part.lender) if part.lender else part.kind

    keys = [(key(part), part.kind, part.argument, part.size) for part in features.parts]
    model = features.model.weights if features.model else {}
    if not all(each[0] for each in keys):
        return None
    return digest((keys, features.components), (model[name] for name in sorted(model)))


class Cache:
    """Estimates in a `Store`."""

    def __init__(self, folder: Path, context: object, device: torch.device) -> None:
        self.store, self._device = Store[Saved](folder, context), device

    def get(self, key: str) -> Estimate | None:
        if (kept := self.store.get(key)) is None:
            return None
        (result, own), tensors = kept
        error = None if own is None else Error(tensors["shared"].to(self._device), own, tensors["signature"])
        return Estimate(PolicyResult.from_fields(result | {"fit": PolicyFit.read(tensors, "fit.")}), error)

    def put(self, key: str, estimate: Estimate) -> None:
        error, fit = estimate.error, estimate.result.fit
        fields = [asdict(estimate.result), error and error.own]
        tensors = {"shared": error.shared, "signature": error.signature} if error else {}
        self.store.put(key, Saved(fields, tensors | (fit.tensors("fit.") if fit else {})))
