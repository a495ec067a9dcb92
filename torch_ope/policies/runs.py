"""Finding a run's checkpoints, and their training steps, by their file names."""

import re
from pathlib import Path

from torch_ope.errors import InputError

TORCH_SUFFIXES = (".pt2", ".safetensors", ".pt", ".pth")
SUFFIXES = (".zip", ".d3", ".cleanrl_model", *TORCH_SUFFIXES)
_CHECKPOINT = re.compile(r"(?P<prefix>.*)_(?P<step>\d+)_steps")


def files_in(folder: Path, suffix: str) -> list[Path]:
    # Hidden files include the `._name.zip` that macOS leaves beside each file that it copies.
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() == suffix and not path.name.startswith(".") and not path.is_dir()
    )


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


def numbered_step(checkpoint: Path) -> int | None:
    """The number that ends a name such as model_5000.d3, unless it is a version or a fraction."""
    match = re.search(r"(?<![\d.v])(\d+)(_steps)?$", checkpoint.stem)
    return int(match[1]) if match else None


def named_step(checkpoint: Path) -> int | None:
    """The step in a CheckpointCallback file name."""
    match = _CHECKPOINT.fullmatch(checkpoint.stem)
    return int(match["step"]) if match else None


def series(checkpoint: Path) -> str:
    """The prefix that a CheckpointCallback gave its files, which tells apart two runs in one folder."""
    match = _CHECKPOINT.fullmatch(checkpoint.stem)
    return match["prefix"] if match else ""
