"""A comparison's output folder: tidy CSV and JSON, plots, and TensorBoard's HParams table and projector."""

import csv
import math
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torch_ope.comparison.plots import FILE_NAMES, figures
from torch_ope.comparison.results import SWEPT, Candidate, Comparison, summarised
from torch_ope.data.transitions import Transitions
from torch_ope.errors import printable
from torch_ope.observations import Array
from torch_ope.report import plots
from torch_ope.report.curves import safe_name
from torch_ope.report.folder import check_own, replacing
from torch_ope.report.results_file import opened_json, strict_json
from torch_ope.results import LogSummary, with_tuples

FORMAT = 2
_JSON = "comparison.json"
_SUFFIX = ".torch_ope_comparison"
_EVENT_FILES = f"hparams/*/*{_SUFFIX}", f"projector/*{_SUFFIX}", f".partial-*/**/*{_SUFFIX}"


class Projection(NamedTuple):
    """Each representation's `points` [n, k] at those `rows` of the log."""

    log: Transitions
    rows: Array
    points: dict[str, Tensor]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def _write_tables(comparison: Comparison, folder: Path) -> None:
    rows, best = comparison.rows, comparison.recommended
    with (folder / "comparison.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0]), *(map(_cell, row.values()) for row in rows)])
    fields = {
        "format": FORMAT,
        "quantity": comparison.quantity,
        "recommended": best and {"features": best.features, "ridge": best.ridge, "imagine": best.imagine},
        "candidates": [asdict(candidate) for candidate in comparison.candidates],
        "rows": rows,
        "log": asdict(comparison.log),
        "settings": comparison.settings,
        "versions": comparison.versions,
    }
    (folder / _JSON).write_text(strict_json(fields), encoding="utf-8")


def load_comparison(path: str | PathLike[str]) -> Comparison:
    """Read a `comparison.json`, or the one in a folder. It holds the rows of the trials, and no `trials`."""
    with opened_json(path, _JSON, "a comparison", FORMAT) as saved:
        candidates = tuple(Candidate(**fields) for fields in saved["candidates"])
        log = LogSummary(**with_tuples(saved["log"]))
        return Comparison(saved["rows"], candidates, log, saved["settings"], saved["versions"])


def _write_hparams(comparison: Comparison, folder: Path) -> None:
    """One run for each trial. TensorBoard takes the columns from any one of them, so all have the same."""
    measured = [summarised(trial.rows) for trial in comparison.trials]
    names = [name for name in measured[0] if any(own[name] is not None for own in measured)]
    settings = [{name: getattr(trial, name) for name in SWEPT} for trial in comparison.trials]
    choices = {"features": list(dict.fromkeys(own["features"] for own in settings))}
    for number, (swept, own) in enumerate(zip(settings, measured, strict=True), 1):
        metrics = {f"compare/{name}": math.nan if own[name] is None else own[name] for name in names}
        swept["ridge"] = swept["ridge"] or "default"
        place = folder / f"{number:03}_{safe_name(swept['features'])}"
        with SummaryWriter(str(place), filename_suffix=_SUFFIX) as writer:
            # `add_hparams` would open a second file, under a name that is not ours to replace.
            for summary in hparams(swept, metrics, dict(choices)):
                cast(FileWriter, writer.file_writer).add_summary(summary)
            for tag, value in metrics.items():
                writer.add_scalar(tag, value, 0)


def _write_projector(projection: Projection, folder: Path) -> None:
    log, rows, points = projection
    labels = {"reward": log.rewards[rows], "step in episode": rows - log.first_rows[log.episodes[rows]]}
    actions = log.actions[rows].reshape(len(rows), -1).T[:8]
    labels |= {f"action {place}" if len(actions) > 1 else "action": a for place, a in enumerate(actions)}
    labels |= {"terminated": log.terminated[rows], "episode": log.episodes[rows]}
    table = [[f"{value:.6g}" for value in row] for row in np.array(list(labels.values()), float).T]
    with SummaryWriter(str(folder), filename_suffix=_SUFFIX) as writer:
        for number, (name, own) in enumerate(points.items(), 1):
            writer.add_embedding(
                own, table, tag=f"{number:03}_{safe_name(name)}", metadata_header=list(labels)
            )


def check_comparison_folder(folder: Path, overwrite: bool) -> None:
    names = _JSON, "comparison.csv", *FILE_NAMES, "projector/projector_config.pbtxt"
    check_own(folder, names, _EVENT_FILES, overwrite)


def save_comparison(comparison: Comparison, folder: Path, projection: Projection) -> None:
    earlier = *_EVENT_FILES, *FILE_NAMES, "projector/00000/[0-9][0-9][0-9]_*/*.tsv"
    with replacing(folder, earlier) as partial:
        _write_tables(comparison, partial)
        for name, figure in figures(comparison).items():
            plots.save(figure, partial / name)
        _write_hparams(comparison, partial / "hparams")
        _write_projector(projection, partial / "projector")
