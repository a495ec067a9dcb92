"""`results.json`."""

import json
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

FORMAT = 1
FILE_NAME = "results.json"


def to_json(results: Results) -> str:
    """Strict JSON."""
    pick = None if results.pick is None else results.pick.name
    fields = {"format": FORMAT, "quantity": results.quantity, "pick": pick, **asdict(results)}
    return json.dumps(fields, indent=2, allow_nan=False, default=plain) + "\n"


def load_results(path: str | PathLike[str]) -> Results:
    """Read a `results.json`, or the one in a folder."""
    path = Path(path).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    with reading(path, "a results file"):
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            cause = f"its format, {saved['format']}, is newer than this release"
            raise InputError(path, cause, "Upgrade torch_ope")
        log = LogSummary(**with_tuples(saved["log"]))
        policies = tuple(map(PolicyResult.from_fields, saved["policies"]))
        covariance = _covariance(saved["covariance"], len(policies)) if saved.get("covariance") else None
        return Results(policies, log, saved["settings"], saved["versions"], covariance)


def _covariance(rows: Any, count: int) -> tuple[tuple[float, ...], ...]:
    matrix = np.array(rows, float).reshape(count, count)
    if not np.isfinite(matrix).all() or (matrix.diagonal() < 0).any():
        raise ValueError("its covariance is not one")
    return tuple(map(tuple, matrix.tolist()))
