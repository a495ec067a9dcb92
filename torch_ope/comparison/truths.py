"""True values that the user already has."""

import math
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from torch_ope.errors import InputError, reading
from torch_ope.report.results_file import load_results
from torch_ope.results import Truth, quantity_name

TruthsLike = str | PathLike[str] | Mapping[str, float] | Iterable[float]

_FORMS = (
    "Give a mapping from each policy's name to its value, a list in their order, or results with rollouts"
)


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, so that a name such as 010 keeps its spelling."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if len(found := super().construct_mapping(node, deep)) < len(node.value):
            raise ValueError("a name stands in it twice")
        return found


def _read(path: Path, settings: dict[str, Any]) -> Any:
    if not path.is_dir():
        with reading(path, "a YAML or JSON file of true values"):
            found = yaml.load(path.read_bytes(), _Loader)
        if not isinstance(found, dict) or not isinstance(found.get("policies"), list):
            return found
    results = load_results(path)
    if results.quantity != (wanted := quantity_name(settings)):
        cause = f"its values are the {results.quantity}, but this job's are the {wanted}"
        raise InputError(path, cause, "Use the same --gamma and --horizon")
    return {policy.name: policy.truth for policy in results if policy.truth}


def _truth(value: Any, name: str, source: object) -> Truth:
    if isinstance(value, Truth):
        return value
    try:
        number = float(value)
    except TypeError, ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(source, f"the value of '{name}' is {value!r}", "Give a finite number, such as 12.5")
    return Truth(number, None, 0)


def given_truths(given: Any, names: list[str], settings: dict[str, Any]) -> list[Truth]:
    """The true value of each policy in `names`, from a mapping, a list, or a file or folder of them."""
    source: object = "--truths"
    if isinstance(given, str | PathLike):
        source = path = Path(given).expanduser()
        given = _read(path, settings)
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(source, "it holds no true values", _FORMS)
    if not isinstance(given, Mapping):
        if len(values := list(given)) != len(names):
            raise InputError(source, f"it has {len(values)} values for {len(names)} policies", _FORMS)
        given = dict(zip(names, values, strict=True))
    named = {str(name): _truth(value, name, source) for name, value in given.items()}
    if missing := [name for name in names if name not in named]:
        raise InputError(source, f"it has no true value for '{missing[0]}'", _FORMS)
    return [named[name] for name in names]
