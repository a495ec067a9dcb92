"""Frame stacking and the time feature, applied to an observation that carries its history."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor, nn

from torch_ope.data.frame_history import STEP, FrameHistory, frame_key
from torch_ope.errors import InputError
from torch_ope.observations import Observations, keyed
from torch_ope.spaces import describe, subspaces, upright


@dataclass(frozen=True)
class Wrappers:
    """The wrappers between an environment and its agent: a time feature, the normaliser, a stack of `frames`.

    The feature is 1 − t/`time_limit`, and stays at 0 after that. With a limit of 0 it is always 1. In a Dict
    it follows the part called 'observation'.
    `stack_axis` is where the agent takes a stack that the log already holds on its first axis.
    """

    frames: int = 1
    time_limit: int | None = None
    stack_axis: str | None = None

    @property
    def history(self) -> FrameHistory:
        wrapped = self.frames > 1 or self.time_limit is not None
        return FrameHistory(self.frames, max(self.frames - 1, self.time_limit or 0, int(wrapped)))

    def _is_timed(self, key: str) -> bool:
        return self.time_limit is not None and key in ("", "observation")

    def inner_spaces(self, space: Any, source: object) -> tuple[Any, Any]:
        """The space of one frame, and that of the environment, given the agent's own."""
        if not self.history:
            return space, space
        frames: dict[str, Any] = {}
        raw: dict[str, Any] = {}
        for key, part in subspaces(space).items():
            stacked = isinstance(part, Box) and not part.shape[_axis(part)] % self.frames
            if (self.frames > 1 and not stacked) or (self._is_timed(key) and len(part.shape or ()) != 1):
                cause = f"it takes {describe(space)}, which is no stack of {self.frames} Boxes"
                remedy = "Check frame_stack and time_feature, or give wrapped: true"
                raise InputError(source, cause + " with a time" * self._is_timed(key), remedy)
            frames[key] = raw[key] = part
            if isinstance(part, Box):
                # The library repeats each bound in turn, though it lays whole frames side by side.
                firsts = np.arange(0, part.shape[_axis(part)], self.frames)
                low, high = (bound.take(firsts, _axis(part)) for bound in (part.low, part.high))
                frames[key] = raw[key] = Box(low, high, dtype=low.dtype.type)
                if self._is_timed(key):
                    raw[key] = Box(low[:-1], high[:-1], dtype=low.dtype.type)
        return (frames[""], raw[""]) if "" in frames else (Dict(frames), Dict(raw))

    def __call__(self, observations: dict[str, Any], frame: Any, normalizer: nn.Module) -> Observations:
        """The agent's input, from observations that carry their history. Frames before the start are 0."""
        steps, spaces = observations[STEP], subspaces(frame)
        stacks: dict[str, list[Tensor]] = {key: [] for key in spaces}
        for lag in reversed(range(self.frames)):
            seen = {key: upright(x, spaces[key]) for key, x in keyed(observations[frame_key(lag)]).items()}
            for key in filter(self._is_timed, spaces):
                left = 1 - (steps - lag) / self.time_limit if self.time_limit else torch.ones_like(steps)
                seen[key] = torch.cat([seen[key], left.clamp(min=0).to(seen[key].dtype)], 1)
            for key, part in keyed(normalizer(seen.get("", seen))).items():
                stacks[key].append(part * (steps >= lag).reshape(-1, *[1] * (part.ndim - 1)))
        joined = {
            key: torch.cat(stack, 1 if _axis(spaces[key]) == 0 else -1) for key, stack in stacks.items()
        }
        return joined.get("", joined)


def _axis(space: Any) -> int:
    """The axis on which frames are stacked: the first for an agent's images, and the last for all else."""
    from stable_baselines3.common.preprocessing import is_image_space

    return 0 if is_image_space(space) else -1
