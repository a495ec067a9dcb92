"""A log's columns as checked NumPy arrays, from whatever arrays, lists or tensors were given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torch_ope.data.streaming import STREAMED, Column, Stored, batches, derived, streamed
from torch_ope.errors import InputError
from torch_ope.limits import MOST_NUMBERS_A_ROW, Budget, check_limit
from torch_ope.observations import Array, fields, leaves, packed

# Networks run in float32, where anything larger is infinite.
_LARGEST = float(np.finfo(np.float32).max)


def any_in_row(mask: Array) -> Array:
    """Whether any entry of each row is set."""
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))


def same_rows(first: Array, second: Array) -> Array:
    """Whether each pair of rows is equal, up to rounding to float32."""
    if first.dtype.names:
        return np.logical_and.reduce([same_rows(first[key], second[key]) for key in first.dtype.names])
    same = ~any_in_row(first != second)
    rest = np.flatnonzero(~same)
    if first.dtype.kind == "f":
        same[rest] = ~any_in_row(~np.isclose(first[rest], second[rest], rtol=1e-6, atol=1e-12))
    return same


def as_columns(columns: dict[str, Any], source: str) -> dict[str, Any]:
    """`columns` as numeric arrays of one length. Observations that are large and on disk stay there."""
    arrays = {name: _numbers(values, name, source) for name, values in columns.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} {len(array)}" for name, array in arrays.items())
        raise InputError(source, f"the arrays differ in length ({lengths})", "Give one row a transition")
    return arrays


def _check_finite(array: Array, first: int, name: str, source: str) -> None:
    for key, part in fields(array).items():
        # A sum of squares clears an ordinary column in one quick pass.
        if part.dtype.kind != "f" or float(np.vdot(part, part)) <= _LARGEST:
            continue
        if (odd := any_in_row(~(np.abs(part, dtype=np.float64) <= _LARGEST))).any():
            cause = f"'{name}{key and '/'}{key}' is NaN or infinite at row {first + odd.argmax()}"
            raise InputError(source, cause, "Fix or remove that episode")


def checked_columns(columns: dict[str, Any], source: str) -> dict[str, Any]:
    """`columns` as numeric arrays of one length, with no NaN or infinity."""
    arrays = as_columns(columns, source)
    for name, column in arrays.items():
        if not getattr(column, "finite", False):
            for first, [array] in batches(column):
                _check_finite(array, first, name, source)
        if isinstance(column, Stored):
            column.finite = True
    return arrays


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) or getattr(value, "ndim", 0) > 0


def _numbers(values: Any, name: str, source: str) -> Column:
    values = streamed(values)
    if isinstance(values, Stored) and name.partition("/")[0] in STREAMED:
        _numbers(values[:1], name, source)
        return values
    if isinstance(values, Stored):
        Budget(source).take(values.nbytes)
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.dtype.names:
        values = fields(values)
    # A tuple of arrays is a Tuple observation, and one of numbers or lists is a column.
    if isinstance(values, Mapping) or (isinstance(values, tuple) and any(map(_is_part, values))):
        if not name.endswith("observations"):
            raise InputError(source, f"'{name}' has named parts", "Store it as one array of numbers")
        named = leaves(values, source)
        parts = list(as_columns({f"{name}/{key}": part for key, part in named.items()}, source).values())
        return derived(
            parts, len(parts[0]), lambda rows: packed({k: p[rows] for k, p in zip(named, parts, strict=True)})
        )
    if isinstance(values, list) and values and isinstance(values[0], torch.Tensor):
        values = torch.stack(values)
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(
            source, f"the rows of '{name}' differ in shape", "Give them all one shape"
        ) from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        cause = f"'{name}' is {array.dtype} of shape {array.shape}"
        raise InputError(source, cause, "Store it as an array of numbers, one row a transition")
    if array.size == 0:
        raise InputError(source, f"'{name}' is empty", "Give a log with at least one transition")
    check_limit(
        source, array[0].size, MOST_NUMBERS_A_ROW, f"numbers in a row of '{name}'", "Use smaller rows"
    )
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


def scalars(array: Array, name: str, source: str) -> Array:
    """A column of shape [N] or [N, 1], as [N]."""
    if array.size != len(array):
        raise InputError(source, f"'{name}' has shape {array.shape}", "Store one number a row")
    return array.reshape(-1)


def flags(array: Array, name: str, source: str) -> Array:
    """A column of zeros and ones, as booleans."""
    array = scalars(array, name, source)
    if array.dtype != bool and (odd := (array != 0) & (array != 1)).any():
        cause = f"'{name}' is {array[odd.argmax()]} at row {odd.argmax()}"
        raise InputError(source, cause, "Store flags as 0 and 1, or as booleans")
    return array.astype(bool, copy=False)


def probabilities(array: Array, name: str, source: object, in_table: bool = False) -> Array:
    """A column of numbers in (0, 1], as float64. Messages count a table's rows from 1."""
    array = scalars(array, name, str(source)).astype(np.float64, copy=False)
    if (odd := ~((array > 0) & (array <= 1))).any():
        place = f"data row {odd.argmax() + 1}" if in_table else f"row {odd.argmax()}"
        cause = f"'{name}' is {array[odd.argmax()]:g} in {place}, outside (0, 1]"
        raise InputError(source, cause, "Give the probability of the action that was taken")
    return array
