"""Runs: the checkpoints in a folder, and names that tell several runs' checkpoints apart."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from torch_ope.errors import InputError
from torch_ope.policies.formats import action_table
from torch_ope.policies.formats.file_names import files_in, series
from torch_ope.policies.formats.registry import FILES
from torch_ope.policies.target import Target

# A table in a run's folder is far more often a log, or the run's statistics, than a policy.
SUFFIXES = tuple(suffix for each in FILES if each is not action_table.FILE for suffix in each.suffixes)


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoints that stand directly in `folder`, of the first kind that it holds."""
    for suffix in SUFFIXES:
        if found := files_in(folder, suffix):
            return found
    below = (
        path
        for depth in ("*/*", "*/*/*")
        for suffix in SUFFIXES
        for path in sorted(folder.glob(depth + suffix))
    )
    nested = next(below, None)
    remedy = f"Name each run's own folder, such as {nested.parent}" if nested else "Name a run's folder"
    raise InputError(folder, "it holds no .zip checkpoints, nor any other kind", remedy)


def run_of(checkpoint: Path) -> Path:
    """The checkpoint's folder, followed by its prefix where the folder holds several CheckpointCallbacks'."""
    folder = Path(os.path.normpath(checkpoint.absolute())).parent
    several = len({series(path) for path in folder.glob("*_steps.zip")}) > 1
    return folder / series(checkpoint) if several else folder


def with_distinct_names(targets: list[Target]) -> list[Target]:
    """Where runs share a name, put each file's folder before its name. Then number any that still clash."""
    names = [target.name for target in targets]
    folders = {i: Path(target.path).resolve().parent for i, target in enumerate(targets) if target.path}
    homes: dict[str, set[Path]] = {}
    for i, folder in folders.items():
        homes.setdefault(names[i], set()).add(folder)
    clashing = [folder for found in homes.values() if len(found) > 1 for folder in found]
    for i, folder in folders.items() if clashing else ():
        if len(homes[names[i]]) > 1 or names[i].startswith(Path(targets[i].source).stem):
            names[i] = "/".join([*distinguishing_parts(folder, clashing), names[i]])
    return [replace(target, name=name) for target, name in zip(targets, distinct(names), strict=True)]


def distinguishing_parts(folder: PurePath, among: Sequence[PurePath]) -> list[str]:
    """The parts of `folder` below what those folders share. On two Windows drives they share nothing."""
    levels = zip(*(other.parts for other in among), strict=False)
    shared = tuple(part for part, *_ in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    parts = folder.parts[len(shared) :] if folder.parts[: len(shared)] == shared else folder.parts[-1:]
    return [part.strip(":\\/") for part in parts]


def distinct(names: list[str]) -> list[str]:
    """With a number after each repeat."""
    taken: dict[str, None] = {}
    for name in names:
        numbered = (name if number == 1 else f"{name} #{number}" for number in itertools.count(1))
        taken[next(each for each in numbered if each not in taken)] = None
    return list(taken)
