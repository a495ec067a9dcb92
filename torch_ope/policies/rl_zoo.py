"""What an RL Zoo folder says of its agents: `Env_1/Env.zip` stands beside `Env_1/Env/config.yml`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from torch_ope.errors import InputError, reading


@dataclass(frozen=True)
class ZooRun:
    """`normalizer` is where the statistics belong; `normalizes` is whether observations need them."""

    env: str
    normalizer: Path
    normalizes: bool


def _unset(value: Any) -> bool:
    return value == [] or (isinstance(value, str) and value.lower() in ("", "null", "none", "~", "false"))


def find_zoo_run(checkpoint: Path) -> ZooRun | None:
    """The run that `checkpoint` belongs to, if its folder has RL Zoo's layout. Refuses wrapped agents."""
    folders = [path.parent for path in checkpoint.parent.glob("*/config.yml")]
    folders = [folder for folder in folders if re.search(r"-v\d+$", folder.name)]
    # Several agents may have been copied into one folder; then only the name pairs them.
    own = [folder for folder in folders if folder.name == checkpoint.stem]
    if not own and (len(folders) != 1 or re.search(r"-v\d+$", checkpoint.stem)):
        return None
    folder = (own or folders)[0]
    path = folder / "config.yml"
    with reading(path, "an RL Zoo config"):
        # BaseLoader ignores tags, so the OrderedDict arrives as its argument: a list of pairs of strings.
        parsed = yaml.load(path.read_bytes(), yaml.BaseLoader)
        config = dict(parsed[0] if isinstance(parsed, list) else parsed)
    for key in ("env_wrapper", "vec_env_wrapper", "frame_stack"):
        if not _unset(value := config.get(key, "")) and value != "1":
            raise InputError(
                checkpoint,
                f"it was trained with {key} {value} (see {path}), which is not supported",
                "Leave it out, or wrap it as an nn.Module that takes the log's observations",
            )
    normalize = config.get("normalize", "")
    rewards_only = re.search(r"norm_obs\W+false", str(normalize), re.IGNORECASE)
    return ZooRun(folder.name, folder / "vecnormalize.pkl", not (_unset(normalize) or rewards_only))
