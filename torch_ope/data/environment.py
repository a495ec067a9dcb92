"""Running a policy in Gymnasium, to record a log or to measure its true value."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from torch_ope.data.frame_history import FrameHistory
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array, packed
from torch_ope.spaces import Spaces

# Environments step in lockstep, so that one forward pass of the policy serves them all.
_MOST_COPIES = 64


@dataclass
class _Episode:
    number: int
    observations: list[Array]
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    kept: dict[str, Any] = field(default_factory=dict)

    def add(self, action: Array, observation: Any, reward: Any, terminated: Any, truncated: Any) -> bool:
        """Whether that step ends it. The observation is copied, since some environments reuse one buffer."""
        self.observations.append(packed(observation, 0))
        self.steps.append((action, reward, terminated, truncated))
        return bool(terminated or truncated)

    def columns(self) -> list[Array]:
        seen = np.array(self.observations)
        actions, rewards, terminated, truncated = map(np.array, zip(*self.steps, strict=True))
        truncated[-1] = True
        return [seen[:-1], actions, rewards, seen[1:], terminated, truncated]


class Actor(NamedTuple):
    """`act` maps a batch of observations, each with its `history`, to a batch of actions.

    It also gets a dict for each row's episode, in which to keep what it remembers.
    """

    act: Callable[[Array, list[dict[str, Any]]], Array]
    history: FrameHistory

    def __call__(self, episodes: list[_Episode]) -> Array:
        def frame(lags: Array) -> Array:
            return np.stack([each.observations[-1 - lag] for each, lag in zip(episodes, lags, strict=True)])

        steps = np.array([len(episode.steps) for episode in episodes])
        seen = self.history.observations(frame, steps) if self.history else frame(0 * steps)
        return self.act(seen, [episode.kept for episode in episodes])


class Environment:
    """A Gymnasium environment: an id, or to record from, also an `Env` or a `VectorEnv` that stays open.

    With `vector` an id is run as Gymnasium's vector environment of that many.
    """

    def __init__(self, env: Any, vector: int | None = None) -> None:
        self._given, self._vector = None if isinstance(env, str) else env, vector
        if not isinstance(env, str | gymnasium.Env | VectorEnv) or (vector and self._given):
            remedy = "Give a Gymnasium id; or with no num_envs, a gymnasium.Env or VectorEnv"
            raise InputError("--env", f"a value of type {type(env).__name__} cannot be used here", remedy)
        self.id = env if isinstance(env, str) else type(env.unwrapped).__name__
        with self._open(None) as made:
            prefix = "single_" if isinstance(made, VectorEnv) else ""
            observation, action = (
                getattr(made, f"{prefix}{name}_space") for name in ("observation", "action")
            )
            # A given environment may have wrappers, so its id would not make it again.
            self.spaces = Spaces.of(observation, action, self.id, None if self._given else self.id)
            self.time_limit: int | None = made.spec.max_episode_steps if made.spec else None

    @classmethod
    def of_log(cls, log: Transitions, flag: str) -> Environment:
        # Only an id that is already registered is taken from a file: Gymnasium would import "module:id".
        if log.spaces is None or log.spaces.env not in gymnasium.registry:
            raise InputError(flag, f"{log.source} names no environment to run", "Pass --env ID")
        return cls(log.spaces.env)

    def _open(self, time_limit: int | None, vector: int | None = None) -> Any:
        if self._given is not None:
            return nullcontext(self._given)
        try:
            if vector:
                return closing(gymnasium.make_vec(self.id, vector))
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
            idle = [stack.enter_context(self._open(time_limit)) for _ in range(1 if self._given else copies)]
            running: list[tuple[Any, _Episode]] = []
            begun = taken = 0
            while True:
                while idle and wanted(begun, taken):
                    env = idle.pop()
                    observation, _info = env.reset(seed=int(seeds.integers(2**31)))
                    running.append((env, _Episode(begun, [packed(observation, 0)])))
                    begun += 1
                if not running:
                    return
                actions = actor([episode for _, episode in running])
                taken += len(running)
                stepped, running = running, []
                for (env, episode), action in zip(stepped, actions, strict=True):
                    if episode.add(action, *env.step(action)[:4]) or len(episode.steps) == time_limit:
                        idle.append(env)
                        yield episode
                    else:
                        running.append((env, episode))

    def _vector_episodes(self, actor: Actor, steps: int, seed: int) -> Iterator[_Episode]:
        """The episodes of at least `steps` real steps, in whichever way the environments reset themselves."""
        with self._open(None, self._vector) as envs:
            mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
            numbers = count()

            def begin(observation: Any) -> _Episode:
                return _Episode(next(numbers), [packed(observation, 0)])

            running = list(map(begin, iterate(envs.observation_space, envs.reset(seed=seed)[0])))
            over = np.zeros(len(running), bool)
            while steps > 0:
                actions = actor(running)
                batch, rewards, terminated, truncated, info = envs.step(actions)
                steps -= int((~over).sum())
                for slot, seen in enumerate(iterate(envs.observation_space, batch)):
                    if over[slot]:
                        # This step only reset the environment, so it is no transition.
                        running[slot], over[slot] = begin(seen), False
                        continue
                    reset = mode == AutoresetMode.SAME_STEP and (terminated[slot] or truncated[slot])
                    outcome = (
                        info["final_obs"][slot] if reset else seen,
                        rewards[slot],
                        terminated[slot],
                        truncated[slot],
                    )
                    if running[slot].add(actions[slot], *outcome):
                        yield running[slot]
                        running[slot], over[slot] = begin(seen), not reset
                if mode == AutoresetMode.DISABLED and over.any():
                    fresh = iterate(envs.observation_space, envs.reset(options={"reset_mask": over})[0])
                    running = [
                        begin(new) if done else old
                        for old, new, done in zip(running, fresh, over, strict=True)
                    ]
                    over = np.zeros_like(over)
            yield from (episode for episode in running if episode.steps)

    def record(self, actor: Actor, steps: int, seed: int) -> list[Array]:
        """Exactly `steps` transitions, as the columns of a log. The last episodes may be truncated early."""
        if self._vector or isinstance(self._given, VectorEnv):
            ended = self._vector_episodes(actor, steps, seed)
        else:
            limit = min(self.time_limit or steps, steps)
            copies = int(np.clip(steps // (2 * limit), 1, _MOST_COPIES))
            ended = self._episodes(actor, seed, copies, limit, lambda _, taken: taken < steps)
        episodes = {episode.number: episode.columns() for episode in ended}
        in_order = (episodes[number] for number in sorted(episodes))
        *columns, terminated, truncated = (np.concatenate(c)[:steps] for c in zip(*in_order, strict=True))
        truncated[-1] = True
        return [*columns, terminated, truncated & ~terminated]

    def rewards(self, actor: Actor, episodes: int, steps: int, seed: int) -> list[Array]:
        """Each episode's rewards over at most `steps` steps, which take the time limit's place."""
        runs = self._episodes(actor, seed, min(episodes, _MOST_COPIES), steps, lambda n, _: n < episodes)
        return [np.array([step[1] for step in episode.steps], np.float64).ravel() for episode in runs]

    def starts(self, number: int, seed: int) -> Array:
        with self._open(None) as env:
            env.reset(seed=seed)
            return np.array([packed(env.reset()[0], 0) for _ in range(number)])
