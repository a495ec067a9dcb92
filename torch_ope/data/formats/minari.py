"""Minari datasets. They are read without Minari, which would make the environment that a dataset names."""

import io
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple

from torch_ope.data import streaming
from torch_ope.data.arrays import open_hdf5
from torch_ope.data.formats.episodes import Episode, from_episodes
from torch_ope.data.recording import Recording
from torch_ope.errors import InputError, reading
from torch_ope.limits import Budget
from torch_ope.observations import PLACE, Array, packed
from torch_ope.options.logs import LogOptions
from torch_ope.spaces import Spaces, space_from_fields, subspaces

NAME = "Minari dataset"
_FILES = ("metadata.json", "main_data.hdf5")
_COLUMNS = ("observations", "actions", "rewards", "terminations")
_LARGEST_EPISODE = 2**20
DATASET_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def _data_folder(path: Path) -> Path | None:
    """The `data` folder of the dataset that `path` is the id, a folder or a file of."""
    if not path.exists() and DATASET_ID.fullmatch(path.as_posix()):
        if not (datasets_root() / path).is_dir():
            cause = f"no such file, nor a Minari dataset in {datasets_root()}"
            raise InputError(path, cause, f"Check the name, or run: minari download {path.as_posix()}")
        path = datasets_root() / path
    folders = [path.parent] if path.name in _FILES else [path / "data", path]
    return next((folder for folder in folders for name in _FILES if (folder / name).is_file()), None)


def recognises(data: Any) -> bool:
    return _data_folder(data) is not None if isinstance(data, Path) else hasattr(data, "episode_indices")


def _metadata(file: Path) -> dict[str, Any]:
    """Before Minari 0.5 it is the attributes of the HDF5 file."""
    if file.suffix == ".json":
        return json.loads(file.read_bytes())
    import h5py

    with h5py.File(file) as content:
        return dict(content.attrs)


def _plain_env(text: str | None) -> str | None:
    """The id, unless the dataset's environment had wrappers or options that the registered one lacks."""
    spec = json.loads(text) if text else {}
    known = gymnasium.registry.get(spec.get("id", ""))
    options = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
    changed = known is not None and options != {key: known.kwargs.get(key) for key in options}
    return None if spec.get("additional_wrappers") or changed else spec.get("id")


class _Decoder:
    """Stored observations, nested as their space is. Images may be JPEG bytes."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.lossy = budget, False

    def __call__(self, stored: Any, space: Any, rows: Array | slice = slice(None)) -> Any:
        if isinstance(space, Dict):
            return {key: self(stored[key], part, rows) for key, part in space.items()}
        if isinstance(space, Tuple):
            prefix = PLACE if f"{PLACE}0" in stored else ""
            return tuple(self(stored[f"{prefix}{place}"], part, rows) for place, part in enumerate(space))
        stored = stored[rows]
        if len(space.shape) > 1 and stored[0:1].size != np.prod(space.shape):
            return self._images(stored, space.shape)
        return stored.reshape(len(stored), *space.shape)

    def _images(self, stored: Array, shape: tuple[int, ...]) -> Array:
        from PIL import Image

        self.lossy = True
        self._budget.take(len(stored) * int(np.prod(shape)))
        images = np.empty((len(stored), *shape), np.uint8)
        for image, content in zip(images, stored, strict=True):
            with Image.open(io.BytesIO(content), formats=["JPEG"]) as opened:
                if opened.size != shape[1::-1]:
                    raise ValueError(f"an image is {opened.size}, and its space {shape}")
                image[...] = opened
        return images


_Read = Callable[[int, Sequence[str]], list[Any]]
"""From an episode's number to its named columns."""


@contextmanager
def _hdf5_reader(folder: Path, budget: Budget, largest: float) -> Iterator[_Read]:
    with open_hdf5(folder / "main_data.hdf5", largest, budget) as file:

        def read(number: int, names: Sequence[str]) -> list[Any]:
            group: Mapping[str, Any] = file[f"episode_{number}"]
            return [group[name] for name in names]

        yield read


def _read_arrow(folder: Path, budget: Budget, layout: str, number: int, names: Sequence[str]) -> list[Any]:
    from pyarrow import feather, parquet

    from torch_ope.data.tables.cells import to_numpy

    file = folder / str(number) / f"part-0.{layout}"
    budget.take(file.stat().st_size)
    read = parquet.read_table if layout == "parquet" else feather.read_table
    table = read(file, columns=list(names), use_threads=False)
    # Every column but the observations has a row of padding.
    return [to_numpy(table[name] if name == _COLUMNS[0] else table[name][:-1], name, file) for name in names]


class _Episodes:
    """A dataset's episodes by number. If `streamed`, observations stay on disk and the file stays open."""

    def __init__(self, folder: Path, layout: str, space: Any, streamed: bool) -> None:
        self._folder, self._space, self._streamed = folder, space, streamed
        self.decode, budget = _Decoder(Budget(folder.parent, not streamed)), Budget(folder, not streamed)
        self.files = ExitStack()
        self._read: _Read = partial(_read_arrow, folder, budget, layout)
        if layout == "hdf5":
            largest = _LARGEST_EPISODE if streamed else math.inf
            self._read = self.files.enter_context(_hdf5_reader(folder, budget, largest))

    def _observations(self, number: int, rows: Array) -> Array:
        with reading(self._folder, "a Minari dataset", folder=True):
            return packed(self.decode(self._read(number, _COLUMNS[:1])[0], self._space, rows))

    def __getitem__(self, number: int) -> Episode:
        if not self._streamed:
            seen, *rest = self._read(number, _COLUMNS)
            return Episode(self.decode(seen, self._space), *rest)
        actions, rewards, ended = map(np.asarray, self._read(number, _COLUMNS[1:]))
        seen = streaming.Stored(len(rewards) + 1, partial(self._observations, number))
        return Episode(seen, actions, rewards, ended)


def read(data: Any, source: str, options: LogOptions) -> Recording:
    """From a path or an id, or from a `MinariDataset`, which may hold only some of the episodes."""
    folder = _data_folder(data if isinstance(data, Path) else Path(data.storage.data_path))
    assert folder is not None
    described = next(folder / name for name in _FILES if (folder / name).is_file())
    with reading(described, "a Minari dataset's metadata"):
        about = _metadata(described)
        layout = about.get("data_format", "hdf5")
        observation, action = (
            space_from_fields(json.loads(about[f"{key}_space"]), source) for key in ("observation", "action")
        )
        spaces = Spaces.of(observation, action, source, _plain_env(about.get("env_spec")))
        numbers = getattr(data, "episode_indices", range(about["total_episodes"]))
        # A log holds each observation twice.
        leaves = subspaces(spaces.observation).values()
        row = sum(math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        streamed = 2 * row * about.get("total_steps", 0) > streaming.LARGEST_HELD
    with reading(folder, "a Minari dataset", folder=True), ExitStack() as closing:
        episodes = _Episodes(folder, layout, observation, streamed)
        if not streamed:
            closing.enter_context(episodes.files)
        found = from_episodes(map(episodes.__getitem__, numbers), source, f"{NAME} in {layout}")
        # The Arrow layout stores each action flat.
        found.arrays["actions"] = found.arrays["actions"].reshape(-1, *action.shape)
    lossy = ("its images are JPEG, so the policies do not see quite what the environment showed",)
    return replace(found, notes=found.notes + lossy * episodes.decode.lossy, spaces=spaces, trusted=True)
