"""How a table's observations and actions become numbers, and how numbers become its values again."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor

from torch_ope.data.names import listed
from torch_ope.data.tables.cells import check_filled, is_text, refuse, side_by_side, to_numpy
from torch_ope.errors import InputError
from torch_ope.limits import MOST_ACTIONS, MOST_CATEGORIES, MOST_ONE_HOT, Budget, check_limit
from torch_ope.observations import Array, thinned

_MOST_DECIMALS = 6
_FEWER = "Leave out a column that identifies rows, or group its rare values"


@dataclass(frozen=True)
class Variable:
    """One observation column: of `categories`, among which None is an empty cell, or else of numbers.

    Numbers have a `dtype` and at most `decimals` decimals. `fill` stands in for those that are missing, and
    `size` is the length of a cell that holds a vector.
    """

    name: str
    categories: tuple[Any, ...] | None = None
    dtype: str = "float64"
    decimals: int | None = None
    fill: float | None = None
    size: int | None = None

    @property
    def width(self) -> int:
        return len(self.categories) if self.categories else self.size or 1

    def lacks(self, column: Any) -> Any:
        """Whether each cell holds what this variable never did."""
        if self.categories:
            return _places(column, self.categories).is_null()
        if self.size is None and is_text(column):
            return column.is_valid()
        return pc.and_(column.is_null(nan_is_null=True), self.fill is None)


def _places(column: Any, labels: tuple[Any, ...]) -> Any:
    """Each cell's place among `labels`, or null. Where they differ in type, they are compared as text."""
    known = pa.array(labels)
    if known.type != column.type:
        known, column = known.cast(pa.string()), column.cast(pa.string())
    return pc.index_in(column, known)


def _distinct(columns: Sequence[Any], name: str, most: int, source: object) -> tuple[Any, ...]:
    """The values of `columns` in order, with numbers by size and None last."""
    found = [pc.unique(column) for column in columns]
    found = [each.cast(pa.string()) for each in found] if any(map(is_text, found)) else found
    check_limit(source, max(map(len, found)), most, f"values of '{name}'", _FEWER)
    values = {value if value == value else None for each in found for value in each.to_pylist()}

    def order(value: Any) -> tuple[Any, ...]:
        return (0, len(value), value) if isinstance(value, str) and value.isdecimal() else (1, 0, value)

    return (*sorted(values - {None}, key=order), *values & {None})


def _decimals(values: Array) -> int | None:
    for decimals in range(_MOST_DECIMALS + 1 if values.dtype == np.float64 else 0):
        if all(np.array_equal(part.round(decimals), part) for part in (thinned(values, 256), values)):
            return decimals
    return None


def _variable(name: str, columns: Sequence[Any], categorical: bool, source: object) -> Variable:
    filled = [column for column in columns if column.null_count < len(column)]
    gaps = any(column.null_count for column in columns)
    if categorical or not filled or any(is_text(x) or (gaps and x.type == pa.bool_()) for x in filled):
        return Variable(name, _distinct(columns, name, MOST_CATEGORIES, source))
    kind = filled[0].type
    if pa.types.is_struct(kind) or not (
        pa.types.is_nested(kind) or filled[0][:0].to_numpy().dtype.kind in "biuf"
    ):
        raise InputError(source, f"'{name}' holds {kind}", "Make it numbers or text, or leave it out")
    if pa.types.is_nested(kind):
        first = to_numpy(filled[0][:1], name, source)
        return Variable(name, dtype=first.dtype.name, size=first.size)
    values = np.concatenate([column.drop_null().to_numpy() for column in filled])
    if (missing := np.isnan(values)).any():
        values, gaps = values[~missing], True
    fill = (float(np.quantile(values, 0.5, method="lower")) if len(values) else 0.0) if gaps else None
    return Variable(name, dtype=values.dtype.name, decimals=_decimals(values), fill=fill)


@dataclass(frozen=True)
class Codebook:
    """A table's observation columns, and the labels of its `actions` if those are not numbers.

    Where all columns are categories, an observation holds each one's index. Otherwise it holds the columns in
    order with categories one-hot, and then for each column of numbers with gaps, whether it is missing.
    """

    variables: tuple[Variable, ...]
    actions: tuple[Any, ...] | None = None

    @classmethod
    def of(
        cls, observations: Sequence[pa.Table], labels: Any, categorical: Collection[str], source: object
    ) -> Codebook:
        """For tables whose columns match by place, and a column of action labels or None."""
        variables = [
            _variable(name, [table[place] for table in observations], name in categorical, source)
            for place, name in enumerate(observations[0].column_names)
        ]
        flags = [each for each in variables if each.dtype == "bool" and not each.size]
        if 0 < sum(bool(each.categories) for each in variables) == len(variables) - len(flags):
            variables = [Variable(x.name, (False, True)) if x in flags else x for x in variables]
        for each in variables if not all(each.categories for each in variables) else ():
            check_limit(source, len(each.categories or ()), MOST_ONE_HOT, f"values of '{each.name}'", _FEWER)
        actions = None if labels is None else _distinct([labels], "actions", MOST_ACTIONS, source)
        return cls(tuple(variables), actions)

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def encoded_names(self) -> list[str]:
        """The columns that an observation does not hold as they stand."""
        return [each.name for each in self.variables if each.categories or each.fill is not None]

    @property
    def discrete_space(self) -> Discrete | MultiDiscrete | None:
        """The observations' space, if all columns are categories."""
        if not self.variables or not all(variable.categories for variable in self.variables):
            return None
        counts = [variable.width for variable in self.variables]
        return Discrete(counts[0]) if len(counts) == 1 else MultiDiscrete(counts)

    def knows(self, table: pa.Table) -> Array:
        """Whether each row of a table holds only what these columns have held."""
        pairs = zip(self.variables, table.columns, strict=False)
        lacking = [np.asarray(variable.lacks(column)) for variable, column in pairs]
        return ~np.logical_or.reduce([np.zeros(len(table), bool), *lacking])

    def encode(self, table: pa.Table, source: object) -> Array:
        """The observations of a table whose columns match these by place."""
        if table.num_columns != len(self.variables):
            cause = f"{listed(table.column_names)} do not match the observations, {listed(self.names)}"
            raise InputError(source, cause, "Give observations and next_observations the same columns")
        discrete, blocks, flags = self.discrete_space is not None, [], []
        Budget(source).take(8 * len(table) * sum(1 if discrete else each.width for each in self.variables))
        for variable, name, column in zip(self.variables, table.column_names, table.columns, strict=True):
            refuse(
                source, name, column, variable.lacks(column), "which the log never has", "Correct that cell"
            )
            if variable.categories:
                places = _places(column, variable.categories).to_numpy().astype(np.int64)
                blocks.append(places if discrete else places[:, None] == np.arange(variable.width))
            elif variable.fill is None:
                blocks.append(to_numpy(column, name, source))
            else:
                values = column.cast(pa.float64()).to_numpy()
                flags.append(np.isnan(values))
                blocks.append(np.where(flags[-1], variable.fill, values))
        return side_by_side(blocks + flags)

    def decode(self, observations: Array | Tensor) -> pa.Table:
        """The nearest rows of a table to a batch of observations, which may be imagined ones."""
        if not self.variables:
            cause = "its observations are nested, and so have no place in a data frame"
            raise InputError("the table", cause, "Give each number or vector a column of its own")
        rows = observations.numpy(force=True) if isinstance(observations, Tensor) else observations
        rows, discrete = rows.reshape(len(rows), -1), self.discrete_space is not None
        edges = np.cumsum([1 if discrete else variable.width for variable in self.variables])
        *blocks, rest = np.split(rows, edges, 1)
        columns, flags = [], iter(rest.T > 0.5)
        for variable, block in zip(self.variables, blocks, strict=True):
            if variable.categories:
                places = block[:, 0].astype(int) if discrete else block.argmax(1)
                columns.append(pa.array(variable.categories).take(places))
                continue
            decimals = variable.decimals if variable.dtype.startswith("float") else 0
            values = block if decimals is None else block.astype(np.float64).round(decimals)
            values = values.astype(variable.dtype).ravel()
            cells = pa.array(values, mask=None if variable.fill is None else next(flags))
            columns.append(
                pa.FixedSizeListArray.from_arrays(cells, variable.size) if variable.size else cells
            )
        return pa.table(columns, names=self.names)

    def frame(self, observations: Array | Tensor) -> Any:
        """A batch of observations as a pandas data frame, with the table's own names and values."""
        return self.decode(observations).to_pandas()

    def action_indices(self, labels: Any, source: object, column: str = "actions") -> Array:
        """The index of each of `labels` among `actions`. Errors name the `source` and its `column`."""
        assert self.actions is not None
        labels = labels if isinstance(labels, pa.ChunkedArray) else pa.table({column: labels})[0]
        check_filled(labels, column, source)
        places, known = _places(labels, self.actions), listed(map(str, self.actions))
        refuse(source, column, labels, places.is_null(), "which the log never takes", f"Use one of {known}")
        return places.to_numpy().astype(np.int64)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Codebook:
        saved = json.loads(text)
        variables = [Variable(**each) for each in saved["variables"]]
        variables = [
            replace(each, categories=each.categories and tuple(each.categories)) for each in variables
        ]
        return cls(tuple(variables), saved["actions"] and tuple(saved["actions"]))
