"""Observations as arrays and as tensors.

A Dict observation is a structured array in a log, so that rows slice like any others, and a dict of tensors
when a network sees it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Observations = Tensor | dict[str, Tensor]


def packed(values: Any, leading: int = 1) -> Array:
    """A new array; from a mapping, a structured one whose fields share their `leading` dimensions."""
    if not isinstance(values, Mapping):
        return np.array(values)
    parts = {key: np.asarray(values[key]) for key in sorted(values)}
    layout = [(key, part.dtype, part.shape[leading:]) for key, part in parts.items()]
    array = np.empty(next(iter(parts.values())).shape[:leading], layout)
    for key, part in parts.items():
        array[key] = part
    return array


def fields(array: Array) -> dict[str, Array]:
    """A structured array's fields by name. A plain array is its own one field, with the name ''."""
    return {key: array[key] for key in array.dtype.names} if array.dtype.names else {"": array}


def thinned(rows: Array, most: int) -> Array:
    """At most `most` of the rows, evenly spaced."""
    return rows[:: max(-(-len(rows) // most), 1)]


def to_tensors(array: Array, device: torch.device) -> Observations:
    if array.dtype.names:
        return {key: torch.as_tensor(part.copy(), device=device) for key, part in fields(array).items()}
    return torch.as_tensor(array, device=device)


def parts(observations: Observations) -> list[Tensor]:
    """The tensors of a batch, in the order of their keys."""
    if isinstance(observations, Tensor):
        return [observations]
    return [observations[key] for key in sorted(observations)]


def each(function: Callable[[Tensor], Tensor], observations: Observations) -> Observations:
    if isinstance(observations, Tensor):
        return function(observations)
    return {key: function(part) for key, part in observations.items()}
