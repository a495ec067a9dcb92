"""Minari datasets. They are read without Minari, which would make the environment that a dataset names."""

import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple

from torch_ope.data import streaming
from torch_ope.data.arrays import new_hdf5, open_hdf5
from torch_ope.data.episodes import Episode, from_episodes
from torch_ope.data.recording import Recording
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError, reading
from torch_ope.files import scratch, writing
from torch_ope.limits import Budget
from torch_ope.observations import JOIN, PLACE, Array, fields, nested, packed
from torch_ope.spaces import Spaces, raw, space_from_fields, subspaces

_COLUMNS = ("observations", "actions", "rewards", "terminations")
_LARGEST_EPISODE = 2**20
_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def _root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def find_minari(path: Path) -> Path | None:
    """The `data` folder of the dataset that `path` is the id, a folder or a file of."""
    if not path.exists() and _ID.fullmatch(path.as_posix()):
        if not (_root() / path).is_dir():
            cause = f"no such file, nor a Minari dataset in {_root()}"
            raise InputError(path, cause, f"Check the name, or run: minari download {path.as_posix()}")
        path = _root() / path
    inside = path.name in ("main_data.hdf5", "metadata.json")
    folders = [path.parent] if inside else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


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

    from torch_ope.data.tables import to_numpy

    file = folder / str(number) / f"part-0.{layout}"
    budget.take(file.stat().st_size)
    read = parquet.read_table if layout == "parquet" else feather.read_table
    table = read(file, columns=list(names), use_threads=False)
    # Every column but the observations has a row of padding.
    return [to_numpy(table[name] if name == _COLUMNS[0] else table[name][:-1], name, file) for name in names]


class _Episodes:
    """If `streamed`, observations stay on disk, and the file stays open for as long as they are in use."""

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


def read_minari(folder: Path, numbers: Iterable[int] | None = None) -> Recording:
    """`folder` is the dataset's `data`. `numbers` are the episodes to take, by default all."""
    source = str(folder.parent)
    with reading(folder / "metadata.json", "a Minari dataset's metadata"):
        about = json.loads((folder / "metadata.json").read_bytes())
        layout = about.get("data_format", "hdf5")
        observation, action = (
            space_from_fields(json.loads(about[f"{key}_space"]), source) for key in ("observation", "action")
        )
        spaces = Spaces.of(observation, action, source, _plain_env(about.get("env_spec")))
        numbers = range(about["total_episodes"]) if numbers is None else numbers
        # A log holds each observation twice.
        leaves = subspaces(spaces.observation).values()
        row = sum(math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        streamed = 2 * row * about.get("total_steps", 0) > streaming.LARGEST_HELD
    with reading(folder, "a Minari dataset", folder=True), ExitStack() as closing:
        episodes = _Episodes(folder, layout, observation, streamed)
        if not streamed:
            closing.enter_context(episodes.files)
        found = from_episodes(map(episodes.__getitem__, numbers), source, f"Minari dataset in {layout}")
    lossy = ("its images are JPEG, so the policies do not see quite what the environment showed",)
    return replace(found, notes=found.notes + lossy * episodes.decode.lossy, spaces=spaces, trusted=True)


def check_new_dataset(folder: Path) -> Any:
    """Minari itself, if it is installed and `folder` is free. Like Minari, this never replaces a dataset."""
    try:
        import minari
    except ModuleNotFoundError as error:
        remedy = "Install this package's 'minari' extra, or give an .npz or .hdf5 file"
        raise InputError(
            folder, "a name with no suffix is a Minari dataset, which needs Minari", remedy
        ) from error
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(folder, "it exists already", "Remove it, or choose another --out")
    return minari


def _as_gymnasium(space: Any) -> Any:
    if isinstance(space, dict):
        return Dict({key: _as_gymnasium(part) for key, part in space.items()})
    return Tuple(map(_as_gymnasium, space)) if isinstance(space, tuple) else space


def _write_episodes(log: Transitions, path: Path) -> None:
    """Minari's own writer is not used, since it crashes the process if the disk refuses a write."""
    with new_hdf5(path) as file:
        for number, (first, end) in enumerate(pairwise([*log.first_rows, len(log)])):
            seen = np.concatenate([log.observations[first:end], log.next_observations[end - 1 : end]])
            ended, cut = log.terminated[first:end], np.arange(first, end) == end - 1
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=end - first)
            group.update(actions=log.actions[first:end], rewards=log.rewards[first:end])
            group.update(terminations=ended, truncations=cut & ~ended)
            group.create_group("infos")
            for key, part in fields(seen).items():
                group["/".join(["observations", *filter(None, key.split(JOIN))])] = part


def write_minari(log: Transitions, folder: Path) -> None:
    """Write the dataset atomically, in HDF5 with images as they are. Its id is its folder's name."""
    minari, spaces = check_new_dataset(folder), log.spaces or log.guess_spaces()
    if log.start_observations is not None or log.breaks.any():
        cause = "Minari has no place for separate start states, nor for episodes that lost rows"
        raise InputError(folder, cause, "Give an .npz or .hdf5 file")
    from minari.dataset.minari_storage import MinariStorage

    place = folder.resolve()
    name = (
        place.relative_to(_root().resolve()).as_posix()
        if place.is_relative_to(_root().resolve())
        else place.name
    )
    name = name if _ID.fullmatch(name) else re.sub(r"[^-\w/]", "_", name) + "-v0"
    observation = _as_gymnasium(nested(subspaces(spaces.observation)))
    with scratch(place.parent) as aside, writing(folder):
        (data := aside / "dataset" / "data").parent.mkdir()
        spec = gymnasium.registry.get(spaces.env or "")
        storage = MinariStorage.new(data, observation, raw(spaces.action), spec, jpeg_encoding=False)
        _write_episodes(log, data / "main_data.hdf5")
        totals = {"total_episodes": len(log.first_rows), "total_steps": len(log)}
        about = {"dataset_id": name, "minari_version": minari.__version__, "dataset_size": storage.get_size()}
        storage.update_metadata(totals | about)
        data.parent.replace(place)
