"""A log that may have changed each time it is looked at, as a live replay buffer has."""

import math
import operator
from typing import Any

from torch_ope.data.sources import LogLike
from torch_ope.data.transitions import Transitions
from torch_ope.engine.training import FEWEST_ROWS


def _is_buffer(part: Any) -> bool:
    return hasattr(part, "dones") and hasattr(part, "pos")


def _can_change(part: Any) -> bool:
    return _is_buffer(part) or isinstance(part, dict) or hasattr(part, "columns")


def _rows(part: Any) -> float:
    """How many rows `part` holds. A file counts as enough, unread."""
    if _is_buffer(part):
        return (len(part.dones) if part.full else part.pos) * part.n_envs
    if isinstance(part, dict):
        return max((operator.length_hint(column) for column in part.values()), default=0)
    return len(part) if _can_change(part) or isinstance(part, Transitions) else math.inf


def current_parts(data: LogLike) -> list[Any] | None:
    """The parts of a log, or of the one that a function returns. None while they hold too few rows."""
    now = data() if callable(data) else data
    parts = list(now) if isinstance(now, list | tuple) else [now]
    return parts if isinstance(data, Transitions) or sum(map(_rows, parts)) >= FEWEST_ROWS else None


def may_differ(parts: list[Any], before: list[Any]) -> bool:
    """Whether `parts` have to be read again. The same files and `Transitions` are read only once."""
    return list(map(id, parts)) != list(map(id, before)) or any(map(_can_change, parts))
