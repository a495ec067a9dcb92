"""Estimates in TensorBoard: curves with a band, diagnostics, verdicts, eigenvalues and occupancy weights."""

import hashlib
import re
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from torch_ope.errors import printable
from torch_ope.report import plots
from torch_ope.report.curves import curves_of
from torch_ope.results import PolicyResult, Results

SUFFIX = ".torch_ope"
_CURVES = "curves"
# This module's own, and no one else's. A killed process may have left some in a temporary folder.
EVENT_FILES = tuple(
    f"{place}events.out.tfevents.*{SUFFIX}" for place in ("", f"{_CURVES}/*/", ".partial-*/**/")
)
_LAYOUT = {"ope": {"value with its interval": ["Margin", ["ope/value", "ope/lower", "ope/upper"]]}}
_BINS = 30


def add_band(writer: SummaryWriter) -> None:
    """Once for each writer."""
    writer.add_custom_scalars(_LAYOUT)


def add_point(writer: SummaryWriter, policy: PolicyResult, step: int) -> None:
    lower, upper = policy.interval or (None, None)
    scalars = {"value": policy.value, "lower": lower, "upper": upper, "chi2": policy.chi2}
    scalars |= {"truth": policy.truth.value if policy.truth else None, "p_best": policy.p_best}
    if policy.bound:
        scalars |= {"paper_bound": policy.bound.paper, "tight_bound": policy.bound.tight}
    found = policy.diagnostics
    for group, figures in (("ope", scalars), ("ope_diagnostics", asdict(found) if found else {})):
        for tag, value in figures.items():
            if isinstance(value, int | float):
                writer.add_scalar(f"{group}/{tag}", value, step)
    if found and found.eigenvalues:
        writer.add_histogram("ope/eigenvalue_moduli", np.hypot(*np.transpose(found.eigenvalues)), step, _BINS)
    if found and (quantiles := found.occupancy_weights):
        spread = np.interp(np.linspace(0, 1, 200), np.linspace(0, 1, len(quantiles)), quantiles)
        writer.add_histogram("ope/occupancy_weights", spread, step, _BINS)


def markdown(text: str) -> str:
    """`text` as it stands, in a Markdown table's cell."""
    return re.sub(r"[^a-zA-Z0-9 .,;%]", lambda found: f"&#{ord(found[0])};", printable(text))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (" | ".join(map(markdown, row)) for row in rows)
    return "\n".join(f"| {line} |" for line in [header, " | ".join(["---"] * len(rows[0])), *body])


def add_overview(writer: SummaryWriter, policies: Sequence[PolicyResult], quantity: str, step: int) -> None:
    """One curve's verdicts, and the picture of its eigenvalues."""
    rows = [("policy", "step", "value", "interval", "trust", "reasons")]
    for policy in policies:
        value = "" if policy.value is None else f"{policy.value:.4g}"
        interval = "{:.4g} to {:.4g}".format(*policy.interval) if policy.interval else ""
        at = "" if policy.step is None else str(policy.step)
        rows.append((policy.name, at, value, interval, policy.trust, "; ".join(policy.reasons)))
    writer.add_text("ope/verdicts", f"Estimated {quantity}\n\n{markdown_table(rows)}", step)
    if any(policy.diagnostics and policy.diagnostics.eigenvalues for policy in policies):
        writer.add_image(
            "ope/eigenvalues", plots.pixels(plots.eigenvalues(policies)), step, dataformats="HWC"
        )


def write_events(results: Results, folder: Path) -> None:
    """Write a single run's curve into `folder`, or each of several into `folder/curves/NAME`."""
    curves = curves_of(results)
    for name, points in curves.items():
        place = folder if len(curves) == 1 else folder / _CURVES / name
        with SummaryWriter(str(place), filename_suffix=SUFFIX) as writer:
            add_band(writer)
            for step, policy in sorted(points.items()):
                add_point(writer, policy, step)
            add_overview(writer, [points[step] for step in sorted(points)], results.quantity, max(points))


def _point_key(policy: PolicyResult) -> str:
    return hashlib.sha256(
        repr((policy.step, policy.name, policy.value, policy.interval)).encode()
    ).hexdigest()[:16]


def extend_curve(results: Results, folder: Path, partial: Path) -> None:
    """Write into `partial` the points that `folder` lacks, as a whole file each, and remove its wrong ones.

    TensorBoard reads files in the order of their names, and drops the points at or after each step that it
    meets. So the points after a late one are written again.
    """
    points = sorted({policy.step or 0: policy for policy in reversed(results.policies)}.items())
    files = sorted((file for pattern in EVENT_FILES for file in folder.glob(pattern)), key=lambda f: f.name)
    pairs = zip(files, points, strict=False)
    right = [file.parent == folder and _point_key(policy) in file.name for file, (_, policy) in pairs]
    kept = [*right, False].index(False)
    for file in files[kept:]:
        file.unlink()
    now = time.time()
    for place, (step, policy) in enumerate(points[kept:], kept + 1):
        with SummaryWriter(str(partial / "point"), filename_suffix=SUFFIX) as writer:
            add_band(writer)
            add_point(writer, policy, step)
            if place == len(points):
                add_overview(writer, results.policies, results.quantity, step)
        name = f"events.out.tfevents.{now:.6f}.{place:06}.{_point_key(policy)}{SUFFIX}"
        next((partial / "point").iterdir()).replace(partial / name)
