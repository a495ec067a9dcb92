"""Recurrent policies' memories as part of a log's state, in which each of those policies is Markov.

Each logged episode is replayed through each policy. A memory has hundreds of numbers, which vary in far fewer
directions, so the state holds its leading principal components: as few as leave the policy's outputs intact.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Discrete
from torch import Tensor, nn
from torch.distributions import Distribution

from torch_ope.data.frame_history import STEP, FrameHistory, frame_key
from torch_ope.data.streaming import Column, derived
from torch_ope.data.transitions import Transitions
from torch_ope.limits import MOST_FRAMES
from torch_ope.modules import Frozen
from torch_ope.observations import JOIN, NOW, Array, Observations, fields, packed, parts, to_tensors
from torch_ope.policies.recurrent import Recurrent
from torch_ope.policies.target import Target, mode
from torch_ope.spaces import Space, Spaces, box, subspaces
from torch_ope.store import digest

LAST_ACTION = "_action"
# What a recurrent policy's states carry beside its memory. Two frames show how the last action took effect.
HISTORY = FrameHistory(frames=2, steps=1)
# Every policy's rollouts carry all the memories in the state, so the cost grows with the square of this.
_MOST_MEMORIES = 8
_SAMPLE_ROWS, _EPISODES_AT_ONCE = 8192, 2048
_FEWEST_COMPONENTS = 4
# The change in a policy's outputs that dropping components may cause, as a share of how much they vary.
_TOLERANCE = 0.02


class Remembering(nn.Module):
    """A recurrent policy that reads its memory from the state, as `mean` + the part `key` @ `axes`."""

    sees_history = True

    def __init__(self, policy: Recurrent, key: str, mean: Tensor, axes: Tensor) -> None:
        super().__init__()
        self.policy, self.key, self.mean, self.axes = policy, key, nn.Buffer(mean), nn.Buffer(axes)
        self.history = policy.history
        if hasattr(policy, "input_dtype"):
            self.input_dtype = policy.input_dtype

    def encoded(self, memory: Tensor) -> Tensor:
        return (memory - self.mean) @ self.axes.T

    def decoded(self, code: Tensor) -> Tensor:
        return self.mean + code.float() @ self.axes

    def _step(self, states: dict[str, Any]) -> tuple[Any, Tensor]:
        return self.policy.step(states if self.history else states[NOW], self.decoded(states[self.key]))

    def forward(self, states: dict[str, Any]) -> Any:
        return self._step(states)[0]

    def next_code(self, states: dict[str, Any]) -> Tensor:
        return self.encoded(self._step(states)[1])


def _numbers(output: Any) -> Tensor:
    """A policy's output as a matrix: its probabilities, scores or actions."""
    if isinstance(output, list | tuple):
        return torch.cat([_numbers(part) for part in output], 1)
    if isinstance(output, Distribution):
        output = output.probs if hasattr(output, "probs") else mode(output)
    return output.reshape(len(output), -1).float()


class Runner:
    """A recurrent policy's `first_memory` and `step`, with its exact memory, run as frozen networks."""

    @classmethod
    def of(cls, target: Target) -> Runner | None:
        """None for a policy with no memory."""
        policy = target.policy.policy if isinstance(target.policy, Remembering) else target.policy
        return cls(policy, target.source) if isinstance(policy, Recurrent) else None

    def __init__(self, policy: Recurrent, source: str) -> None:
        self.policy, cpu = policy, torch.device("cpu")
        self.first_memory = Frozen(policy, source, policy.first_memory, cpu)
        self.step = Frozen(policy, source, lambda seen, memory: policy.step(seen, memory.float()), cpu)

    def in_episodes(self, observations: Observations, kept: list[dict[str, Any]]) -> Any:
        """The output at the next step of several episodes, each of which has its memory `kept` in a dict."""
        first = self.first_memory(observations)[0]
        output, memory = self.step(observations, torch.stack([own.get("memory", first) for own in kept]))
        for own, row in zip(kept, memory, strict=True):
            own["memory"] = row
        return output


def _steps(log: Transitions, episodes: Array) -> Iterator[Array]:
    """The rows of these episodes' first steps, of their second steps, and so on. The longest come first."""
    lengths = np.diff(log.first_rows, append=len(log))[episodes]
    order = np.argsort(-lengths, kind="stable")
    first_rows, lengths = log.first_rows[episodes][order], lengths[order]
    for step in range(lengths[0]):
        yield first_rows[lengths > step] + step


def _replay(
    runner: Runner, batches: Iterator[Observations], code: Remembering | None = None
) -> Iterator[tuple[Tensor, Any, Tensor]]:
    """The memory before each step, the output, and the memory after. A `code` rounds it at every step."""
    memory = None
    for seen in batches:
        memory = runner.first_memory(seen) if memory is None else memory[: len(parts(seen)[0])]
        output, after = runner.step(seen, memory if code is None else code.decoded(code.encoded(memory)))
        yield memory, output, after
        memory = after


def _compressed(runner: Runner, log: Transitions, key: str, device: torch.device) -> Remembering:
    """The policy with the fewest components of its memory that leave its outputs on a sample as they were."""
    count = min(math.ceil(_SAMPLE_ROWS * len(log.first_rows) / len(log)), len(log.first_rows))
    episodes = np.linspace(0, len(log.first_rows) - 1, count, dtype=int)
    batches = [
        to_tensors(log.observations[rows], device) for rows in islice(_steps(log, episodes), _SAMPLE_ROWS)
    ]
    before, outputs, _ = zip(*_replay(runner, iter(batches)), strict=True)
    memories, exact = torch.cat(before), torch.cat([_numbers(output) for output in outputs])
    mean = memories.mean(0)
    axes = torch.linalg.eigh((memories - mean).double().T @ (memories - mean).double())[1].T.flip(0).float()
    # An eigenvector's sign is arbitrary, and saved features must meet the same one again.
    axes *= axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()
    allowed, size = _TOLERANCE * (exact - exact.mean(0)).abs().mean() + 1e-6, _FEWEST_COMPONENTS
    while True:
        code = Remembering(runner.policy, key, mean, axes[:size].clone())
        if size >= len(axes):
            return code
        found = torch.cat([_numbers(output) for _, output, _ in _replay(runner, iter(batches), code)])
        if (found - exact).abs().mean() <= allowed:
            return code
        size += size // 2


def _codes(runner: Runner, code: Remembering, log: Transitions, device: torch.device) -> Array:
    """The memory's components before and after each row, [2, N, size]."""
    codes = torch.empty(2, len(log), len(code.axes), device=code.axes.device)
    for first in range(0, len(log.first_rows), _EPISODES_AT_ONCE):
        steps = list(_steps(log, np.arange(first, min(first + _EPISODES_AT_ONCE, len(log.first_rows)))))
        replayed = _replay(runner, (to_tensors(log.observations[rows], device) for rows in steps))
        carried = None
        for rows, (before, _, after) in zip(steps, replayed, strict=True):
            # Equal rows can differ in the last bit between two products, which would break the log's chain.
            own = code.encoded(before[:1]) if carried is None else carried[: len(rows)]
            codes[0, rows.tolist()], carried = own, code.encoded(after)
            codes[1, rows.tolist()] = carried
    return codes.numpy(force=True)


def _as_part(actions: Tensor, space: Space) -> Tensor:
    if isinstance(space, Discrete):
        return (actions[:, None] == torch.arange(int(space.n), device=actions.device)).float()
    return actions.flatten(1).float()


def with_memories(
    log: Transitions, spaces: Spaces, targets: list[Target], device: torch.device
) -> tuple[Transitions, Spaces, list[Target]]:
    """The log, whose states must carry `HISTORY`, with each recurrent target's memory added to them.

    The states also get the last action. A policy's memory is made for its own actions, so it need not hold
    what the logged ones did to the task's hidden state.
    """
    actions = _as_part(torch.as_tensor(log.actions), spaces.action).numpy()
    earlier = np.roll(actions, 1, 0)
    earlier[log.first_rows] = 0
    columns = {LAST_ACTION: np.stack([earlier, actions])}
    codes: dict[int, Remembering] = {}
    for target in targets:
        if isinstance(target.policy, Recurrent) and id(target.policy) not in codes:
            # Saved features fit only the memories that they were trained on, which the name tells apart.
            name = digest((len(codes), log.digest), target.policy.state_dict().values())[:8]
            runner = Runner(target.policy, target.source)
            code = codes[id(target.policy)] = _compressed(runner, log, f"_memory_{name}", device)
            columns[code.key] = _codes(runner, code, log, device)

    def joined(observations: Array, side: int, rows: Any) -> Array:
        return packed(fields(observations) | {key: both[side, rows] for key, both in columns.items()})

    def extended(column: Column, side: int) -> Column:
        return derived([column], len(log), lambda rows: joined(column[rows], side, rows))

    given, whole = log.start_observations, subspaces(spaces.observation)
    whole |= {key: box(both.shape[2:], log.source) for key, both in columns.items()}
    spaces = replace(spaces, observation=Dict(sorted(whole.items())))
    now, following = extended(log.observations, 0), extended(log.next_observations, 1)
    starts = None if given is None else joined(given, 0, np.zeros(len(given), int))
    log = replace(
        log, observations=now, next_observations=following, start_observations=starts, spaces=spaces
    )
    return log, spaces, [replace(t, policy=codes.get(id(t.policy), t.policy)) for t in targets]


def memory_groups(targets: list[Target]) -> list[list[Target]]:
    """The targets in groups that can each share one state. Those with no memory all go with the first."""
    recurrent = [target for target in targets if isinstance(target.policy, Recurrent)]
    count = max(math.ceil(len(recurrent) / _MOST_MEMORIES), 1)
    # Each group is spread over the run, as a late policy's memory may hold what an early one forgets.
    places = {target: place % count for place, target in enumerate(recurrent)}
    return [[target for target in targets if places.get(target, 0) == group] for group in range(count)]


class Carrier:
    """Works out the parts of an imagined next state that follow from the state and the action alone.

    Those are the earlier frames, the step count, the last action and the policies' memories.
    """

    @classmethod
    def of(cls, spaces: Spaces, targets: list[Target]) -> Carrier | None:
        """None where the states hold the observation alone."""
        return cls(spaces, targets) if STEP in subspaces(spaces.observation) else None

    def __init__(self, spaces: Spaces, targets: list[Target]) -> None:
        self._space, self._parts = spaces.action, dict[str, Any](subspaces(spaces.observation))
        self._memories = {
            t.policy.key: Frozen(t.policy, t.source, t.policy.next_code, torch.device("cpu"))
            for t in targets
            if isinstance(t.policy, Remembering)
        }
        older = {frame_key(lag): frame_key(lag + 1) for lag in range(MOST_FRAMES)}
        frames = {key: key.partition(JOIN)[0] for key in self._parts}
        self._shifts = {key: key.replace(own, older[own], 1) for key, own in frames.items() if own in older}

    def __call__(self, states: Observations, actions: Tensor, following: Observations) -> Observations:
        assert isinstance(states, dict) and isinstance(following, dict)
        known = {older: states[key] for key, older in self._shifts.items()}
        known[STEP] = (states[STEP] + 1).clamp(max=float(self._parts[STEP].high[0]))
        known[LAST_ACTION] = _as_part(actions, self._space)
        known |= {key: next_code(states) for key, next_code in self._memories.items()}
        return {key: known.get(key, part).to(part) for key, part in following.items()}
