"""Stable-Baselines3's replay buffers, pickled or live. CleanRL uses them too."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from torch_ope.data import inert_pickle
from torch_ope.data.arrays import file_type
from torch_ope.data.recording import Recording
from torch_ope.data.transitions import Doubt
from torch_ope.errors import InputError
from torch_ope.limits import Budget
from torch_ope.observations import Array
from torch_ope.options.logs import LogOptions
from torch_ope.spaces import Spaces, unscaled

NAME = "replay buffer"
_UNITS = Doubt(
    "actions",
    "its actions fit both [-1, 1], where Stable-Baselines3 scales them to, and the environment's own bounds",
    "Pass --actions scaled if a Stable-Baselines3 agent filled it, or else --actions as-is",
)


def _are_scaled(actions: Array, space: Box) -> bool | None:
    """Whether actions are stored in [-1, 1], and not in the units of `space`. None if both could be."""
    low, high = actions.min(0), actions.max(0)
    if not space.is_bounded() or low.min() < -1.0001 or high.max() > 1.0001:
        return False
    margin = (space.high - space.low) / 20
    if (low < space.low - margin).any() or (high > space.high + margin).any():
        return True
    # Exploration presses actions against whichever bounds they have.
    if (((high > 0.9) & (space.high > 1.001)) | ((low < -0.9) & (space.low < -1.001))).any():
        return True
    at_bounds = (high > space.high - margin) & (space.high < 0.9) | (low < space.low + margin) & (
        space.low > -0.9
    )
    return False if at_bounds.any() or np.allclose([-space.low, space.high], 1, atol=1e-3) else None


def _check_filled(rows: int, source: str) -> None:
    if not rows:
        raise InputError(source, "the replay buffer is empty", "Save it after the agent has taken steps")


def _ring_of_rows(state: dict[str, Any], source: str) -> dict[str, Any]:
    """The ring's rows from the oldest on, one environment after another, as copies."""
    dones = inert_pickle.numbers(state["dones"])
    size, position, shared = len(dones), int(state["pos"]), bool(state.get("optimize_memory_usage"))
    # With shared memory, the oldest row's observation has been overwritten by the newest successor.
    spans = [slice(position + shared, size)] * bool(state["full"]) + [slice(0, position)]
    length = sum(len(range(size)[span]) for span in spans)
    _check_filled(length, source)

    def column(stored: Any) -> Any:
        if isinstance(stored, dict):
            return {key: column(part) for key, part in stored.items()}
        ring = inert_pickle.numbers(stored)
        return np.concatenate([ring[span, env] for env in range(ring.shape[1]) for span in spans])

    names = ["observations", "actions", "rewards", "dones"] + ["next_observations"] * (not shared)
    flagged = bool(state.get("handle_timeout_termination"))
    arrays = {name: column(state[name]) for name in names + ["timeouts"] * flagged}
    arrays["ends"] = np.arange(len(arrays["dones"])) % length == length - 1
    if state["full"]:
        # The ring has overwritten the start of each environment's oldest episode.
        ends = arrays["dones"].reshape(-1, length)
        arrays["headless"] = (ends.cumsum(1) - ends).ravel() == 0
    return arrays


def _ring_of_episodes(state: dict[str, Any], source: str) -> dict[str, Any]:
    """HER's buffer before Stable-Baselines3 1.8, whose arrays are [episodes, steps, ...]."""
    if not state["online_sampling"]:
        cause = "HER filled it with online_sampling off, so real steps are mixed with relabelled ones"
        raise InputError(source, cause, "Record a log with torch-ope collect")
    lengths, position = inert_pickle.numbers(state["episode_lengths"]).copy(), int(state["pos"])
    # The episode under way overwrites the oldest.
    under_way = int(state["current_idx"])
    lengths[position] = under_way or lengths[position]
    order = np.roll(np.arange(len(lengths)), -position - bool(under_way))
    _check_filled(lengths.sum(), source)
    stored = {name: inert_pickle.numbers(ring) for name, ring in state["_buffer"].items()}
    places, steps = np.nonzero(np.arange(stored["done"].shape[1]) < lengths[order, None])
    rows = {name: ring[order[places], steps] for name, ring in stored.items()}
    rows["next_observation"], keys = rows["next_obs"], ("observation", "achieved_goal", "desired_goal")
    return {
        "observations": {key: rows[key][:, 0] for key in keys},
        "next_observations": {key: rows[f"next_{key}"][:, 0] for key in keys},
        "actions": rows["action"],
        "rewards": rows["reward"],
        "terminals": rows["done"],
        "episode_starts": steps == 0,
    }


def _recording(state: dict[str, Any], spaces: Spaces, source: str, options: LogOptions) -> Recording:
    arrays = (_ring_of_episodes if "_buffer" in state else _ring_of_rows)(state, source)
    notes, doubts = ["Stable-Baselines3 replay buffer"], []
    if isinstance(spaces.action, Box):
        arrays["actions"] = arrays["actions"].reshape(-1, *spaces.action.shape)
        scaled = False if options.sets("actions") else _are_scaled(arrays["actions"], spaces.action)
        if scaled:
            arrays["actions"] = unscaled(arrays["actions"], spaces.action)
            notes.append("actions were scaled from [-1, 1] back to their bounds")
        doubts += [_UNITS] * (scaled is None)
    flagged = bool(state.get("handle_timeout_termination"))
    return Recording(
        arrays, tuple(notes), spaces, real_successors=True, trusted=flagged, doubts=tuple(doubts)
    )


def recognises(data: Any) -> bool:
    return (
        file_type(data) == "pickle"
        if isinstance(data, Path)
        else hasattr(data, "dones") and hasattr(data, "pos")
    )


def read(data: Any, source: str, options: LogOptions) -> Recording:
    if not isinstance(data, Path):
        return _recording(
            vars(data), Spaces.of(data.observation_space, data.action_space, source), source, options
        )
    Budget(data).take(data.stat().st_size)
    with data.open("rb") as file:
        state = getattr(inert_pickle.load(file), "state", None)
    if not isinstance(state, dict) or "dones" not in state:
        cause = "this pickle holds no Stable-Baselines3 replay buffer"
        raise InputError(data, cause, "Give what save_replay_buffer wrote, or save your arrays with np.savez")
    observation, action = (
        inert_pickle.space(state[f"{key}_space"], data) for key in ("observation", "action")
    )
    return _recording(state, Spaces.of(observation, action, data), source, options)
