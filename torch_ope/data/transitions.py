"""`Transitions`, and the checks that every log passes."""

import copy
import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from torch_ope.data.columns import any_in_row, checked_columns, flags, probabilities, same_rows, scalars
from torch_ope.data.names import listed
from torch_ope.data.streaming import Column, Stored, batches, mapped, picked
from torch_ope.errors import InputError
from torch_ope.observations import Array, fields, from_fields
from torch_ope.spaces import (
    Joint,
    Leaf,
    ObservationSpace,
    Spaces,
    box,
    cases,
    describe,
    raw,
    subspaces,
    upright,
)

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from torch_ope.data.tables.codebook import Codebook

OPTIONAL_COLUMNS = ("propensities", "table_rows")
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")

# Past this share of rows that do not follow from the row before, a log is not in time order.
_MOST_BREAKS = 0.25
_SAME_ENVIRONMENT = "Give a log and policies from the same environment, with the same wrappers"
_FEWEST_CLUSTERS = 30
_HELD_OUT_SHARE = 0.1
_SHORT_EPISODE = 30


def _row_shape(array: Column) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    return {k: part.shape[1:] for k, part in fields(array).items()} if array.dtype.names else array.shape[1:]


def _sizes(array: Array) -> dict[str, list[int]]:
    """Each part's shape, but for axes of length 1."""
    return {key: [n for n in part.shape[1:] if n != 1] for key, part in fields(array).items()}


def _span(*arrays: Array) -> tuple[Array, Array]:
    """How many integers each coordinate spans, and the first, which is at most 0."""
    start = np.min([array.min(0) for array in arrays], 0).astype(np.int64).clip(max=0)
    return np.max([array.max(0) for array in arrays], 0).astype(np.int64) + 1 - start, start


def _guess(source: str, *arrays: Column) -> Any:
    first = arrays[0]
    if keys := first.dtype.names:
        return Dict({key: _guess(source, *(array[key] for array in arrays)) for key in keys})
    if first.dtype.kind != "f" and first.size == len(first):
        count, start = _span(*(np.asarray(array).ravel() for array in arrays))
        return Discrete(int(count), start=int(start))
    return box(first.shape[1:] or (1,), source, first.dtype if first.ndim > 2 else None)


class Doubt(NamedTuple):
    """A way in which a log may not mean what it says, and the option that settles it."""

    option: str
    cause: str
    remedy: str


@dataclass(frozen=True, eq=False)
class Transitions:
    """N transitions (s, a, r, s′), each episode's rows together and in time order.

    Nothing is earned after a `terminated` row. A `truncated` row only ends the recording: its
    `next_observations` is the real successor. `start_observations` are the states that policies are valued
    from, by default the first of each episode; with them given, the rows may stand in any order.
    Dict and Tuple observations are given as a mapping or a tuple of arrays, and kept as a structured array.
    `notes` say what was inferred or repaired in reading. `doubts` are None until it has been examined.
    `propensities` are the logging policy's probabilities of the actions that it took.

    A log that was read from a table has the `codebook` of its observations and actions, and the `table` of
    its other columns. `table_rows` [N, 2] are each row's place there and its successor's, or -1 if unknown.
    """

    observations: Column
    actions: Array
    rewards: Array
    next_observations: Column
    terminated: Array
    truncated: Array
    start_observations: Array | None = None
    spaces: Spaces | None = None
    source: str = "log"
    notes: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] | None = None
    propensities: Array | None = None
    codebook: Codebook | None = None
    table: pyarrow.Table | None = None
    table_rows: Array | None = None

    def __post_init__(self) -> None:
        arrays = checked_columns(self._arrays(), self.source)
        if self.propensities is not None:
            arrays["propensities"] = probabilities(arrays["propensities"], "propensities", self.source)
        arrays["rewards"] = scalars(arrays["rewards"], "rewards", self.source).astype(np.float64, copy=False)
        for name in ("terminated", "truncated"):
            arrays[name] = flags(arrays[name], name, self.source)
        if self.start_observations is not None:
            arrays |= checked_columns({"start_observations": self.start_observations}, self.source)
        shape = _row_shape(arrays["observations"])
        for name, array in arrays.items():
            if name.endswith("observations") and (found := _row_shape(array)) != shape:
                cause = f"a row of '{name}' has shape {found}, but one of 'observations' {shape}"
                raise InputError(self.source, cause, "Store all observations in one shape")
            object.__setattr__(self, name, array)

    def __len__(self) -> int:
        return len(self.rewards)

    def _arrays(self) -> dict[str, Any]:
        """Every field that has one row a transition."""
        present = [name for name in OPTIONAL_COLUMNS if getattr(self, name) is not None]
        return {name: getattr(self, name) for name in (*COLUMNS, *present)}

    def column(self, name: str, following: bool = False) -> pandas.Series:
        """A column of the table that the log was read from, with a value for each transition.

        With `following` the values are those of the successors, and missing where the table has no such row.
        """
        if self.codebook is None or self.table is None or self.table_rows is None:
            raise InputError(self.source, f"it is not a table, so it has no column {name!r}", "Give a table")
        from torch_ope.data.tables import cells

        if name in self.codebook.names:
            observations = np.asarray(self.next_observations if following else self.observations)
            return self.codebook.frame(observations)[name].mask(self.terminated & following)
        if name not in self.table.column_names:
            names = listed([*self.codebook.names, *self.table.column_names])
            raise InputError(self.source, f"it has no column {name!r}", f"Use one of {names}")
        rows, later = self.table_rows.T
        if following:
            chained = np.append(~self.ends[:-1] & ~self.breaks, False)
            rows = np.where(chained, np.roll(rows, -1), np.where(self.terminated, -1, later))
        return cells.series(self.table, name, rows, self.source)

    @cached_property
    def ends(self) -> Array:
        """Whether each row carries either flag."""
        return self.terminated | self.truncated

    @cached_property
    def breaks(self) -> Array:
        """Whether each row but the last has no flag, and yet leads elsewhere than to the next."""
        follows = [
            same_rows(following[: len(later)], later)
            for first, [following] in batches(self.next_observations)
            if len(later := self.observations[first + 1 : first + 1 + len(following)])
        ]
        return ~self.ends[:-1] & ~np.concatenate([np.zeros(0, bool), *follows])

    @cached_property
    def digest(self) -> str:
        """Changes with any row, start state or space."""
        digest = hashlib.sha256(self.spaces.to_json().encode() if self.spaces else b"")
        digest.update(self.codebook.to_json().encode() if self.codebook else b"")
        for column in (*self._arrays().values(), self.starts):
            for _, [array] in batches(column):
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    @property
    def ordered(self) -> bool:
        """Whether the rows stand in time order, but for a few that are lost."""
        return bool(self.breaks.sum() <= _MOST_BREAKS * max((~self.ends[:-1]).sum(), 4))

    @cached_property
    def first_rows(self) -> Array:
        """The rows that open an episode: those after a flag. Out of time order, each chain of rows is one."""
        if self.start_observations is None and not self.ordered:
            raise InputError(
                self.source,
                f"{self.breaks.sum()} rows, such as row {self.breaks.argmax() + 1}, do not follow from the "
                "row before, so the start states are unknown",
                "Put the rows in time order, or give --starts or an array 'start_observations'",
            )
        return np.flatnonzero(np.concatenate([[True], self.ends[:-1] | (self.breaks & (not self.ordered))]))

    def noting(self, **fields: Any) -> Transitions:
        """As `replace`, for the fields that hold no rows, and so without checking those again."""
        other = copy.copy(self)
        vars(other).update(fields)
        return other

    def only(self, rows: Array | slice, note: str, **changes: Any) -> Transitions:
        """Those rows, given by index or by mask, after `changes` to whole columns."""
        columns: dict[str, Any] = {name: picked(x, rows) for name, x in (self._arrays() | changes).items()}
        return replace(self, notes=(*self.notes, note), **columns)

    def sampled(self, size: int, seed: int) -> Transitions:
        """`size` rows, of random episodes in their own order. The last one drawn is cut short."""
        turns = np.random.default_rng(seed).permutation(len(self.first_rows))[self.episodes]
        rows = np.argsort(turns, kind="stable")[:size]
        cut = self.truncated | np.append(np.diff(self.episodes) > 0, False)
        cut[rows[-1]] = True
        return self.only(np.sort(rows), f"a sample of {size:,} rows", truncated=cut & ~self.terminated)

    @cached_property
    def episodes(self) -> Array:
        """Each row's episode, counted from 0."""
        return np.repeat(np.arange(len(self.first_rows)), np.diff(self.first_rows, append=len(self)))

    @cached_property
    def is_of_decisions(self) -> bool:
        """Whether its actions are discrete, and have propensities or come in many short episodes."""
        episodes = len(self.first_rows)
        short = episodes >= _FEWEST_CLUSTERS and len(self) <= _SHORT_EPISODE * episodes and self.ordered
        return self.actions.dtype.kind != "f" and (short or self.propensities is not None)

    @cached_property
    def clusters(self) -> Array:
        """Each row's group of dependent rows: its episode, or in a log of few episodes, its block of rows."""
        # The rows' influences sum to 0, so a few long episodes would show no noise at all. Cut those up.
        if len(self.first_rows) >= _FEWEST_CLUSTERS:
            return self.episodes
        return np.arange(len(self)) * _FEWEST_CLUSTERS // len(self)

    @cached_property
    def held_out(self) -> Array:
        """Whether each row is in the tenth of the clusters that features are never trained on.

        Multiples of the golden ratio spread evenly, and fall in step with no pattern in the log's order.
        """
        return (self.clusters + 1) * (1 + 5**0.5) / 2 % 1 < _HELD_OUT_SHARE

    @cached_property
    def training_rows(self) -> Array:
        return np.flatnonzero(~self.held_out)

    @cached_property
    def held_out_rows(self) -> Array:
        return np.flatnonzero(self.held_out)

    @cached_property
    def continues(self) -> Array:
        """Whether the next row is each row's next step, and in the same cluster."""
        return np.append(~self.ends[:-1] & ~self.breaks & (np.diff(self.clusters) == 0), False)

    @cached_property
    def starts(self) -> Array:
        """The states that policies are valued from."""
        given = self.start_observations
        return self.observations[self.first_rows] if given is None else given

    def difference(self, other: Transitions) -> str | None:
        """How this log cannot be of the same task as `other`, in words; None if it can."""
        if self.spaces and other.spaces:
            return self.spaces.difference(other.spaces)
        for name in ("observations", "actions"):
            ours, theirs = (getattr(log, name) for log in (self, other))
            if _sizes(ours) != _sizes(theirs):
                return f"a row of its {name} has shape {_row_shape(ours)}, not {_row_shape(theirs)}"
        return None

    def guess_observations(self) -> ObservationSpace:
        """The observation space that the arrays suggest."""
        if self.codebook and (space := self.codebook.discrete_space) is not None:
            return space
        given = () if self.start_observations is None else (self.start_observations,)
        return _guess(self.source, self.observations, self.next_observations, *given)

    def guess_spaces(self) -> Spaces:
        """The spaces that the arrays suggest: one integer a row is discrete, and so are integer actions."""
        labels = self.codebook.actions if self.codebook else None
        action = Discrete(len(labels)) if labels else _guess(self.source, self.actions)
        if isinstance(action, Box) and self.actions.dtype.kind != "f":
            counts, starts = _span(self.actions)
            action = MultiDiscrete(counts, start=starts)
        return Spaces.of(self.guess_observations(), action, self.source)

    def conformed(self, spaces: Spaces, owner: str) -> Transitions:
        """This log in the shapes and types of `spaces`, which `owner` declares. Actions become numbered."""
        changes: dict[str, Any] = {
            name: self._in_space(name, raw(spaces.action) if name == "actions" else spaces.observation, owner)
            for name in ("observations", "actions", "next_observations", "start_observations")
            if getattr(self, name) is not None
        }
        if isinstance(spaces.action, Joint):
            changes["actions"] = spaces.action.encode(torch.as_tensor(changes["actions"])).numpy()
        return replace(self, spaces=spaces, **changes).noting(breaks=self.breaks)

    def _in_space(self, name: str, space: ObservationSpace, owner: str) -> Column:
        column = getattr(self, name)
        if isinstance(column, Stored) and not all(isinstance(s, Box) for s in subspaces(space).values()):
            for first, [array] in batches(column):
                self._rows_in_space(array, first, name, space, owner)
        return mapped(column, lambda array: self._rows_in_space(array, 0, name, space, owner))

    def _rows_in_space(
        self, array: Array, first: int, name: str, space: ObservationSpace, owner: str
    ) -> Array:
        found, wanted = fields(array), subspaces(space)
        if found.keys() == wanted.keys():
            found = {key: upright(found[key], part) for key, part in wanted.items()}
        if found.keys() != wanted.keys() or any(
            [n for n in found[key].shape[1:] if n != 1] != [n for n in part.shape or () if n != 1]
            for key, part in wanted.items()
        ):
            cause = f"a row of '{name}' has shape {_row_shape(array)}, but {owner} has {describe(space)}"
            if name != "actions" and self.codebook and (encoded := self.codebook.encoded_names):
                cause += f", and {listed(encoded)} held text or empty cells, which were encoded"
            raise InputError(self.source, cause, _SAME_ENVIRONMENT)
        return from_fields(
            {key: self._cast(found[key], first, name, part, owner) for key, part in wanted.items()}
        )

    def _cast(self, array: Array, first: int, name: str, space: Leaf, owner: str) -> Array:
        array = array.reshape(len(array), *space.shape or ())
        if isinstance(space, Box):
            keep = array.dtype in (np.float32, np.float64) or array.dtype == space.dtype == np.uint8
            return array if keep else array.astype(np.float32)
        starts, counts = cases(space)
        digits = array.reshape(len(array), -1) - starts
        if (odd := any_in_row((digits < 0) | (digits >= counts) | (digits % 1 != 0))).any():
            row = odd.argmax()
            cause = f"'{name}' is {array[row]} at row {first + row}, but {owner} has {describe(space)}"
            raise InputError(self.source, cause, _SAME_ENVIRONMENT)
        return array.astype(np.int64, copy=False)
