"""Logs that are stored an episode at a time."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from torch_ope.data.columns import as_columns, flags
from torch_ope.data.recording import Recording
from torch_ope.data.streaming import joined, picked
from torch_ope.errors import InputError
from torch_ope.observations import Array, leaves


class Episode(NamedTuple):
    """T steps, with T + 1 observations or only T."""

    observations: Any
    actions: Array
    rewards: Array
    terminated: Array


def from_episodes(episodes: Iterable[Episode], source: str, note: str) -> Recording:
    """The episodes in a row. One without its last observation loses its last step, unless it terminates."""
    kept = [
        episode._replace(observations=leaves(episode.observations, source))
        for episode in episodes
        if len(episode.rewards)
    ]
    if not kept:
        raise InputError(source, "it holds no episodes", "Give a log with at least one transition")
    lengths = np.array([len(episode.rewards) for episode in kept])
    seen = np.array([len(next(iter(episode.observations.values()))) for episode in kept])
    acted = np.array([len(episode.actions) for episode in kept])
    if (odd := (acted != lengths) | (seen < lengths) | (seen > lengths + 1)).any():
        at = odd.argmax()
        cause = f"episode {at} has {seen[at]} observations, {acted[at]} actions and {lengths[at]} rewards"
        raise InputError(source, cause, "Save it again with the tool that made it")

    parts = {key: joined([episode.observations[key] for episode in kept]) for key in kept[0].observations}
    observations = as_columns({"observations": parts.get("", parts)}, source)["observations"]
    actions, rewards, terminated = (np.concatenate(column) for column in list(zip(*kept, strict=True))[1:])
    terminated, last = flags(terminated, "terminations", source), lengths.cumsum() - 1
    places = np.arange(len(rewards)) + np.repeat((seen - lengths).cumsum() - (seen - lengths), lengths)
    following, cut = places + 1, np.zeros_like(terminated)
    following[last[seen == lengths]] -= 1
    cut[last] = (seen == lengths) & ~terminated[last]
    rows: slice | Array = slice(None)
    notes = [note]
    if cut.any():
        rows = ~cut
        notes.append(f"{cut.sum():,} last rows were dropped, since their successors are not stored")
    arrays = {
        "observations": picked(observations, places[rows]),
        "actions": actions[rows],
        "rewards": rewards[rows],
        "next_observations": picked(observations, following[rows]),
        "terminals": terminated[rows],
        "episode_starts": np.isin(np.arange(len(rewards)), last + 1 - lengths)[rows],
    }
    return Recording(arrays, tuple(notes), real_successors=True)
