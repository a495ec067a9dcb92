"""`results.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.errors import InputError, reading
from torch_ope.results import (
    LogSummary,
    PolicyResult,
    Results,
    plain,
    with_tuples,
)

FORMAT = 2
FILE_NAME = "results.json"


def strict_json(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2, allow_nan=False, default=plain) + "\n"


@contextmanager
def opened_json(given: str | PathLike[str], name: str, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """The fields of a versioned file, or of the one called `name` in a folder. A failure inside names it."""
    path = Path(given).expanduser()
    path = path / name if path.is_dir() else path
    with reading(path, kind):
        saved = json.loads(path.read_bytes())
        if saved["format"] > newest:
            cause = f"its format, {saved['format']}, is newer than this release"
            raise InputError(path, cause, "Upgrade torch_ope")
        yield saved


def to_json(results: Results) -> str:
    pick = None if results.pick is None else results.pick.name
    return strict_json({"format": FORMAT, "quantity": results.quantity, "pick": pick, **asdict(results)})


def load_results(path: str | PathLike[str]) -> Results:
    """Read a `results.json`, or the one in a folder."""
    with opened_json(path, FILE_NAME, "a results file", FORMAT) as saved:
        return _results(saved)


def _results(saved: dict[str, Any]) -> Results:
    log = LogSummary(**with_tuples(saved["log"]))
    policies = tuple(map(PolicyResult.from_fields, saved["policies"]))
    return Results(
        policies,
        log,
        saved["settings"],
        saved["versions"],
        covariance=_covariance(saved["covariance"], len(policies)) if saved.get("covariance") else None,
        logged=PolicyResult.from_fields(saved["logged"]) if saved.get("logged") else None,
        subgroups={name: _results(group) for name, group in saved.get("subgroups", {}).items()},
    )


def _covariance(rows: Any, count: int) -> tuple[tuple[float, ...], ...]:
    matrix = np.array(rows, float).reshape(count, count)
    if not np.isfinite(matrix).all() or (matrix.diagonal() < 0).any():
        raise ValueError("its covariance is not one")
    return tuple(map(tuple, matrix.tolist()))
