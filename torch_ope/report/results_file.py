"""`results.json`."""

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from torch_ope.errors import InputError, reading
from torch_ope.evaluation.results import Bound, LogSummary, PolicyResult, Results, Truth

FORMAT = 1
FILE_NAME = "results.json"


def to_json(results: Results) -> str:
    """Strict JSON. NumPy numbers and paths among the settings become plain ones."""
    fields = {"format": FORMAT, "quantity": results.quantity, **asdict(results)}
    return json.dumps(fields, indent=2, allow_nan=False, default=_plain) + "\n"


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


def load_results(path: str | PathLike[str]) -> Results:
    """Read a `results.json`, or the one in a folder."""
    path = Path(path).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    with reading(path, "a results file"):
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            cause = f"its format, {saved['format']}, is newer than this release"
            raise InputError(path, cause, "Upgrade torch_ope")
        log = LogSummary(**_with_tuples(saved["log"]))
        return Results(tuple(map(_policy, saved["policies"])), log, saved["settings"], saved["versions"])


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def _policy(fields: dict[str, Any]) -> PolicyResult:
    nested: dict[str, Any] = {
        key: kind(**fields[key]) for key, kind in (("bound", Bound), ("truth", Truth)) if fields[key]
    }
    return PolicyResult(**_with_tuples(fields) | nested)
