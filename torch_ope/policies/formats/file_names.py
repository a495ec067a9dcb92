"""What the names of checkpoint files say: their training steps, and which belong to one run."""

import re
from pathlib import Path

_CHECKPOINT = re.compile(r"(?P<prefix>.*)_(?P<step>\d+)_steps")


def files_in(folder: Path, suffix: str) -> list[Path]:
    # Hidden files include the `._name.zip` that macOS leaves beside each file that it copies.
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() == suffix and not path.name.startswith(".") and not path.is_dir()
    )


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
