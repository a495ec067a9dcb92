"""A game seen only as pixels, and policies that read those pixels."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

SIDE = 16
ENV = "PixelCatch-v0"


class Catch(gymnasium.Env[Any, Any]):
    """Balls fall one at a time, drifting at random. A catch earns 1, and a miss ends the episode.

    Channel 0 shows the ball, channel 1 the paddle, and channel 2 is noise.
    """

    observation_space = Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = Discrete(3)

    def _image(self) -> Any:
        image = np.zeros((SIDE, SIDE, 3), np.uint8)
        image[self._row, self._column, 0] = 255
        image[-1, self._paddle - 1 : self._paddle + 2, 1] = 255
        image[..., 2] = self.np_random.integers(32, size=(SIDE, SIDE))
        return image

    def _serve(self) -> None:
        self._row, self._column = 0, int(self.np_random.integers(SIDE))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._paddle = SIDE // 2
        self._serve()
        return self._image(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 1), SIDE - 2)
        drift = (-1, 0, 0, 0, 1)[self.np_random.integers(5)]
        self._row, self._column = self._row + 1, min(max(self._column + drift, 0), SIDE - 1)
        landed = self._row == SIDE - 1
        caught = landed and abs(self._column - self._paddle) <= 1
        if caught:
            self._serve()
        return self._image(), float(caught), landed and not caught, False, {}


class Chaser(nn.Module):
    """Moves towards the ball once it is within `sight` rows of the paddle."""

    def __init__(self, sight: int) -> None:
        super().__init__()
        self.sight = sight

    def forward(self, images: Tensor) -> Tensor:
        ball = images[..., 0].flatten(1).argmax(1)
        paddle = images[:, -1, :, 1].argmax(1) + 1
        return 1 + torch.sign(ball % SIDE - paddle) * (ball // SIDE >= SIDE - 1 - self.sight)


gymnasium.register(ENV, "catch:Catch", max_episode_steps=300)
