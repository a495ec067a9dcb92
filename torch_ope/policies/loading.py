"""From what users pass as `policies` to named `Target`s."""

import io
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from torch_ope.errors import InputError, reading
from torch_ope.options import PolicySpec
from torch_ope.policies import runs
from torch_ope.policies.protocol import Policy
from torch_ope.policies.rl_zoo import find_zoo_run
from torch_ope.policies.sb3 import SB3Policy
from torch_ope.policies.sb3_archive import Archive
from torch_ope.policies.target import Target
from torch_ope.policies.vec_normalize import Normalizer, load_normalizer, one_set_of_statistics
from torch_ope.spaces import Spaces, supported, supported_observations

PolicyLike = str | os.PathLike[str] | Mapping[str, Any] | Policy | Target
"""A path, a policy, a live Stable-Baselines3 model, or a mapping of `path` or `policy` and options."""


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
    targets = [target for entry in entries for target in _load(entry, defaults, device)]
    return _with_distinct_names(targets)


def _load(entry: Any, defaults: dict[str, Any], device: str | torch.device) -> list[Target]:
    if isinstance(entry, Target):
        if given := [key for key, value in defaults.items() if value]:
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
        return [_from_object(policy, spec, device)]

    path = Path(str(spec.path)).expanduser()
    if not path.is_dir():
        if not path.exists() and (zipped := Path(f"{path}.zip")).exists():
            path = zipped
        return [_from_file(path, spec, device)]
    files = runs.checkpoints_in(path)
    if spec.name is None or len(files) == 1:
        targets = [_from_file(file, spec, device) for file in files]
    else:
        named = (_from_file(file, replace(spec, name=f"{spec.name}/{file.stem}"), device) for file in files)
        targets = [replace(target, run=str(spec.name)) for target in named]
    return sorted(targets, key=lambda target: target.step or 0)


def _target(policy: Any, spec: PolicySpec, name: str, run: str, step: int | None, **more: Any) -> Target:
    """Attach the options to `policy`. Unless the user named it, its name shows how it acts."""
    stochastic, epsilon = bool(spec.stochastic), spec.epsilon or 0.0
    if stochastic and isinstance(policy, SB3Policy):
        if policy.uses_sde:
            raise InputError(
                more.get("path", name),
                "its gSDE noise lasts across steps, so its samples are not a Markov policy",
                "Evaluate its deterministic action, or use action_noise",
            )
        # As in `predict`, a Q-network explores at its saved rate, and a deterministic actor does not at all.
        stochastic, epsilon = policy.is_distribution, epsilon + (1 - epsilon) * policy.exploration_rate
    manner = " stochastic" * bool(spec.stochastic)
    manner += f" epsilon={spec.epsilon:g}" if spec.epsilon else ""
    manner += f" noise={spec.action_noise:g}" if spec.action_noise else ""
    spaces = None
    if hasattr(policy, "observation_space") and hasattr(policy, "action_space"):
        observation = supported_observations(policy.observation_space, name)
        action = supported(policy.action_space, name)
        spaces = Spaces(observation, action, None if spec.env is None else str(spec.env))
    return Target(
        policy,
        name=name + manner if spec.name is None else str(spec.name),
        run=run + manner,
        step=step if spec.step is None else spec.step,
        stochastic=stochastic,
        epsilon=epsilon,
        action_noise=spec.action_noise or 0.0,
        spaces=spaces,
        **more,
    )


def _chosen_normalizer(spec: PolicySpec) -> Path | None:
    return None if str(spec.normalizer).lower() == "none" else Path(str(spec.normalizer)).expanduser()


def _from_file(path: Path, spec: PolicySpec, device: str | torch.device) -> Target:
    with reading(path, "a Stable-Baselines3 checkpoint"), path.open("rb") as file:
        archive = Archive.read(file, str(path))
        zoo = find_zoo_run(path)
        found = (
            runs.find_normalizer(path, archive, zoo) if spec.normalizer is None else _chosen_normalizer(spec)
        )
        policy = SB3Policy(archive, None if found is None else load_normalizer(found))
    step = runs.named_step(path)
    notes: tuple[str, ...] = ()
    if zoo is not None:
        spec = replace(spec, env=spec.env or zoo.env)
        if found == zoo.normalizer and path.stem != zoo.env:
            notes = ("valued with the run's one normaliser, as RL Zoo would run it",)
    folder = Path(os.path.normpath(path.absolute())).parent
    return _target(
        policy.to(device),
        spec,
        path.stem,
        str(folder / runs.series(path)) if _several_series(folder) else str(folder),
        archive.step if step is None else step,
        path=str(path),
        normalizer=None if found is None else str(found),
        notes=notes,
    )


def _several_series(folder: Path) -> bool:
    return len({runs.series(path) for path in folder.glob("*_steps.zip")}) > 1


def _from_object(policy: Any, spec: PolicySpec, device: str | torch.device) -> Target:
    name, step = type(policy).__name__, None
    if hasattr(policy, "get_vec_normalize_env"):
        # A live Stable-Baselines3 model takes the same route as its file, and is itself left untouched.
        buffer = io.BytesIO()
        policy.save(buffer)
        archive, wrapper = Archive.read(buffer, name), policy.get_vec_normalize_env()
        normalizer = None
        if spec.normalizer is not None:
            chosen = _chosen_normalizer(spec)
            normalizer = None if chosen is None else load_normalizer(chosen)
        elif wrapper is not None and wrapper.norm_obs:
            running = one_set_of_statistics(wrapper.obs_rms, name)
            normalizer = Normalizer(
                running.mean, running.var, wrapper.epsilon, wrapper.clip_obs, running.count
            )
        elif wrapper is None and archive.used_vec_normalize:
            cause = "it was trained with VecNormalize, but has no such environment now"
            raise InputError(name, cause, "Name the statistics with normalizer=FILE")
        policy, step = SB3Policy(archive, normalizer).to(device), archive.step
    elif not callable(policy):
        raise InputError(
            "--policies", f"an entry of type {name} is not a policy", "Give a path, or an nn.Module"
        )
    elif spec.normalizer is not None and _chosen_normalizer(spec) is not None:
        raise InputError(
            name, "normalizer applies to Stable-Baselines3 agents", "Normalise inside the module"
        )
    return _target(policy, spec, name, name, step)


def _with_distinct_names(targets: list[Target]) -> list[Target]:
    """Prefix clashing names with the folders that tell them apart, then number any that still clash."""
    names = [target.name for target in targets]
    for name, count in Counter(names).items():
        clashing = [i for i, target in enumerate(targets) if target.name == name and target.path]
        if count > 1 and clashing:
            folders = [Path(str(targets[i].path)).resolve().parent for i in clashing]
            shared = Path(os.path.commonpath(folders))
            for i, folder in zip(clashing, folders, strict=True):
                names[i] = "/".join([*folder.relative_to(shared).parts, name])
    taken: set[str] = set()
    for i, name in enumerate(names):
        number = 1
        while names[i] in taken:
            number += 1
            names[i] = f"{name} #{number}"
        taken.add(names[i])
    return [replace(target, name=name) for target, name in zip(targets, names, strict=True)]
