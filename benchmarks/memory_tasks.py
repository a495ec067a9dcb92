"""Tasks that a policy can solve only by remembering its episode."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Cue(gymnasium.Env[Any, Any]):
    """A corridor that shows a cue in its first cell alone. The last step pays 1 for the action that it named.

    Observations are the position and the cue, with noise. Before the last step, action 0 costs 0.05.
    """

    observation_space, action_space = Box(-3, 3, (2,)), Discrete(2)
    length = 8

    def _seen(self) -> Any:
        shown = [self._position / self.length, (2 * self._cue - 1) * (self._position == 0)]
        return (shown + self.np_random.normal(0, [0.01, 0.1])).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._cue = 0, int(self.np_random.integers(2))
        return self._seen(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._position += 1
        ended = self._position == self.length
        return self._seen(), float(action == self._cue) if ended else -0.05 * (action == 0), ended, False, {}


def cart_pole_without_velocities() -> gymnasium.Env[Any, Any]:
    env = gymnasium.make("CartPole-v1").unwrapped
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], Box(-5, 5, (2,)))


gymnasium.register("Cue-v0", "memory_tasks:Cue")
gymnasium.register(
    "CartPoleNoVelocity-v0", "memory_tasks:cart_pole_without_velocities", max_episode_steps=500
)
