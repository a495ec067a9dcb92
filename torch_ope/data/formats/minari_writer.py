"""Writing a log as a Minari dataset."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple

from torch_ope.data.arrays import new_hdf5
from torch_ope.data.formats.minari import DATASET_ID, datasets_root
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.files import scratch, writing
from torch_ope.observations import JOIN, fields, nested
from torch_ope.spaces import raw, subspaces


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
    labelled = log.codebook and (log.codebook.encoded_names or log.codebook.actions)
    if log.start_observations is not None or log.breaks.any() or log.propensities is not None or labelled:
        cause = (
            "Minari has no place for start states, propensities, a table's labels or episodes that lost rows"
        )
        raise InputError(folder, cause, "Give an .npz or .hdf5 file")
    from minari.dataset.minari_storage import MinariStorage

    place = folder.resolve()
    name = (
        place.relative_to(datasets_root().resolve()).as_posix()
        if place.is_relative_to(datasets_root().resolve())
        else place.name
    )
    name = name if DATASET_ID.fullmatch(name) else re.sub(r"[^-\w/]", "_", name) + "-v0"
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
