"""The trajectories that the imitation library saves: as a folder of Arrow files, or before 1.0 as `.npz`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.data.formats.episodes import Episode, from_episodes
from torch_ope.data.recording import Recording
from torch_ope.errors import InputError, reading
from torch_ope.limits import Budget
from torch_ope.options.logs import LogOptions

NAME = "imitation rollouts"
_COLUMNS = ("obs", "acts", "rews", "terminal")


def _features(folder: Path) -> Any:
    """The columns of a folder that Hugging Face's datasets library saved. Any other folder has none."""
    if not (file := folder / "dataset_info.json").is_file():
        return {}
    with reading(file, NAME):
        return dict(json.loads(file.read_bytes())["features"])


def recognises(data: Any) -> bool:
    if isinstance(data, Path):
        return {"obs", "acts", "terminal"} <= _features(data).keys()
    return isinstance(data, Mapping) and {"obs", "acts", "terminal", "indices"} <= data.keys()


def _from_arrays(stored: Mapping[str, Any], source: str) -> Iterator[tuple[Any, ...]]:
    """`indices` split the steps into episodes, each of which has one more observation."""
    cuts = np.asarray(stored["indices"], int)
    if len(stored["terminal"]) != len(cuts) + 1:
        raise InputError(source, "'terminal' and 'indices' count different episodes", "Save it again")
    seen = np.split(stored["obs"], cuts + np.arange(1, len(cuts) + 1))
    return zip(
        seen, np.split(stored["acts"], cuts), np.split(stored["rews"], cuts), stored["terminal"], strict=True
    )


def _from_folder(folder: Path) -> Iterator[tuple[Any, ...]]:
    """Each row of its tables is an episode."""
    from pyarrow import ipc

    from torch_ope.data.tables.cells import to_numpy

    budget = Budget(folder)
    for file in sorted(folder.glob("data-*.arrow")):
        with file.open("rb") as content:
            for batch in ipc.open_stream(content):
                budget.take(batch.nbytes)
                batch.validate(full=True)
                for row in range(len(batch)):
                    steps = (to_numpy(batch[name][row].values, name, file) for name in _COLUMNS[:3])
                    yield *steps, batch["terminal"][row].as_py()


def read(data: Any, source: str, options: LogOptions) -> Recording:
    if "rews" not in (_features(data) if isinstance(data, Path) else data):
        raise InputError(source, "its trajectories have no rewards", "Save them as TrajectoryWithRew")
    trajectories = _from_folder(data) if isinstance(data, Path) else _from_arrays(data, source)
    episodes = (
        Episode(seen, actions, rewards, (np.arange(len(rewards)) == len(rewards) - 1) & bool(terminal))
        for seen, actions, rewards, terminal in trajectories
    )
    return from_episodes(episodes, source, NAME)
