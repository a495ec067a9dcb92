"""robomimic's HDF5 files, in which each group of `data` is a demonstration."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torch_ope.data.arrays import natural_order
from torch_ope.data.formats.episodes import Episode, from_episodes
from torch_ope.data.names import roles
from torch_ope.data.recording import Recording
from torch_ope.errors import InputError
from torch_ope.observations import leaves
from torch_ope.options.logs import LogOptions

NAME = "robomimic dataset"


def recognises(data: Any) -> bool:
    demos = data.get("data") if isinstance(data, Mapping) else None
    return isinstance(demos, Mapping) and any(name.startswith("demo_") for name in demos)


def _episode(demo: Mapping[str, Any], chosen: list[str] | None, source: str) -> Episode:
    if missing := [name for name in ("obs", "actions", "rewards", "dones") if name not in demo]:
        cause = f"a demonstration lacks {', '.join(missing)}"
        raise InputError(source, cause, "Add them with robomimic's dataset_states_to_obs.py")
    now, following = demo["obs"], demo.get("next_obs")
    seen = leaves({key: now[key] for key in chosen or now}, source)
    if following is not None:
        last = leaves({key: following[key] for key in chosen or now}, source)
        seen = {key: np.concatenate([part, last[key][-1:]]) for key, part in seen.items()}
    return Episode(seen, demo["actions"], demo["rewards"], demo["dones"])


def read(stored: Mapping[str, Any], source: str, options: LogOptions) -> Recording:
    """A demonstration terminates at its first success. `observations` in `--columns` picks parts of `obs`."""
    demos, mapping = stored["data"], {"observations": (options.columns or {}).get("observations")}
    names = sorted((name for name in demos if name.startswith("demo_")), key=natural_order)
    chosen = roles(demos[names[0]].get("obs", ()), mapping, source).get("observations")
    episodes = [_episode(demos[name], chosen, source) for name in names]
    # `dones` may also mark the end of every demonstration. A sparse reward tells the successes from those.
    rewards = np.unique(np.concatenate([episode.rewards for episode in episodes]))
    if rewards.tolist() == [0, 1] and all(episode.terminated[-1:].all() for episode in episodes):
        episodes = [each._replace(terminated=each.terminated * each.rewards) for each in episodes]
    return from_episodes(episodes, source, NAME)
