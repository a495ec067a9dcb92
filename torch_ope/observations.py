"""Observations as arrays and as tensors.

A Dict or Tuple observation is a structured array of its leaves in a log, so that rows slice like any others,
and a flat dict of tensors inside. A user's network sees it nested again.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.limits import MOST_LEVELS, MOST_PARTS, check_limit

Array = NDArray[Any]
Observations = Tensor | dict[str, Tensor]

# A leaf's key is its path. A Tuple's places are named as in Minari's files.
JOIN, PLACE = "::", "_index_"
# The key of the observation itself, where a job keeps an agent's history beside it.
NOW = "_now"


def leaves(value: Any, source: object = "observations", path: tuple[str, ...] = ()) -> dict[str, Any]:
    """The leaves of nested mappings and tuples, by sorted key. Anything else is its own, with the key ''."""
    if isinstance(value, tuple):
        value = {f"{PLACE}{place}": part for place, part in enumerate(value)}
    if not isinstance(value, Mapping):
        return {JOIN.join(path): value}
    if not len(value):
        raise InputError(source, "an observation has a part with nothing in it", "Leave that part out")
    check_limit(source, len(path) + 1, MOST_LEVELS, "levels of nesting", "Flatten the observations")
    found: dict[str, Any] = {}
    for key in value:
        found |= leaves(value[key], source, (*path, str(key)))
        check_limit(source, len(found), MOST_PARTS, "parts in an observation", "Join them into one Box")
    return dict(sorted(found.items()))


def nested(flat: Any) -> Any:
    """Undo `leaves`."""
    if not isinstance(flat, dict) or "" in flat:
        return flat[""] if isinstance(flat, dict) else flat
    groups: dict[str, dict[str, Any]] = {}
    for key, part in flat.items():
        head, _, rest = key.partition(JOIN)
        groups.setdefault(head, {})[rest] = part
    places = [f"{PLACE}{place}" for place in range(len(groups))]
    if groups.keys() == set(places):
        return tuple(nested(groups[place]) for place in places)
    return {head: nested(group) for head, group in groups.items()}


def current(observations: Observations) -> Observations:
    """The observations themselves, without any history that a job keeps beside them."""
    own = {key.partition(JOIN)[2]: x for key, x in keyed(observations).items() if key.split(JOIN)[0] == NOW}
    return own.get("", own) if own else observations


def packed(values: Any, leading: int = 1) -> Array:
    """A new array; from nested values, a structured one whose fields share their `leading` dimensions."""
    if not isinstance(values, Mapping | tuple):
        return np.array(values)
    parts = {key: np.asarray(part) for key, part in leaves(values).items()}
    layout = [(key, part.dtype, part.shape[leading:]) for key, part in parts.items()]
    array = np.empty(next(iter(parts.values())).shape[:leading], layout)
    for key, part in parts.items():
        array[key] = part
    return array


def from_fields(parts: dict[str, Array]) -> Array:
    """Undo `fields`."""
    return parts[""] if "" in parts else packed(parts)


def fields(array: Any) -> dict[str, Any]:
    """A structured array's fields by name. A plain array is its own one field, with the name ''."""
    return {key: array[key] for key in array.dtype.names} if array.dtype.names else {"": array}


def thinned(rows: Any, most: int) -> Array:
    """At most `most` of the rows, evenly spaced."""
    return rows[:: max(-(-len(rows) // most), 1)]


def to_device(array: Array, device: torch.device) -> Tensor:
    """A copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    tensor = torch.as_tensor(array)
    if torch.device(device).type == "cpu":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def to_tensors(array: Array, device: torch.device) -> Observations:
    if array.dtype.names:
        return {key: to_device(part.copy(), device) for key, part in fields(array).items()}
    return to_device(array, device)


def keyed(observations: Observations) -> dict[str, Tensor]:
    """As `fields`, for a batch of tensors."""
    return {"": observations} if isinstance(observations, Tensor) else observations


def parts(observations: Observations) -> list[Tensor]:
    """The tensors of a batch, in the order of their keys."""
    if isinstance(observations, Tensor):
        return [observations]
    return [observations[key] for key in sorted(observations)]


def flat(observations: Observations) -> Tensor:
    """A batch of vectors, or of Dicts of them, as float64 [N, size]."""
    return torch.cat([part.reshape(len(part), -1).double() for part in parts(observations)], 1)


def each(function: Callable[[Tensor], Tensor], observations: Observations) -> Observations:
    if isinstance(observations, Tensor):
        return function(observations)
    return {key: function(part) for key, part in observations.items()}
