"""From what users pass as `policies` to named `Target`s."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from torch_ope.errors import InputError
from torch_ope.modules import copy_of, usual_precision
from torch_ope.options.policies import PolicySpec
from torch_ope.options.signatures import takes
from torch_ope.policies import runs
from torch_ope.policies.agent import Agent
from torch_ope.policies.formats.base import Loaded
from torch_ope.policies.formats.data_frames import ColumnPolicy
from torch_ope.policies.formats.file_names import named_step, numbered_step
from torch_ope.policies.formats.registry import from_file, from_object
from torch_ope.policies.protocol import Policy
from torch_ope.policies.recurrent import with_its_state
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces


class Predictor(Protocol):
    """A live model, such as one of Stable-Baselines3."""

    def predict(self, *args: Any, **kwargs: Any) -> Any: ...


PolicyLike = str | os.PathLike[str] | Mapping[str, Any] | Policy | Predictor | Target
"""A path, a policy, a live Stable-Baselines3 model, or a mapping of `path` or `policy` and options."""


@dataclass(frozen=True)
class LoadArguments(PolicySpec):
    """Those of `load_policies`. The options apply to each entry that does not set its own."""

    policies: PolicyLike | Iterable[PolicyLike]
    device: str | torch.device = "cpu"


@takes(LoadArguments)
@usual_precision()
def load_policies(given: LoadArguments) -> list[Target]:
    """Load each entry in the order given, a folder's checkpoints in step order, under distinct names."""
    policies, device = given.policies, given.device
    defaults = {field.name: getattr(given, field.name) for field in fields(PolicySpec)}
    single = isinstance(policies, str | Mapping) or not isinstance(policies, Iterable)
    single = single or callable(policies) or hasattr(policies, "predict")
    entries: list[Any] = [policies] if single else list(policies)  # type: ignore[arg-type]
    if not entries:
        raise InputError("--policies", "none were given", "Name a checkpoint or a run's folder")
    read: dict[str, Loaded] = {}
    targets = [target for entry in entries for target in _load(entry, defaults, read)]
    return runs.with_distinct_names(_on_device(targets, torch.device(device)))


def _on_device(targets: list[Target], device: torch.device) -> list[Target]:
    """The targets, with a copy on `device` of each network that was loaded. A user's own stays put."""
    place, moved = torch.empty(0, device=device).device, {}
    for target in targets:
        network = target.policy
        if not isinstance(network, nn.Module if target.path else Agent) or id(network) in moved:
            continue
        if any(tensor.device != place for tensor in network.state_dict().values()):
            moved[id(network)] = copy_of(network).to(place)
    return [replace(target, policy=moved.get(id(target.policy), target.policy)) for target in targets]


def _load(entry: Any, defaults: dict[str, Any], read: dict[str, Loaded]) -> list[Target]:
    if isinstance(entry, Target):
        if given := [
            key for key, value in defaults.items() if value and key not in ("factory", "allow_code")
        ]:
            cause = f"it is already loaded, so {given[0]} cannot be applied to it"
            raise InputError(entry.source, cause, f"Pass {given[0]} to load_policies instead")
        return [entry]
    if not isinstance(entry, Mapping):
        entry = {"path" if isinstance(entry, str | os.PathLike) else "policy": entry}
    options = {key: value for key, value in [*defaults.items(), *entry.items()] if value is not None}
    policy = options.pop("policy", None)
    known = [field.name for field in fields(PolicySpec)]
    if unknown := [key for key in entry if key not in (*known, "policy")]:
        raise InputError("--policies", f"'{unknown[0]}' is not an option", f"Use {', '.join(known)}")
    spec = PolicySpec(**options)
    if sum(source is not None for source in (spec.path, policy, spec.column)) != 1:
        raise InputError(
            "--policies", "an entry needs either a path or a policy, or a column", "Give exactly one"
        )
    if spec.column is not None:
        name = str(spec.column)
        return [_target(Loaded(ColumnPolicy(name)), spec, name, name, None)]
    if spec.path is None:
        name = getattr(policy, "__name__", type(policy).__name__) if spec.inputs else type(policy).__name__
        return [_target(from_object(policy, spec), spec, name, name, None)]

    path = Path(str(spec.path)).expanduser()
    if not path.is_dir():
        if not path.exists() and (zipped := Path(f"{path}.zip")).exists():
            path = zipped
        return [_from_file(path, spec, read)]
    files = runs.checkpoints_in(path)
    if spec.name is None or len(files) == 1:
        targets = [_from_file(file, spec, read) for file in files]
    else:
        named = (_from_file(file, replace(spec, name=f"{spec.name}/{file.stem}"), read) for file in files)
        targets = [replace(target, run=str(spec.name)) for target in named]
    return sorted(targets, key=lambda target: target.step or 0)


def _target(loaded: Loaded, spec: PolicySpec, name: str, run: str, path: Path | None) -> Target:
    """Attach the options to the policy. Unless the user named it, its name shows how it acts."""
    policy, notes = loaded.policy, loaded.notes
    stochastic, epsilon = bool(spec.stochastic), spec.epsilon or 0.0
    if stochastic and isinstance(policy, Agent):
        # As in their libraries, a Q-network explores at any saved rate, and a deterministic actor never.
        stochastic, epsilon = policy.is_distribution, epsilon + (1 - epsilon) * policy.exploration_rate
        notes += policy.sampling_notes
    manner = " stochastic" * bool(spec.stochastic)
    manner += f" epsilon={spec.epsilon:g}" if spec.epsilon else ""
    manner += f" noise={spec.action_noise:g}" if spec.action_noise else ""
    spaces, env = None, spec.env or loaded.env
    if all(getattr(policy, f"{kind}_space", None) is not None for kind in ("observation", "action")):
        spaces = Spaces.of(policy.observation_space, policy.action_space, path or name, env and str(env))
    named, numbered = (named_step(path), numbered_step(path)) if path else (None, None)
    return Target(
        with_its_state(policy, path or name),
        name=name + manner if spec.name is None else str(spec.name),
        run=run + manner,
        step=next((step for step in (spec.step, named, loaded.step, numbered) if step is not None), None),
        stochastic=stochastic,
        epsilon=epsilon,
        action_noise=spec.action_noise or 0.0,
        spaces=spaces,
        path=None if path is None else str(path),
        normalizer=None if loaded.normalizer is None else str(loaded.normalizer),
        notes=notes,
        scaled=loaded.scaled if spec.action_units is None else spec.action_units == "scaled",
    )


def _from_file(path: Path, spec: PolicySpec, read: dict[str, Loaded]) -> Target:
    """A file that is given twice, to act in two ways, is `read` once."""
    key = repr(replace(spec, path=str(path), name=None, stochastic=None, epsilon=None, action_noise=None))
    if key not in read:
        read[key] = from_file(path, spec)
    return _target(read[key], spec, path.stem, str(runs.run_of(path)), path)
