"""From one checkpoint, or a live agent, to a policy."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_ope.errors import InputError, reading
from torch_ope.modules import copy_of
from torch_ope.observations import leaves
from torch_ope.options.policies import PolicySpec
from torch_ope.policies import runs
from torch_ope.policies.action_table import ActionTable
from torch_ope.policies.cleanrl import load_cleanrl
from torch_ope.policies.d3rlpy_agent import load_d3rlpy
from torch_ope.policies.factories import resolve
from torch_ope.policies.normalizer_search import LastStep, find_normalizer
from torch_ope.policies.rl_zoo import ZooRun, find_zoo_run
from torch_ope.policies.sb3 import SB3Policy
from torch_ope.policies.sb3_archive import Archive
from torch_ope.policies.sb3_build import build, check_spaces
from torch_ope.policies.torch_files import load_torch
from torch_ope.policies.vec_normalize import Statistics, from_state, load_normalizer
from torch_ope.policies.weights import members
from torch_ope.policies.wrappers import Wrappers


class Loaded(NamedTuple):
    """`env` is the one that its folder names."""

    policy: Any
    step: int | None = None
    normalizer: Path | None = None
    env: str | None = None
    notes: tuple[str, ...] = ()


def _chosen_normalizer(spec: PolicySpec) -> Path | None:
    name = str(spec.normalizer or "none")
    return None if name.lower() == "none" else Path(name).expanduser()


def _statistics(path: Path | None) -> Statistics | None:
    return None if path is None else load_normalizer(path)


def _without(spec: PolicySpec, source: object, *options: str) -> None:
    """Refuse options that this kind of policy would silently ignore."""
    for option in options:
        if _chosen_normalizer(spec) if option == "normalizer" else getattr(spec, option):
            cause = f"{option} applies to Stable-Baselines3 agents"
            raise InputError(
                source, cause, "Leave it out for this policy, and do that work inside its module"
            )


def _wrappers(spec: PolicySpec, zoo: ZooRun | None) -> Wrappers:
    frames, time_limit = (zoo.frames, zoo.time_limit) if zoo else (1, None)
    return Wrappers(spec.frame_stack or frames, spec.time_feature or time_limit, spec.stack_axis)


def _stable_baselines(path: Path, spec: PolicySpec, device: torch.device) -> Loaded:
    with path.open("rb") as file:
        archive = Archive.read(file, str(path))
    if archive.has_own_classes and spec.factory is not None:
        archive = replace(archive, classes={"features_extractor_class": resolve(spec.factory)})
    elif archive.has_own_classes and spec.allow_code:
        archive = replace(archive, classes=archive.unpickled_options())
    zoo, last = find_zoo_run(path, spec), archive.last_step
    agent, used = build(archive), last.used_vec_normalize(archive.observation_space)
    found = find_normalizer(path, last, used, zoo) if spec.normalizer is None else _chosen_normalizer(spec)
    policy = SB3Policy(agent, _statistics(found), _wrappers(spec, zoo), str(path)).to(device)
    policy.exploration_rate = float(archive.data.get("exploration_rate", 0.0))
    if (used, found, zoo, spec.normalizer) == (None, None, None, None):
        policy.unproven = last
    shared = zoo is not None and found == zoo.normalizer and path.stem != zoo.env
    notes = ("valued with the run's one normaliser, as RL Zoo would run it",) * shared
    return Loaded(policy, last.number, found, zoo.env if zoo else None, notes)


def _cleanrl(path: Path, spec: PolicySpec, device: torch.device) -> Loaded:
    if spec.factory is not None:
        return _torch(path, spec, device)
    found = _chosen_normalizer(spec)
    return Loaded(
        load_cleanrl(path, _statistics(found), spec.normalizer is not None).to(device), normalizer=found
    )


def _d3rlpy(path: Path, spec: PolicySpec, device: torch.device) -> Loaded:
    _without(spec, path, "normalizer")
    return Loaded(load_d3rlpy(path, scaled=spec.normalizer is None).to(device))


def _torch(path: Path, spec: PolicySpec, device: torch.device) -> Loaded:
    _without(spec, path, "normalizer")
    return Loaded(load_torch(path, spec, device))


def _table(path: Path, spec: PolicySpec, device: torch.device) -> Loaded:
    _without(spec, path, "normalizer")
    return Loaded(ActionTable(path))


_Loader = Callable[[Path, PolicySpec, torch.device], Loaded]
_FORMATS: dict[str, tuple[str, _Loader]] = {
    ".zip": ("a Stable-Baselines3 checkpoint", _stable_baselines),
    ".cleanrl_model": ("a CleanRL model", _cleanrl),
    ".d3": ("a d3rlpy model", _d3rlpy),
    **dict.fromkeys(runs.TORCH_SUFFIXES, ("a PyTorch file", _torch)),
    **dict.fromkeys((".npz", ".hdf5", ".h5", ".csv", ".tsv", ".parquet"), ("a table of actions", _table)),
}


def kind_of(path: Path) -> tuple[str, _Loader]:
    """By what a zip holds, since either library saves under any name; otherwise by the suffix."""
    by_suffix = _FORMATS.get(path.suffix.lower(), _FORMATS[".zip"])
    with reading(path, by_suffix[0]), path.open("rb") as file:
        names = members(file, path)
    if "policy.pth" in names:
        return _FORMATS[".zip"]
    if any(name.endswith("/constants.pkl") for name in names):
        cause = "it is TorchScript, from torch.jit or d3rlpy's save_policy, which torch no longer reads"
        remedy = "Give what d3rlpy's save wrote, a state dict with --factory, or a torch.export program"
        raise InputError(path, cause, remedy)
    from_torch = any(name.endswith(("/data.pkl", "/archive_format")) for name in names)
    return _FORMATS[".pt"] if from_torch and by_suffix is _FORMATS[".zip"] else by_suffix


def from_file(path: Path, spec: PolicySpec, device: torch.device) -> Loaded:
    kind, load = kind_of(path)
    if load is not _stable_baselines:
        _without(spec, path, "frame_stack", "time_feature", "stack_axis")
    with reading(path, kind):
        return load(path, spec, device)


def _live_stable_baselines(model: Any, spec: PolicySpec, device: torch.device) -> Loaded:
    """A model, its policy module, or the actor or Q-network in that. Each is itself left untouched."""
    name, agent = type(model).__name__, getattr(model, "policy", model)
    check_spaces(agent.observation_space, agent.action_space, name)
    seen, original = (getattr(model, key, None) for key in ("_last_obs", "_last_original_obs"))
    last = LastStep(
        getattr(model, "num_timesteps", 0),
        getattr(model, "n_envs", 1),
        hasattr(model, "buffer_size"),
        *({} if batch is None else leaves(batch) for batch in (seen, original)),
    )
    wrapper = getattr(model, "get_vec_normalize_env", lambda: None)()
    used: bool | None = False
    if spec.normalizer is not None:
        statistics = _statistics(_chosen_normalizer(spec))
    elif wrapper is not None:
        statistics = from_state(vars(wrapper), vars, name)
    else:
        statistics, used = None, last.used_vec_normalize(agent.observation_space)
    if used:
        cause = "it was trained with VecNormalize, but has no such environment now"
        raise InputError(name, cause, "Name the statistics with normalizer=FILE")
    policy = SB3Policy(copy_of(agent), statistics, _wrappers(spec, None), name).to(device)
    policy.exploration_rate = float(getattr(model, "exploration_rate", 0.0))
    policy.unproven = last if used is None else None
    return Loaded(policy, getattr(model, "num_timesteps", None))


def from_object(policy: Any, spec: PolicySpec, device: torch.device) -> Loaded:
    if hasattr(policy, "get_vec_normalize_env") or hasattr(policy, "unscale_action"):
        return _live_stable_baselines(policy, spec, device)
    name = type(policy).__name__
    if not callable(policy):
        cause = f"an entry of type {name} is not a policy"
        raise InputError("--policies", cause, "Give a path, or an nn.Module")
    _without(spec, name, "normalizer", "frame_stack", "time_feature", "stack_axis")
    return Loaded(policy)
