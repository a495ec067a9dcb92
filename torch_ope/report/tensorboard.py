"""Estimates in TensorBoard: curves with a band, diagnostics, verdicts, eigenvalues and occupancy weights."""

import re
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from torch_ope.errors import printable
from torch_ope.files import scratch, writing
from torch_ope.report import plots
from torch_ope.report.curves import curves_of
from torch_ope.results import PolicyResult, Results

SUFFIX = ".torch_ope"
_CURVES = "curves"
_LAYOUT = {"ope": {"value with its interval": ["Margin", ["ope/value", "ope/lower", "ope/upper"]]}}
_BINS = 30


def event_files(folder: Path) -> list[Path]:
    """The event files that this module left in `folder`, and no one else's."""
    pattern = f"events.out.tfevents.*{SUFFIX}"
    return [*folder.glob(pattern), *folder.glob(f"{_CURVES}/*/{pattern}")]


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


def _key_of(file: Path) -> str:
    return file.name.removesuffix(SUFFIX).rpartition(".")[2]


def keep_points(folder: Path, keys: Collection[str]) -> set[str]:
    """Remove this module's event files, but for those of `append_point` under `keys`. Gives those found."""
    with writing(folder):
        for file in event_files(folder):
            if _key_of(file) not in keys:
                file.unlink()
    return set(map(_key_of, event_files(folder)))


def append_point(folder: Path, key: str, policy: PolicyResult, shown: Results | None) -> None:
    """Add one point as a whole file of its own, so that no interrupt can leave it in part or twice."""
    with scratch(folder) as partial:
        with SummaryWriter(str(partial)) as writer:
            add_band(writer)
            add_point(writer, policy, policy.step or 0)
            if shown:
                add_overview(writer, shown.policies, shown.quantity, policy.step or 0)
        # TensorBoard reads files in the order of their names, which begin with the time.
        name = f"events.out.tfevents.{time.time():.6f}.{key}{SUFFIX}"
        next(partial.iterdir()).replace(folder / name)
