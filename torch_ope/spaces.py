"""The spaces that a log, a policy or an environment declares, and whether two declarations agree."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from torch_ope.errors import InputError

Space = Box | Discrete
ObservationSpace = Space | Dict


def supported(space: Any, source: object) -> Space:
    """`space`, if it is of a kind that can be evaluated."""
    if isinstance(space, Box) or (isinstance(space, Discrete) and space.start == 0):
        return space
    remedy = "Use Box, or Discrete starting at 0; observations may also be a Dict of those"
    raise InputError(source, f"the space {space} is not supported", remedy)


def supported_observations(space: Any, source: object) -> ObservationSpace:
    if isinstance(space, Dict) and len(space):
        return Dict({key: supported(space[key], source) for key in sorted(space)})
    return supported(space, source)


def subspaces(space: ObservationSpace) -> dict[str, Space]:
    """A Dict's spaces, in the order of their keys. Any other space is its own one part, with the key ''."""
    if isinstance(space, Dict):
        return {key: supported(space[key], key) for key in sorted(space)}
    return {"": space}


def describe(space: ObservationSpace) -> str:
    if isinstance(space, Dict):
        return f"Dict({', '.join(f'{key}: {describe(part)}' for key, part in subspaces(space).items())})"
    return f"Discrete({space.n})" if isinstance(space, Discrete) else f"Box{space.shape}"


def _task(env: str) -> str:
    """An id as RL Zoo's folders spell it, without its version: old agents run in new versions."""
    return re.sub(r"^.*:|-v\d+$", "", env).replace("/", "-")


@dataclass(frozen=True)
class Spaces:
    """Observation and action spaces, with the environment's id where it is known."""

    observation: ObservationSpace
    action: Space
    env: str | None = None

    def difference(self, other: "Spaces") -> str | None:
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
        if self.env and other.env and _task(self.env) != _task(other.env):
            return f"it was made for {self.env}, not {other.env}"
        return None

    def to_json(self) -> str:
        def fields(space: ObservationSpace) -> dict[str, Any]:
            if isinstance(space, Dict):
                return {"parts": {key: fields(part) for key, part in subspaces(space).items()}}
            if isinstance(space, Discrete):
                return {"n": int(space.n)}
            return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}

        return json.dumps(
            {"observation": fields(self.observation), "action": fields(self.action), "env": self.env}
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> "Spaces":
        def space(fields: dict[str, Any]) -> Any:
            if "parts" in fields:
                return Dict({key: space(part) for key, part in fields["parts"].items()})
            if "n" in fields:
                return Discrete(fields["n"])
            low, high = (np.array(fields[key], fields["dtype"]) for key in ("low", "high"))
            return Box(low, high, dtype=low.dtype.type)

        saved = json.loads(text)
        return cls(space(saved["observation"]), space(saved["action"]), saved["env"])
