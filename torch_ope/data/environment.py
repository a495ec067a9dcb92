"""Running a policy in Gymnasium, to record a log or to measure its true value."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from torch_ope.errors import InputError
from torch_ope.observations import Array, packed
from torch_ope.spaces import Spaces, supported, supported_observations

Actor = Callable[[Array], Array]
"""Maps a batch of observations to a batch of actions."""

# Environments step in lockstep, so that one forward pass of the policy serves them all.
_MOST_COPIES = 64


@dataclass
class _Episode:
    number: int
    env: gymnasium.Env[Any, Any]
    observation: Array
    steps: list[tuple[Any, ...]] = field(default_factory=list)


class Environment:
    """A Gymnasium environment, named by its id."""

    def __init__(self, env_id: str) -> None:
        self.id = env_id
        with self._make(None) as env:
            self.spaces = Spaces(
                supported_observations(env.observation_space, env_id),
                supported(env.action_space, env_id),
                env_id,
            )
            self.time_limit = env.spec.max_episode_steps if env.spec else None

    def _make(self, time_limit: int | None) -> gymnasium.Env[Any, Any]:
        try:
            return gymnasium.make(self.id, max_episode_steps=time_limit, disable_env_checker=True)
        except (gymnasium.error.Error, ImportError, ValueError) as error:
            raise InputError(
                self.id,
                f"Gymnasium cannot make this environment ({str(error).rstrip('.')})",
                "Check the id; Box2D and MuJoCo tasks need this package's 'box2d' or 'mujoco' extra",
            ) from error

    def _episodes(
        self, actor: Actor, seed: int, copies: int, time_limit: int, wanted: Callable[[int, int], bool]
    ) -> Iterator[_Episode]:
        """Yield episodes as they end. Another begins while `wanted(episodes begun, steps taken)`.

        Every episode that begins is finished; stopping at the first few to end would favour short ones.
        """
        seeds = np.random.default_rng(seed)
        with ExitStack() as stack:
            idle = [stack.enter_context(self._make(time_limit)) for _ in range(copies)]
            running: list[_Episode] = []
            begun = taken = 0
            while True:
                while idle and wanted(begun, taken):
                    env = idle.pop()
                    observation, _info = env.reset(seed=int(seeds.integers(2**31)))
                    running.append(_Episode(begun, env, packed(observation, 0)))
                    begun += 1
                if not running:
                    return
                actions = actor(np.stack([episode.observation for episode in running]))
                taken += len(running)
                stepped, running = running, []
                for episode, action in zip(stepped, actions, strict=True):
                    observation, reward, terminated, truncated, _info = episode.env.step(action)
                    # Some environments write every observation into one buffer.
                    successor = packed(observation, 0)
                    episode.steps.append(
                        (episode.observation, action, reward, successor, terminated, truncated)
                    )
                    episode.observation = successor
                    if terminated or truncated:
                        idle.append(episode.env)
                        yield episode
                    else:
                        running.append(episode)

    def record(self, actor: Actor, steps: int, seed: int) -> list[Array]:
        """Exactly `steps` transitions, as the columns of a log. The last episode may be truncated early."""
        limit = min(self.time_limit or steps, steps)
        copies = int(np.clip(steps // (2 * limit), 1, _MOST_COPIES))
        episodes = {
            episode.number: [np.array(column) for column in zip(*episode.steps, strict=True)]
            for episode in self._episodes(actor, seed, copies, limit, lambda _, taken: taken < steps)
        }
        in_order = (episodes[number] for number in sorted(episodes))
        *columns, terminated, truncated = (np.concatenate(c)[:steps] for c in zip(*in_order, strict=True))
        truncated[-1] = True
        return [*columns, terminated, truncated & ~terminated]

    def rewards(self, actor: Actor, episodes: int, steps: int, seed: int) -> list[Array]:
        """Each episode's rewards over at most `steps` steps, which take the time limit's place."""
        runs = self._episodes(actor, seed, min(episodes, _MOST_COPIES), steps, lambda n, _: n < episodes)
        return [np.array([step[2] for step in episode.steps], np.float64).ravel() for episode in runs]
