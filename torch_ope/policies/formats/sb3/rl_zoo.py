"""What an RL Zoo folder says of its agents: `Env_1/Env.zip` stands beside `Env_1/Env/config.yml`."""

import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import yaml

from torch_ope.data.arrays import open_npz
from torch_ope.errors import InputError, reading
from torch_ope.limits import MOST_FRAMES, check_limit
from torch_ope.options.policies import PolicySpec
from torch_ope.spaces import task

_TIME_FEATURE = re.compile(r"(sb3_contrib|rl_zoo3|utils)\.[\w.]*TimeFeatureWrapper")
_FEWEST_AT_LIMIT = 3


@dataclass(frozen=True)
class ZooRun:
    """How RL Zoo ran an agent. Its statistics belong at `normalizer`, and are needed if it `normalizes`."""

    env: str
    normalizer: Path
    normalizes: bool
    frames: int
    time_limit: int | None


def _unset(value: Any) -> bool:
    return value == [] or (isinstance(value, str) and value.lower() in ("", "null", "none", "~", "false"))


def _words(value: Any) -> str:
    """A setting as text. YAML's aliases can make a small file a vast value, so nested ones are cut short."""
    return value if isinstance(value, str) else reprlib.Repr(maxlevel=2, maxdict=99, maxlist=99).repr(value)


def _settings(path: Path) -> dict[str, Any]:
    with reading(path, "an RL Zoo config"):
        # BaseLoader ignores tags, so the OrderedDict arrives as its argument: a list of pairs of strings.
        parsed = yaml.load(path.read_bytes(), yaml.BaseLoader)
        return dict(parsed[0] if isinstance(parsed, list) else parsed or {})


def _time_feature(config: dict[str, Any], checkpoint: Path) -> dict[str, Any] | None:
    """The options of a lone TimeFeatureWrapper, if there is one. Refuses other wrappers."""
    found = None
    for key in ("env_wrapper", "vec_env_wrapper"):
        value = config.get(key, "")
        for wrapper in [] if _unset(value) else value if isinstance(value, list) else [value]:
            name, options = next(iter(wrapper.items())) if isinstance(wrapper, dict) else (wrapper, {})
            # Its frames have a shape of their own, so a log that was not recorded through it cannot pass.
            if isinstance(name, str) and name.endswith(".AtariWrapper"):
                continue
            if found is not None or not isinstance(name, str) or not _TIME_FEATURE.fullmatch(name):
                raise InputError(
                    checkpoint,
                    f"it was trained with the {key} {name if isinstance(name, str) else reprlib.repr(name)}, "
                    "which is not supported",
                    "If the log was recorded through its wrappers, give it as {path: ..., wrapped: true}",
                )
            found = dict(options)
    return found


def _time_limit(config: dict[str, Any], options: dict[str, Any], folder: Path, checkpoint: Path) -> int:
    """The T of a TimeFeatureWrapper with these `options`. It prefers the environment's own time limit."""
    if not _unset(options.get("test_mode", "")):
        return 0
    arguments = _settings(folder / "args.yml") if (folder / "args.yml").exists() else {}
    for settings in (arguments, config):
        # A config may hold these as a mapping, or as the text of a Python expression.
        if given := re.search(r"max_episode_steps\W+(\d+)", _words(settings.get("env_kwargs", ""))):
            return int(given[1])
    registered = gymnasium.registry.get(folder.name)
    if registered is None and (evaluations := folder.parent / "evaluations.npz").exists():
        with reading(evaluations, "RL Zoo's evaluations"), open_npz(evaluations) as arrays:
            lengths = np.asarray(arrays["ep_lengths"])
        # Episodes pile up at a time limit, and nowhere else at the top of their range.
        if (lengths == lengths.max(initial=0)).sum() >= _FEWEST_AT_LIMIT:
            return int(lengths.max())
    versions = [spec for known, spec in gymnasium.registry.items() if task(known) == task(folder.name)]
    if registered or versions:
        return (registered or versions[-1]).max_episode_steps or int(options.get("max_steps", 1000))
    cause = f"it sees the time that is left, but the time limit of {folder.name} is not known here"
    raise InputError(checkpoint, cause, "Give it as {path: ..., time_feature: LIMIT}")


def find_zoo_run(checkpoint: Path, spec: PolicySpec) -> ZooRun | None:
    """The run that `checkpoint` belongs to, if its folder has RL Zoo's layout. A `wrapped` log needs none."""
    folders = [path.parent for path in checkpoint.parent.glob("*/config.yml")]
    folders = [folder for folder in folders if re.search(r"-v\d+$", folder.name)]
    # Several agents may have been copied into one folder; then only the name pairs them.
    own = [folder for folder in folders if folder.name == checkpoint.stem]
    if not own and (len(folders) != 1 or re.search(r"-v\d+$", checkpoint.stem)):
        return None
    folder = (own or folders)[0]
    path = folder / "config.yml"
    config, frames, time_limit = _settings(path), 1, None
    if not spec.wrapped:
        with reading(path, "an RL Zoo config"):
            frames = 1 if _unset(config.get("frame_stack", "")) else max(int(config["frame_stack"]), 1)
            if (options := _time_feature(config, checkpoint)) is not None:
                time_limit = spec.time_feature or _time_limit(config, options, folder, checkpoint)
    check_limit(path, frames, MOST_FRAMES, "stacked frames", "Correct frame_stack")
    normalize = config.get("normalize", "")
    normalizes = not (_unset(normalize) or re.search(r"norm_obs\W+false", _words(normalize), re.IGNORECASE))
    return ZooRun(folder.name, folder / "vecnormalize.pkl", normalizes, frames, time_limit)
