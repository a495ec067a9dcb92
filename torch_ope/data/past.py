"""What an agent remembers of its episode. Kept beside each observation, it makes the agent Markov again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Dict

from torch_ope.data.streaming import derived
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import NOW, Array, packed
from torch_ope.spaces import Spaces

STEP = "_step"


def frame_key(lag: int) -> str:
    return f"_back{lag}" if lag else NOW


@dataclass(frozen=True)
class Past:
    """The last `frames` observations, and the step in the episode, counted up to `steps`."""

    frames: int = 1
    steps: int = 0

    @classmethod
    def of_all(cls, pasts: Iterable[Past]) -> Past:
        frames, steps = zip(*((past.frames, past.steps) for past in pasts), strict=True)
        return cls(max(frames), max(steps))

    def __bool__(self) -> bool:
        return self != Past()

    def observations(self, frame: Callable[[Array], Array], steps: Array) -> Array:
        """`frame(lags)` is each row's observation that many steps ago. An episode's first one repeats."""
        parts = {frame_key(lag): frame(np.minimum(lag, steps)) for lag in range(self.frames)}
        return packed(parts | {STEP: np.minimum(steps, self.steps)[:, None].astype(np.float32)})

    def added(self, log: Transitions, spaces: Spaces) -> tuple[Transitions, Spaces]:
        """The log and its spaces, with the past in each observation."""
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
        spaces = replace(spaces, observation=Dict(parts | {STEP: Box(0, self.steps, (1,))}))
        return replace(
            log,
            observations=derived(columns, len(log), now),
            next_observations=derived(columns, len(log), following),
            start_observations=None
            if given is None
            else self.observations(lambda _: given, np.zeros(len(given))),
            spaces=spaces,
        ), spaces
