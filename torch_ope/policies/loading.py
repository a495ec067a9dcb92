"""From what users pass as `policies` to named `Target`s."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import nn

from torch_ope.errors import InputError
from torch_ope.modules import usual_precision
from torch_ope.options.policies import PolicySpec
from torch_ope.policies import runs
from torch_ope.policies.agent import Agent
from torch_ope.policies.formats import Loaded, from_file, from_object
from torch_ope.policies.protocol import Policy
from torch_ope.policies.sb3 import SB3Policy
from torch_ope.policies.target import Target
from torch_ope.policies.weights import refuse_recurrent
from torch_ope.spaces import Spaces

PolicyLike = str | os.PathLike[str] | Mapping[str, Any] | Policy | Target
"""A path, a policy, a live Stable-Baselines3 model, or a mapping of `path` or `policy` and options."""


@usual_precision()
def load_policies(
    policies: PolicyLike | Iterable[PolicyLike], device: str | torch.device = "cpu", **defaults: Any
) -> list[Target]:
    """Load each entry in the order given, a folder's checkpoints in step order, under distinct names.

    `defaults` are `PolicySpec` options for the entries that do not set their own.
    """
    single = isinstance(policies, str | Mapping) or callable(policies) or not isinstance(policies, Iterable)
    entries: list[Any] = [policies] if single else list(policies)  # type: ignore[arg-type]
    if not entries:
        raise InputError("--policies", "none were given", "Name a checkpoint or a run's folder")
    read: dict[str, Loaded] = {}
    targets = [target for entry in entries for target in _load(entry, defaults, torch.device(device), read)]
    return _with_distinct_names(targets)


def _load(
    entry: Any, defaults: dict[str, Any], device: torch.device, read: dict[str, Loaded]
) -> list[Target]:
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
    if (spec.path is None) == (policy is None):
        raise InputError("--policies", "an entry needs either a path or a policy", "Give exactly one")
    if spec.path is None:
        name = type(policy).__name__
        return [_target(from_object(policy, spec, device), spec, name, name, None)]

    path = Path(str(spec.path)).expanduser()
    if not path.is_dir():
        if not path.exists() and (zipped := Path(f"{path}.zip")).exists():
            path = zipped
        return [_from_file(path, spec, device, read)]
    files = runs.checkpoints_in(path)
    if spec.name is None or len(files) == 1:
        targets = [_from_file(file, spec, device, read) for file in files]
    else:
        named = (
            _from_file(file, replace(spec, name=f"{spec.name}/{file.stem}"), device, read) for file in files
        )
        targets = [replace(target, run=str(spec.name)) for target in named]
    return sorted(targets, key=lambda target: target.step or 0)


def _target(loaded: Loaded, spec: PolicySpec, name: str, run: str, path: Path | None) -> Target:
    """Attach the options to the policy. Unless the user named it, its name shows how it acts."""
    policy, stochastic, epsilon = loaded.policy, bool(spec.stochastic), spec.epsilon or 0.0
    if isinstance(policy, nn.Module):
        refuse_recurrent(policy.state_dict(), path or name)
    if stochastic and isinstance(policy, SB3Policy) and policy.uses_sde:
        raise InputError(
            path or name,
            "its gSDE noise lasts across steps, so its samples are not a Markov policy",
            "Evaluate its deterministic action, or use action_noise",
        )
    if stochastic and isinstance(policy, Agent):
        # As in their libraries, a Q-network explores at any saved rate, and a deterministic actor never.
        stochastic, epsilon = policy.is_distribution, epsilon + (1 - epsilon) * policy.exploration_rate
    manner = " stochastic" * bool(spec.stochastic)
    manner += f" epsilon={spec.epsilon:g}" if spec.epsilon else ""
    manner += f" noise={spec.action_noise:g}" if spec.action_noise else ""
    spaces, env = None, spec.env or loaded.env
    if all(getattr(policy, f"{kind}_space", None) is not None for kind in ("observation", "action")):
        spaces = Spaces.of(policy.observation_space, policy.action_space, path or name, env and str(env))
    named, numbered = (runs.named_step(path), runs.numbered_step(path)) if path else (None, None)
    return Target(
        policy,
        name=name + manner if spec.name is None else str(spec.name),
        run=run + manner,
        step=next((step for step in (spec.step, named, loaded.step, numbered) if step is not None), None),
        stochastic=stochastic,
        epsilon=epsilon,
        action_noise=spec.action_noise or 0.0,
        spaces=spaces,
        path=None if path is None else str(path),
        normalizer=None if loaded.normalizer is None else str(loaded.normalizer),
        notes=loaded.notes,
    )


def _from_file(path: Path, spec: PolicySpec, device: torch.device, read: dict[str, Loaded]) -> Target:
    """A file that is given twice, to act in two ways, is `read` once."""
    key = repr(replace(spec, path=str(path), name=None, stochastic=None, epsilon=None, action_noise=None))
    if key not in read:
        read[key] = from_file(path, spec, device)
    folder = Path(os.path.normpath(path.absolute())).parent
    run = folder / runs.series(path) if _several_series(folder) else folder
    return _target(read[key], spec, path.stem, str(run), path)


def _several_series(folder: Path) -> bool:
    return len({runs.series(path) for path in folder.glob("*_steps.zip")}) > 1


def _with_distinct_names(targets: list[Target]) -> list[Target]:
    """Where runs share a name, put each file's folder before its name. Then number any that still clash."""
    names = [target.name for target in targets]
    folders = {i: Path(target.path).resolve().parent for i, target in enumerate(targets) if target.path}
    homes: dict[str, set[Path]] = {}
    for i, folder in folders.items():
        homes.setdefault(names[i], set()).add(folder)
    clashing = [folder for found in homes.values() if len(found) > 1 for folder in found]
    for i, folder in folders.items() if clashing else ():
        if len(homes[names[i]]) > 1 or names[i].startswith(Path(targets[i].source).stem):
            names[i] = "/".join([*distinguishing_parts(folder, clashing), names[i]])
    return [replace(target, name=name) for target, name in zip(targets, distinct(names), strict=True)]


def distinguishing_parts(folder: PurePath, among: Sequence[PurePath]) -> list[str]:
    """The parts of `folder` below what those folders share. On two Windows drives they share nothing."""
    levels = zip(*(other.parts for other in among), strict=False)
    shared = tuple(part for part, *_ in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    parts = folder.parts[len(shared) :] if folder.parts[: len(shared)] == shared else folder.parts[-1:]
    return [part.strip(":\\/") for part in parts]


def distinct(names: list[str]) -> list[str]:
    """With a number after each repeat."""
    taken: dict[str, None] = {}
    for name in names:
        numbered = (name if number == 1 else f"{name} #{number}" for number in itertools.count(1))
        taken[next(each for each in numbered if each not in taken)] = None
    return list(taken)
