"""The earlier frames and the step count that an agent sees. Beside each observation, they make it Markov."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Dict

from torch_ope.data.streaming import derived
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import NOW, Array, fields, nested, packed
from torch_ope.spaces import Spaces, supported_observations

STEP = "_step"


def frame_key(lag: int) -> str:
    return f"_back{lag}" if lag else NOW


@dataclass(frozen=True)
class FrameHistory:
    """The last `frames` observations, and the step in the episode, counted up to `steps`."""

    frames: int = 1
    steps: int = 0

    @classmethod
    def of_all(cls, histories: Iterable[FrameHistory]) -> FrameHistory:
        frames, steps = zip(*((each.frames, each.steps) for each in histories), strict=True)
        return cls(max(frames), max(steps))

    def __bool__(self) -> bool:
        return self != FrameHistory()

    def observations(self, frame: Callable[[Array], Array], steps: Array) -> Array:
        """Observations with their history. `frame(lags)` is each row's observation that many steps ago."""
        parts = {frame_key(lag): nested(fields(frame(np.minimum(lag, steps)))) for lag in range(self.frames)}
        return packed(parts | {STEP: np.minimum(steps, self.steps)[:, None].astype(np.float32)})

    def added(self, log: Transitions, spaces: Spaces) -> tuple[Transitions, Spaces]:
        """The log and its spaces, with the history in each observation."""
        if not log.ordered:
            cause = "an agent needs the steps before each row, but the rows are not in time order"
            raise InputError(log.source, cause, "Order them, or give a table with episode and step columns")
        rows = np.arange(len(log))
        steps, given = rows - log.first_rows[log.episodes], log.start_observations

        def now(some: Array | slice) -> Array:
            return self.observations(lambda lags: log.observations[rows[some] - lags], steps[some])

        def following(some: Array | slice) -> Array:
            def frame(lags: Array) -> Array:
                return log.observations[rows[some] + 1 - lags] if lags.any() else log.next_observations[some]

            return self.observations(frame, steps[some] + 1)

        columns = log.observations, log.next_observations
        parts = {frame_key(lag): spaces.observation for lag in range(self.frames)}
        whole = Dict(parts | {STEP: Box(0, self.steps, (1,))})
        spaces = replace(spaces, observation=supported_observations(whole, log.source))
        return replace(
            log,
            observations=derived(columns, len(log), now),
            next_observations=derived(columns, len(log), following),
            start_observations=None
            if given is None
            else self.observations(lambda _: given, np.zeros(len(given))),
            spaces=spaces,
        ), spaces
