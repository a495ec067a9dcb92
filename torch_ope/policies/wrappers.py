"""Frame stacking and the time feature, applied to an observation that carries its past."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from torch_ope.data.past import STEP, Past, frame_key
from torch_ope.errors import InputError
from torch_ope.spaces import describe, upright


@dataclass(frozen=True)
class Wrappers:
    """As in RL Zoo, the time feature comes first, then the normaliser, then the stack of `frames`.

    The feature is 1 − t/`time_limit`, and stays at 0 after that. With a limit of 0 it is always 1.
    `stack_axis` is where the agent takes a stack that the log already holds on its first axis.
    """

    frames: int = 1
    time_limit: int | None = None
    stack_axis: str | None = None

    @property
    def past(self) -> Past:
        wrapped = self.frames > 1 or self.time_limit is not None
        return Past(self.frames, max(self.frames - 1, self.time_limit or 0, int(wrapped)))

    def inner_spaces(self, space: Any, source: object) -> tuple[Any, Any]:
        """From the agent's own space: that of one frame, and that of the environment."""
        if not self.past:
            return space, space
        axis = _axis(space)
        timed = self.time_limit is not None
        if not isinstance(space, Box) or space.shape[axis] % self.frames or (timed and len(space.shape) > 1):
            cause = (
                f"it takes {describe(space)}, which is no stack of {self.frames} Boxes"
                + " with a time" * timed
            )
            raise InputError(source, cause, "Check frame_stack and time_feature, or give wrapped: true")
        # The library repeats each bound in turn, though it lays whole frames side by side.
        low, high = (
            bound.take(np.arange(0, space.shape[axis], self.frames), axis)
            for bound in (space.low, space.high)
        )
        frame = Box(low, high, dtype=space.dtype.type)
        return frame, Box(low[:-1], high[:-1], dtype=space.dtype.type) if timed else frame

    def __call__(self, observations: dict[str, Tensor], frame: Box, normalizer: nn.Module) -> Tensor:
        """Frames from before the episode's start are 0."""
        steps, frames = observations[STEP], []
        for lag in reversed(range(self.frames)):
            seen = upright(observations[frame_key(lag)], frame)
            if self.time_limit is not None:
                left = 1 - (steps - lag) / self.time_limit if self.time_limit else torch.ones_like(steps)
                seen = torch.cat([seen, left.clamp(min=0).to(seen.dtype)], 1)
            seen = normalizer(seen)
            frames.append(seen * (steps >= lag).reshape(-1, *[1] * (seen.ndim - 1)))
        return torch.cat(frames, 1 if _axis(frame) == 0 else -1)


def _axis(space: Any) -> int:
    """An agent's images have their channels first. Anything else is stacked on its last axis."""
    from stable_baselines3.common.preprocessing import is_image_space

    return 0 if is_image_space(space) else -1
