"""Sorting policies into curves over training steps."""

import os
import re
from pathlib import Path

from torch_ope.results import PolicyResult, Results


def safe_name(label: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", label).strip("._")[-60:] or "run"


def curves_of(results: Results) -> dict[str, dict[int, PolicyResult]]:
    """Each run's policies by step, under a distinct name that is safe as a folder's."""
    runs: dict[tuple[str, str], dict[int, PolicyResult]] = {}
    for policy in results:
        step = policy.step or 0
        # A second policy at one step, such as the final model beside the last checkpoint, stands apart.
        crowded = step in runs.get((policy.run, ""), {})
        runs.setdefault((policy.run, policy.name if crowded else ""), {})[step] = policy

    folders = [Path(run).parent for run, _ in runs if Path(run).is_absolute()]
    # Folders on two Windows drives have no common path.
    shared = os.path.commonpath(folders) if len({folder.anchor for folder in folders}) == 1 else ""
    curves: dict[str, dict[int, PolicyResult]] = {}
    for (run, apart), points in runs.items():
        label = apart or (run.removeprefix(shared) if Path(run).is_absolute() else run)
        name = stem = safe_name(label)
        number = 1
        while name.casefold() in map(str.casefold, curves):
            number += 1
            name = f"{stem}_{number}"
        curves[name] = points
    return curves
