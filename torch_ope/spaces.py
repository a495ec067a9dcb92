"""The spaces that a log, a policy or an environment declares, and whether two declarations agree.

Inside, a Dict or Tuple of any depth is one flat Dict of its leaves, and every finite set of actions is a
Discrete from 0.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.limits import MOST_ACTIONS, MOST_JOINT_ACTIONS, MOST_NUMBERS_A_ROW, check_limit
from torch_ope.observations import Array, leaves

Space = Box | Discrete
Leaf = Space | MultiDiscrete | MultiBinary
ObservationSpace = Leaf | Dict


def cases(space: Leaf) -> tuple[Array, Array]:
    """The first value of each coordinate of a space that is no Box, and how many values it has."""
    if isinstance(space, Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, MultiDiscrete):
        return space.start.astype(np.int64).ravel(), space.nvec.astype(np.int64).ravel()
    return np.zeros(math.prod(space.shape), np.int64), np.full(math.prod(space.shape), 2)


def numbered(values: Tensor, starts: Array, counts: Array) -> Tensor:
    """Each row's place among all combinations, the last coordinate fastest. It is -1 outside them."""
    values = values if values.is_floating_point() else values.long()
    digits = values.reshape(len(values), len(counts)) - torch.as_tensor(starts, device=values.device)
    inside = ((digits >= 0) & (digits < digits.new_tensor(counts)) & (digits % 1 == 0)).all(1)
    strides = torch.as_tensor(np.cumprod([1, *counts[:0:-1]])[::-1].copy(), device=values.device)
    return torch.where(inside, (digits.long() * strides).sum(1), -1)


class Joint(Discrete):
    """The actions of `raw`, numbered from 0. `table` lists them in the environment's units."""

    def __init__(self, raw: Leaf) -> None:
        starts, counts = cases(raw)
        super().__init__(int(counts.prod()))
        self.raw = raw
        table = np.stack(np.unravel_index(np.arange(self.n), counts), 1) + starts
        self.table = torch.as_tensor(table).reshape(int(self.n), *raw.shape or ())

    def encode(self, actions: Tensor) -> Tensor:
        return numbered(actions, *cases(self.raw))

    def decode(self, numbers: Tensor) -> Tensor:
        return self.table.to(numbers.device)[numbers]


def raw(space: Any) -> Any:
    """The space as the environment has it."""
    return space.raw if isinstance(space, Joint) else space


def _leaf(space: Any, source: object, kinds: str) -> Leaf:
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise InputError(source, f"the space {space} is not supported", f"Use {kinds}")
    return space


def supported_actions(space: Any, source: object) -> Space:
    space = _leaf(space, source, "Box, Discrete, MultiDiscrete or MultiBinary actions")
    if isinstance(space, Box):
        return space
    if isinstance(space, Discrete):
        check_limit(source, int(space.n), MOST_ACTIONS, "actions", "Number them from 0 without gaps")
        return Joint(space) if space.start else space
    count = math.prod(cases(space)[1].tolist())
    check_limit(source, count, MOST_JOINT_ACTIONS, "combinations of actions", "Use fewer, or a Box")
    return Joint(space)


def _nested(space: Any) -> Any:
    if isinstance(space, Dict):
        return {key: _nested(part) for key, part in space.items()}
    return tuple(map(_nested, space)) if isinstance(space, Tuple) else space


def supported_observations(space: Any, source: object) -> ObservationSpace:
    kinds = "Box, Discrete, MultiDiscrete or MultiBinary observations, or a Dict or Tuple of those"
    found = {key: _leaf(part, source, kinds) for key, part in leaves(_nested(space), source).items()}
    return found[""] if "" in found else Dict(list(found.items()))


def subspaces(space: ObservationSpace) -> dict[str, Leaf]:
    """A Dict's spaces, in the order of their keys. Any other space is its own one part, with the key ''."""
    parts: dict[str, Any] = space.spaces if isinstance(space, Dict) else {"": space}
    return {key: parts[key] for key in sorted(parts)}


def box(shape: Any, source: object, dtype: Any = np.float32) -> Box:
    """Any floats of that shape, or any bytes."""
    shape = tuple(map(int, shape))
    check_limit(source, math.prod(shape), MOST_NUMBERS_A_ROW, "numbers in an observation", "Use smaller ones")
    return Box(0, 255, shape, np.uint8) if dtype == np.uint8 else Box(-np.inf, np.inf, shape)


def is_turned(shape: tuple[int, ...], space: Leaf) -> bool:
    """Whether `shape` is that of the images of `space`, with the channels at the other end."""
    if not isinstance(space, Box) or len(space.shape) != 3 or shape == space.shape:
        return False
    first, middle, last = space.shape
    return shape == ((middle, last, first) if first < last else (last, first, middle))


def upright(images: Any, space: Leaf) -> Any:
    """A batch, as a tensor or an array, with its channels where `space` has them."""
    if not is_turned(tuple(images.shape[1:]), space):
        return images
    move = torch.moveaxis if isinstance(images, Tensor) else np.moveaxis
    assert space.shape is not None
    return move(images, *((3, 1) if space.shape[0] < space.shape[2] else (1, 3)))


def describe(space: ObservationSpace) -> str:
    space = raw(space)
    if isinstance(space, Dict):
        return f"Dict({', '.join(f'{key}: {describe(part)}' for key, part in subspaces(space).items())})"
    return f"Box{space.shape}" if isinstance(space, Box) else re.sub(r", dtype=\w+", "", repr(space))


def task(env: str) -> str:
    """An id as RL Zoo's folders spell it, without its version: old agents run in new versions."""
    return re.sub(r"^.*:|-v\d+$", "", env).replace("/", "-")


@dataclass(frozen=True)
class Spaces:
    """Observation and action spaces, with the environment's id where it is known."""

    observation: ObservationSpace
    action: Space
    env: str | None = None

    @classmethod
    def of(cls, observation: Any, action: Any, source: object, env: str | None = None) -> Spaces:
        """From Gymnasium's spaces, if they are of kinds that can be evaluated."""
        return cls(supported_observations(observation, source), supported_actions(action, source), env)

    def difference(self, other: Spaces) -> str | None:
        """How these spaces contradict `other`, in words; None if they agree.

        Observation bounds are not compared, since they change between versions of one environment.
        """
        for kind, ours, theirs in (
            ("observations", self.observation, other.observation),
            ("actions", self.action, other.action),
        ):
            if describe(ours) != describe(theirs):
                return f"its {kind} are {describe(ours)}, not {describe(theirs)}"
        if isinstance(self.action, Box) and isinstance(other.action, Box):
            here, there = (np.stack([box.low, box.high]) for box in (self.action, other.action))
            if not np.allclose(here, there, rtol=1e-4):
                return f"its action bounds are {here.tolist()}, not {there.tolist()}"
        if self.env and other.env and task(self.env) != task(other.env):
            return f"it was made for {self.env}, not {other.env}"
        return None

    def to_json(self) -> str:
        def fields(space: ObservationSpace) -> dict[str, Any]:
            if isinstance(space, Dict):
                return {"parts": {key: fields(part) for key, part in subspaces(space).items()}}
            if isinstance(space, Discrete):
                return {"n": int(space.n)} | ({"start": int(space.start)} if space.start else {})
            if isinstance(space, MultiDiscrete):
                return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            if isinstance(space, MultiBinary):
                return {"type": "MultiBinary", "n": list(space.shape)}
            return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}

        return json.dumps(
            {"observation": fields(self.observation), "action": fields(raw(self.action)), "env": self.env}
        )

    @classmethod
    def from_json(cls, text: str | bytes, source: object = "spaces") -> Spaces:
        saved = json.loads(text)
        observation, action = (space_from_fields(saved[key], source) for key in ("observation", "action"))
        return cls.of(observation, action, source, saved["env"])


def space_from_fields(fields: dict[str, Any], source: object) -> Any:
    """A Gymnasium space from its attributes as plain data: ours, Minari's or a pickle's."""
    parts = fields.get("parts", fields.get("subspaces"))
    if isinstance(parts, dict):
        # The order is kept, since an agent joins the parts in it.
        return Dict([(key, space_from_fields(part, source)) for key, part in parts.items()])
    if parts is not None:
        return Tuple([space_from_fields(part, source) for part in parts])
    if fields.get("type") == "MultiBinary":
        shape = box(np.atleast_1d(fields["n"]), source).shape
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    if "nvec" in fields:
        return MultiDiscrete(fields["nvec"], start=fields.get("start"))
    if "n" in fields:
        return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
    if "low" not in fields:
        return fields.get("type")
    low, high = (np.array(fields[key], fields.get("dtype")) for key in ("low", "high"))
    return Box(low, high, dtype=low.dtype.type)


def unscaled(actions: Array, space: Box) -> Array:
    """From [−1, 1] to the bounds of `space`."""
    return (space.low + (actions + 1) / 2 * (space.high - space.low)).clip(space.low, space.high)
