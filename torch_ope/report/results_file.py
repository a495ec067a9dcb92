"""`results.json`, and the fits beside it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from torch_ope.engine.fits import PolicyFit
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
FITS_FORMAT = 1
FITS_NAME = "torch_ope_fits.safetensors"


def strict_json(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2, allow_nan=False, default=plain) + "\n"


def _check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(path, f"its format, {found}, is newer than this release", "Upgrade torch_ope")


@contextmanager
def opened_json(given: str | PathLike[str], name: str, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """The fields of a versioned file, or of the one called `name` in a folder. A failure inside names it."""
    path = Path(given).expanduser()
    path = path / name if path.is_dir() else path
    with reading(path, kind):
        saved = json.loads(path.read_bytes())
        _check_format(path, saved["format"], newest)
        yield saved


def to_json(results: Results) -> str:
    pick = None if results.pick is None else results.pick.name
    return strict_json({"format": FORMAT, "quantity": results.quantity, "pick": pick, **asdict(results)})


def _identity(policies: tuple[PolicyResult, ...]) -> str:
    """What ties a file of fits to its results, which another evaluation may since have replaced."""
    return json.dumps([(policy.name, policy.value) for policy in policies])


def write_fits(results: Results, folder: Path) -> None:
    """Policy k's tensors are named as in `k.Sigma`. With no fits, nothing is written."""
    fits = (policy.fit.tensors(f"{k}.") for k, policy in enumerate(results) if policy.fit)
    if tensors := {name: tensor.clone() for own in fits for name, tensor in own.items()}:
        about = {"format": FITS_FORMAT, "policies": _identity(results.policies)}
        (folder / FITS_NAME).write_bytes(safetensors.torch.save(tensors, {"torch_ope": json.dumps(about)}))


def _with_fits(policies: tuple[PolicyResult, ...], path: Path) -> tuple[PolicyResult, ...]:
    if not path.exists():
        return policies
    with reading(path, "a file of fits"), safetensors.safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["torch_ope"])
        _check_format(path, about["format"], FITS_FORMAT)
        if about["policies"] != _identity(policies):
            return policies
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tuple(replace(each, fit=PolicyFit.read(tensors, f"{k}.")) for k, each in enumerate(policies))


def load_results(path: str | PathLike[str]) -> Results:
    """Read a `results.json`, or the one in a folder, with any fits that were saved beside it."""
    given = Path(path).expanduser()
    with opened_json(path, FILE_NAME, "a results file", FORMAT) as saved:
        results = _results(saved)
    fits = (given if given.is_dir() else given.parent) / FITS_NAME
    return replace(results, policies=_with_fits(results.policies, fits))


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
