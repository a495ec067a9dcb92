"""The `.h5` files that d3rlpy dumps: an episode at a time from 2.0, and as whole arrays before."""

from collections.abc import Mapping
from itertools import count, pairwise, takewhile
from typing import Any

import numpy as np

from torch_ope.data.formats.episodes import Episode, from_episodes
from torch_ope.data.recording import Recording
from torch_ope.data.streaming import picked
from torch_ope.options.logs import LogOptions

NAME = "d3rlpy dataset"


def recognises(data: Any) -> bool:
    """The files of 1.1, which have a `version`, are plain named arrays and are left to that reader."""
    return isinstance(data, Mapping) and ({"num_episodes", "columns"} <= data.keys() or _is_before_1_1(data))


def _is_before_1_1(arrays: Mapping[str, Any]) -> bool:
    return "discrete_action" in arrays and "terminals" in arrays and "version" not in arrays


def _read_before_1_1(arrays: Mapping[str, Any], source: str) -> Recording:
    """A row holds the reward and the flag of arriving at its observation, so they stand one row late."""
    observations, terminals = arrays["observations"], np.ravel(arrays["terminals"])
    actions, rewards = np.asarray(arrays["actions"]), np.asarray(arrays["rewards"])
    ends = np.ravel(arrays.get("episode_terminals", terminals))
    edges = np.union1d([0, len(ends)], np.flatnonzero(ends) + 1)
    episodes = (
        Episode(
            picked(observations, slice(a, b)), actions[a : b - 1], rewards[a + 1 : b], terminals[a + 1 : b]
        )
        for a, b in pairwise(edges)
    )
    return from_episodes(episodes, source, f"{NAME} from before 1.1, whose rewards stand one row late")


def read(arrays: Mapping[str, Any], source: str, options: LogOptions) -> Recording:
    if _is_before_1_1(arrays):
        return _read_before_1_1(arrays, source)
    parts = list(takewhile(lambda part: f"observations_0_{part}" in arrays, count()))

    def episode(number: int) -> Episode:
        name = f"observations_{number}"
        observations = tuple(arrays[f"{name}_{part}"] for part in parts) if parts else arrays[name]
        rewards = arrays[f"rewards_{number}"]
        terminated = np.zeros(len(rewards), bool)
        terminated[-1:] = arrays[f"terminated_{number}"]
        return Episode(observations, arrays[f"actions_{number}"], rewards, terminated)

    return from_episodes(map(episode, range(int(arrays["num_episodes"]))), source, NAME)
