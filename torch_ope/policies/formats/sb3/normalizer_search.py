"""Finding the VecNormalize file of a Stable-Baselines3 checkpoint, which does not name it."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from torch_ope.errors import InputError
from torch_ope.observations import Array
from torch_ope.policies.formats.file_names import files_in, named_step, series
from torch_ope.policies.formats.sb3.rl_zoo import ZooRun
from torch_ope.policies.normalizers import Statistics, load_normalizer, normalizers
from torch_ope.spaces import subspaces

REMEDY = "Restore it, name it with --normalizer FILE, or pass --normalizer none if observations were raw"
_NORMALIZER = re.compile(r"[_.-]?vec_?norm(ali[sz]e)?", re.IGNORECASE)
_MOST_FOLDERS = 256


@dataclass(frozen=True, eq=False)
class LastStep:
    """Where an agent's training stopped, which is its only record of having run inside VecNormalize.

    `seen` is the network's last input, by part, with a row for each environment. `original` is the same
    before VecNormalize. Without VecNormalize it is empty on-policy, and one step earlier off-policy.
    """

    number: int
    envs: int
    off_policy: bool
    seen: dict[str, Array]
    original: dict[str, Array]

    def used_vec_normalize(self, space: Any) -> bool | None:
        """Whether the agent ran inside VecNormalize; None where this step alone does not tell."""
        if not self.off_policy:
            return bool(self.original) if self.original or self.seen else None
        boxes = {key: part for key, part in subspaces(space).items() if isinstance(part, Box)}
        for key in boxes.keys() & self.seen.keys():
            seen, part = self.seen[key], boxes[key]
            slack = 1e-3 * (part.high.astype(float) - part.low)
            # A stack of frames is padded with zeros.
            outside = ((seen < part.low - slack) | (seen > part.high + slack)) & (seen != 0)
            recast = part.dtype == np.float64 and seen.dtype == np.float32
            if outside.any() or recast or self.original.get(key, seen).shape != seen.shape:
                return True
        return None if boxes else False

    def counted_by(self, statistics: Statistics) -> bool:
        """Whether they have seen as many observations as the agent, give or take a reset."""
        return abs(statistics.count - self.number) <= 2 * self.envs + 1

    def gaps(self, statistics: Statistics) -> tuple[float, float]:
        """How far `seen` is from `original` after these statistics, and before them."""
        after, before = [], []
        for key, normalizer in normalizers(statistics).items():
            if key not in self.seen or self.seen[key].shape[1:] != normalizer.mean.shape:
                return math.inf, 0.0
            after.append(np.abs(normalizer(torch.tensor(self.original[key])).numpy() - self.seen[key]).max())
            before.append(np.abs(self.original[key] - self.seen[key]).max())
        return max(after), max(before)


def find_normalizer(checkpoint: Path, last: LastStep, used: bool | None, zoo: ZooRun | None) -> Path | None:
    """The statistics that `checkpoint` was trained with. Refuses where they are missing or in doubt."""
    step = named_step(checkpoint)
    own = checkpoint.with_name(f"{series(checkpoint)}_vecnormalize_{step}_steps.pkl")
    if step is not None and own.exists():
        return own
    if zoo is not None:
        if zoo.normalizes and not zoo.normalizer.exists():
            raise InputError(checkpoint, f"its normaliser, {zoo.normalizer}, is missing", REMEDY)
        return zoo.normalizer if zoo.normalizes else None
    if used is False:
        return None

    beside = [
        path for folder in (checkpoint.parent, checkpoint.with_suffix("")) for path in normalizers_in(folder)
    ]
    if step is not None:
        # Numbered normalisers under another prefix belong to another run.
        beside = [path for path in beside if named_step(path) is None or series(path) == series(own)]
    if not beside:
        found = _in_other_folders(checkpoint, last)
        if used and found is None:
            raise InputError(
                checkpoint, "it was trained with VecNormalize, but its normaliser is missing", REMEDY
            )
        return found
    alone = len(files_in(checkpoint.parent, checkpoint.suffix.lower())) == 1
    if len(beside) == 1 and named_step(beside[0]) is None and alone:
        return beside[0]
    if match := _saved_with(checkpoint, last, beside):
        return match
    doubt = f"it is unclear whether {beside[0].name}, or another file near it, is its normaliser"
    raise InputError(checkpoint, doubt if step is None else f"its normaliser, {own.name}, is missing", REMEDY)


def normalizers_in(folder: Path) -> Iterator[Path]:
    """The VecNormalize files in a folder, whatever they are called."""
    with suppress(OSError):
        for path in files_in(folder, ".pkl"):
            with suppress(OSError), path.open("rb") as file:
                if _NORMALIZER.search(path.name) or b"VecNormalize" in file.read(256):
                    yield path


def _saved_with(checkpoint: Path, last: LastStep, candidates: list[Path]) -> Path | None:
    """The one set of statistics that has seen as many observations as the agent."""
    found = {path: load_normalizer(path) for path in candidates}
    paths = [path for path, statistics in found.items() if statistics is None or last.counted_by(statistics)]
    paths = [
        path
        for path in paths
        if checkpoint.stem in (path.parent.name, _NORMALIZER.sub("", path.stem).strip("_.-"))
    ] or paths
    distinct = {tuple(n.mean.numpy().tobytes() for n in normalizers(found[path]).values()) for path in paths}
    return paths[0] if len(distinct) == 1 else None


def _in_other_folders(checkpoint: Path, last: LastStep) -> Path | None:
    """A file in the folder above, below or beside, if it turns the agent's last observation into its input.

    One that only may be the agent's, and has no other checkpoint beside it, is a reason to refuse.
    """
    home, suspect = checkpoint.resolve().parent, None
    others = (islice(folder.glob("*/"), _MOST_FOLDERS) for folder in (home, home.parent))
    folders = {home.parent}.union(*others) - {home}
    for path in (path for folder in sorted(folders) for path in normalizers_in(folder)):
        statistics = None
        with suppress(InputError):
            statistics = load_normalizer(path) if named_step(path) in (None, last.number) else None
        if statistics is None or not last.original:
            continue
        likely = last.counted_by(statistics)
        if last.off_policy and last.seen:
            after, before = last.gaps(statistics)
            if after < 1e-4:
                return path
            likely = after < before / 4
        if likely and not files_in(path.parent, ".zip"):
            suspect = path
    if suspect:
        raise InputError(checkpoint, f"it is unclear whether {suspect} is its normaliser", REMEDY)
    return None
