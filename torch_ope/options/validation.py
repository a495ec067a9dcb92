"""Checks on the values that users give."""

import math
from dataclasses import MISSING, dataclass, fields
from numbers import Integral, Real
from typing import Any

from torch_ope.errors import InputError


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False, strict: bool = False
) -> None:
    """Refuse a setting outside [low, high], or outside (low, high) if `strict`. None passes."""
    if value is None:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral if whole else Real)
        or not (math.isfinite(value) and low <= float(value) <= high)
        or (strict and value in (low, high))
    ):
        if high == math.inf:
            wanted = f"above {low}" if strict else f"of at least {low}"
        else:
            wanted = f"{'strictly ' if strict else ''}between {low} and {high}"
        kind = "whole number" if whole else "number"
        cause = "is out of range" if isinstance(value, Real) else "is not a number"
        raise InputError(f"--{name}", f"{value!r} {cause}", f"Give a {kind} {wanted}")


def check_flag(name: str, value: Any) -> None:
    if value not in (None, True, False):
        raise InputError(f"--{name}", f"{value!r} is not a boolean", "Give true or false")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"--{name}", f"{value!r} is not a choice", f"Use {', '.join(choices)}")


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        # None, as from a YAML key left empty, means the default.
        for field in fields(self):
            if getattr(self, field.name) is None and field.default is not MISSING:
                object.__setattr__(self, field.name, field.default)

    def only[T: Options](self, kind: type[T]) -> T:
        """Those of these options that a base class declares."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})
