"""Loading a Stable-Baselines3 agent from its zip, or from the live model."""

from dataclasses import replace
from typing import Any

from torch_ope.errors import InputError
from torch_ope.modules import copy_of
from torch_ope.observations import leaves
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.factories import resolve
from torch_ope.policies.formats.base import Checkpoint, Format, Loaded
from torch_ope.policies.formats.sb3.archive import Archive
from torch_ope.policies.formats.sb3.build import build, check_spaces
from torch_ope.policies.formats.sb3.mujoco_versions import old_layout
from torch_ope.policies.formats.sb3.normalizer_search import LastStep, find_normalizer
from torch_ope.policies.formats.sb3.policy import RecurrentSB3Policy, SB3Policy
from torch_ope.policies.formats.sb3.rl_zoo import ZooRun, find_zoo_run
from torch_ope.policies.formats.sb3.wrappers import Wrappers
from torch_ope.policies.normalizers import from_state, load_normalizer, normalizers


def _wrappers(spec: PolicySpec, zoo: ZooRun | None) -> Wrappers:
    frames, time_limit = (zoo.frames, zoo.time_limit) if zoo else (1, None)
    return Wrappers(spec.frame_stack or frames, spec.time_feature or time_limit, spec.stack_axis)


def _kind(agent: Any) -> type[SB3Policy]:
    return RecurrentSB3Policy if hasattr(agent, "lstm_actor") else SB3Policy


def _from_zip(checkpoint: Checkpoint, spec: PolicySpec) -> Loaded:
    path = checkpoint.path
    archive = Archive.read(path)
    if archive.has_own_classes and spec.factory is not None:
        archive = replace(archive, classes={"features_extractor_class": resolve(spec.factory)})
    elif archive.has_own_classes and spec.allow_code:
        archive = replace(archive, classes=archive.unpickled_options())
    zoo, last = find_zoo_run(path, spec), archive.last_step
    agent, used = build(archive), last.used_vec_normalize(archive.observation_space)
    found = find_normalizer(path, last, used, zoo) if spec.normalizer is None else spec.normalizer_file
    policy = _kind(agent)(agent, load_normalizer(found), _wrappers(spec, zoo), str(path))
    policy.exploration_rate = float(archive.data.get("exploration_rate", 0.0))
    if zoo is not None and policy.wrappers.frames == 1:
        own = normalizers(policy.normalizer).get("")
        trained_on = last.seen.get("") if own is None else own.mean.numpy()[None]
        policy.layout = old_layout(zoo.env, policy.observation_space.shape, trained_on)
    if (used, found, zoo, spec.normalizer) == (None, None, None, None):
        policy.unproven = last
    shared = zoo is not None and found == zoo.normalizer and path.stem != zoo.env
    notes = ("valued with the run's one normaliser, as RL Zoo would run it",) * shared
    return Loaded(policy, last.number, found, zoo.env if zoo else None, notes)


def _from_model(model: Any, spec: PolicySpec) -> Loaded:
    """A copy of a model's policy. `model` may also be that policy, or the actor or Q-network in it."""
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
        statistics = load_normalizer(spec.normalizer_file)
    elif wrapper is not None:
        statistics = from_state(vars(wrapper), vars, name)
    else:
        statistics, used = None, last.used_vec_normalize(agent.observation_space)
    if used:
        cause = "it was trained with VecNormalize, but has no such environment now"
        raise InputError(name, cause, "Name the statistics with normalizer=FILE")
    policy = _kind(agent)(copy_of(agent).cpu(), statistics, _wrappers(spec, None), name)
    policy.exploration_rate = float(getattr(model, "exploration_rate", 0.0))
    policy.unproven = last if used is None else None
    return Loaded(policy, getattr(model, "num_timesteps", None))


FILE = Format[Checkpoint](
    "a Stable-Baselines3 checkpoint",
    lambda checkpoint: "policy.pth" in checkpoint.members,
    _from_zip,
    (".zip",),
    ("normalizer", "frame_stack", "time_feature", "stack_axis"),
)
OBJECT = Format[Any](
    "a Stable-Baselines3 model",
    lambda model: hasattr(model, "get_vec_normalize_env") or hasattr(model, "unscale_action"),
    _from_model,
    options=FILE.options,
)
