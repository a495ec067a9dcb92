"""`Transitions`, and the checks that every log passes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from torch_ope.errors import InputError
from torch_ope.spaces import Space, Spaces, describe

Array = NDArray[Any]

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")

# Past this share of rows that do not follow from the row before, a log is not in time order.
_MOST_BREAKS = 0.25
# Networks run in float32, where anything larger is infinite.
_LARGEST = float(np.finfo(np.float32).max)


def _rows(mask: Array) -> Array:
    """Whether any entry of each row is set."""
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))


def same_rows(first: Array, second: Array) -> Array:
    """Whether each pair of rows is equal, up to rounding to float32."""
    same = ~_rows(first != second)
    rest = np.flatnonzero(~same)
    same[rest] = ~_rows(~np.isclose(first[rest], second[rest], rtol=1e-6, atol=1e-12))
    return same


def checked_columns(columns: dict[str, Any], source: str) -> dict[str, Array]:
    """`columns` as finite numeric arrays of one length."""
    arrays = {name: _numbers(values, name, source) for name, values in columns.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} {len(array)}" for name, array in arrays.items())
        raise InputError(source, f"the arrays differ in length ({lengths})", "Give one row a transition")
    return arrays


def _numbers(values: Any, name: str, source: str) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        cause = f"'{name}' is {array.dtype} of shape {array.shape}"
        raise InputError(source, cause, "Store it as an array of numbers, one row a transition")
    if array.size == 0:
        raise InputError(source, f"'{name}' is empty", "Give a log with at least one transition")
    if array.dtype.kind == "f" and not -_LARGEST <= float(array.min()) <= float(array.max()) <= _LARGEST:
        row = _rows(~(np.abs(array, dtype=np.float64) <= _LARGEST)).argmax()
        raise InputError(source, f"'{name}' is NaN or infinite at row {row}", "Fix or remove that episode")
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


def scalars(array: Array, name: str, source: str) -> Array:
    """A column of shape [N] or [N, 1], as [N]."""
    if array.size != len(array):
        raise InputError(source, f"'{name}' has shape {array.shape}", "Store one number a row")
    return array.reshape(-1)


def flags(array: Array, name: str, source: str) -> Array:
    """A column of zeros and ones, as booleans."""
    array = scalars(array, name, source)
    if (odd := (array != 0) & (array != 1)).any():
        cause = f"'{name}' is {array[odd.argmax()]} at row {odd.argmax()}"
        raise InputError(source, cause, "Store flags as 0 and 1, or as booleans")
    return array.astype(bool)


@dataclass(frozen=True, eq=False)
class Transitions:
    """N transitions (s, a, r, s′), each episode's rows together and in time order.

    Nothing is earned after a `terminated` row. A `truncated` row only ends the recording: its
    `next_observations` is the real successor. `start_observations` are the states that policies are valued
    from, by default the first of each episode; with them given, the rows may stand in any order.
    """

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminated: Array
    truncated: Array
    start_observations: Array | None = None
    spaces: Spaces | None = None
    source: str = "log"

    def __post_init__(self) -> None:
        arrays = checked_columns({name: getattr(self, name) for name in COLUMNS}, self.source)
        arrays["rewards"] = scalars(arrays["rewards"], "rewards", self.source).astype(np.float64, copy=False)
        for name in ("terminated", "truncated"):
            arrays[name] = flags(arrays[name], name, self.source)
        if self.start_observations is not None:
            arrays |= checked_columns({"start_observations": self.start_observations}, self.source)
        shape = arrays["observations"].shape[1:]
        for name, array in arrays.items():
            if name.endswith("observations") and array.shape[1:] != shape:
                cause = f"a row of '{name}' has shape {array.shape[1:]}, but one of 'observations' {shape}"
                raise InputError(self.source, cause, "Store all observations in one shape")
            object.__setattr__(self, name, array)

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def first_rows(self) -> Array:
        """The rows that open an episode: those after a flag, or after a row that led elsewhere."""
        flagged = (self.terminated | self.truncated)[:-1]
        breaks = ~flagged & ~same_rows(self.next_observations[:-1], self.observations[1:])
        if self.start_observations is None and breaks.sum() > _MOST_BREAKS * max((~flagged).sum(), 4):
            raise InputError(
                self.source,
                f"{breaks.sum()} rows, such as row {breaks.argmax() + 1}, do not follow from the row before, "
                "so the start states are unknown",
                "Keep each episode's rows together in time order, or add an array 'start_observations'",
            )
        return np.flatnonzero(np.concatenate([[True], flagged | breaks]))

    @cached_property
    def episodes(self) -> Array:
        """Each row's episode, counted from 0."""
        return np.repeat(np.arange(len(self.first_rows)), np.diff(self.first_rows, append=len(self)))

    @property
    def starts(self) -> Array:
        """The states that policies are valued from."""
        given = self.start_observations
        return self.observations[self.first_rows] if given is None else given

    def guess_spaces(self) -> Spaces:
        """The spaces that the arrays suggest: one integer a row is discrete, anything else unbounded."""

        def guess(*arrays: Array) -> Space:
            if arrays[0].dtype.kind != "f" and arrays[0].size == len(arrays[0]):
                return Discrete(max(0, *(int(array.max()) for array in arrays)) + 1)
            return Box(-np.inf, np.inf, arrays[0].shape[1:] or (1,))

        return Spaces(guess(self.observations, self.next_observations, self.starts), guess(self.actions))

    def conformed(self, spaces: Spaces, owner: str) -> "Transitions":
        """This log in the shapes and types of `spaces`, which `owner` declares."""
        changes: dict[str, Any] = {
            name: self._in_space(name, spaces.action if name == "actions" else spaces.observation, owner)
            for name in ("observations", "actions", "next_observations", "start_observations")
            if getattr(self, name) is not None
        }
        if isinstance(spaces.action, Box):
            slack = 1e-4 * (spaces.action.high - spaces.action.low)
            actions = changes["actions"]
            outside = _rows((actions < spaces.action.low - slack) | (actions > spaces.action.high + slack))
            if outside.any():
                raise InputError(
                    self.source,
                    f"the action at row {outside.argmax()}, {actions[outside.argmax()]}, is outside the "
                    f"bounds of {owner}, {spaces.action.low} to {spaces.action.high}",
                    "Log actions as the environment received them, after clipping",
                )
        return replace(self, spaces=spaces, **changes)

    def _in_space(self, name: str, space: Space, owner: str) -> Array:
        array: Array = getattr(self, name)
        remedy = "Give a log and policies from the same environment, with the same wrappers"
        shape = space.shape or ()
        if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            cause = f"a row of '{name}' has shape {array.shape[1:]}, but {owner} has {describe(space)}"
            raise InputError(self.source, cause, remedy)
        array = array.reshape(len(array), *shape)
        if isinstance(space, Box):
            keep = array.dtype in (np.float32, np.float64) or array.dtype == space.dtype == np.uint8
            return array if keep else array.astype(np.float32)
        if (odd := (array < 0) | (array >= space.n) | (array % 1 != 0)).any():
            cause = (
                f"'{name}' is {array[odd.argmax()]} at row {odd.argmax()}, but {owner} has {describe(space)}"
            )
            raise InputError(self.source, cause, remedy)
        return array.astype(np.int64, copy=False)
