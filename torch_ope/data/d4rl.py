"""Named arrays, as D4RL has them. Every layout of one row a transition comes through here."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torch_ope.data.names import D4RL, LABELS, NAME_THEM, listed, roles
from torch_ope.data.transitions import COLUMNS, Transitions
from torch_ope.errors import InputError
from torch_ope.spaces import Spaces

FORMAT = 1


def to_arrays(log: Transitions) -> dict[str, Any]:
    """The arrays that a file holds: D4RL's, this format's version, and the spaces where known."""
    arrays = {name: getattr(log, column) for name, column in zip(D4RL, COLUMNS, strict=True)}
    arrays["torch_ope_format"] = np.array(FORMAT)
    if log.start_observations is not None:
        arrays["start_observations"] = log.start_observations
    if log.spaces is not None:
        arrays["torch_ope_spaces"] = np.array(log.spaces.to_json().encode())
    return arrays


def by_role(stored: Mapping[str, Any], mapping: Mapping[str, Any] | None, source: str) -> dict[str, Any]:
    """The arrays that have a role, under its name. Several for one role stand side by side."""
    found = roles(map(str, stored), mapping, source)
    if not found:
        raise InputError(
            source, f"none of its arrays is known (it has {listed(map(str, stored))})", NAME_THEM
        )
    return {
        role: stored[names[0]] if len(names) == 1 else np.column_stack([stored[name] for name in names])
        for role, names in found.items()
        if role not in (*LABELS, "step") or role in (mapping or {})
    }


def own_spaces(stored: Mapping[str, Any], source: str) -> Spaces | None:
    if (version := int(np.asarray(stored.get("torch_ope_format", FORMAT)))) > FORMAT:
        raise InputError(source, f"its format, {version}, is newer than this release", "Upgrade torch_ope")
    text = stored.get("torch_ope_spaces")
    return None if text is None else Spaces.from_json(np.asarray(text).item(), source)
