"""The `terminates` option: a task's own rule for when an episode ends."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.limits import outside, unlimited
from torch_ope.errors import InputError
from torch_ope.modules import Frozen
from torch_ope.observations import Observations, current, flat, parts, thinned, to_tensors

_CHECKED_ROWS = 2**16
# Rounding, or a rule that looks at more than the observation, may disagree with the log this often.
_DISAGREEMENT = 0.01


class EndingRule:
    """Whether each of a batch of next observations ends its episode, by a function or by bounds.

    It is `complete` if it explains every ending in the log, so that no other need be predicted.
    """

    def __init__(self, terminates: Any, log: Transitions, device: torch.device) -> None:
        self._rule: Callable[[Observations], Any] = (
            _beyond(terminates, _now(to_tensors(log.observations[:1], device)))
            if isinstance(terminates, Mapping)
            else Frozen(terminates, "--terminates")
        )
        live, ended = (
            thinned(rows.nonzero()[0], _CHECKED_ROWS) for rows in (~log.terminated, log.terminated)
        )
        wrong = self(to_tensors(log.next_observations[live], device)).cpu()
        if wrong.float().mean() > _DISAGREEMENT:
            cause = f"it ends {wrong.float().mean():.0%} of the steps that go on in {log.source}"
            remedy = "Return true where an episode ends, or give the bounds within which it goes on"
            raise InputError("--terminates", f"{cause}, such as row {live[wrong.numpy().argmax()]}", remedy)
        explained = self(to_tensors(log.next_observations[ended], device)) if len(ended) else torch.ones(1)
        self.complete = bool(explained.float().mean() >= 1 - _DISAGREEMENT)

    def __call__(self, observations: Observations) -> Tensor:
        given = parts(observations)[0]
        ends = torch.as_tensor(self._rule(observations))
        if ends.shape not in ((len(given),), (len(given), 1)):
            cause = f"it returned shape {list(ends.shape)} for a batch of {len(given)} observations"
            raise InputError("--terminates", cause, "Return one flag for each, as in `s[:, 0] < 0.7`")
        return ends.flatten().to(given.device, torch.bool)


def _now(observations: Observations) -> Tensor:
    return flat(current(observations))


def _beyond(bounds: Mapping[int, Any], like: Tensor) -> Callable[[Observations], Tensor]:
    limits = unlimited(size := like.shape[1])
    for coordinate, ends in bounds.items():
        if not -size <= coordinate < size:
            cause = f"it bounds coordinate {coordinate}, and an observation has {size}"
            raise InputError("--terminates", cause, "Count the coordinates from 0")
        for side, end in enumerate(ends):
            limits[side, coordinate] = limits[side, coordinate] if end is None else end
    limits = limits.to(like.device)
    return lambda observations: outside(_now(observations), limits)
