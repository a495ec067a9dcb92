"""The log as training batches, with what each policy would do next."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.transitions import Transitions
from torch_ope.features.encoders import deviation
from torch_ope.linear.traces import Links, agreement
from torch_ope.modules import seeded
from torch_ope.observations import Observations, to_tensors
from torch_ope.policies.target import Target
from torch_ope.spaces import Space

SEGMENT = 16
_DRAWS = 2
_CHUNK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Batch:
    """Runs of `SEGMENT` consecutive rows. `choices` are the policies' at the next observations."""

    observations: Observations
    actions: Tensor
    rewards: Tensor
    next_observations: Observations
    live: Tensor
    choices: list[Tensor]
    links: Links


class Experience:
    """Observations stay on the host, since images may not fit on the device."""

    def __init__(
        self, log: Transitions, space: Space, targets: list[Target], seed: int, device: torch.device
    ) -> None:
        self.log, self.space, self.targets, self.device = log, space, targets, device
        self.actions, self.rewards, self.live, continues = (
            torch.as_tensor(column, device=device)
            for column in (log.actions, log.rewards, ~log.terminated, log.continues)
        )
        self.training_rows, self.held_out_rows = np.flatnonzero(~log.held_out), np.flatnonzero(log.held_out)
        self._discrete = not self.actions.is_floating_point()
        with seeded(seed, device):
            self.choices = [self._choice(target) for target in targets]
        following, scale = self.actions.roll(-1, 0), deviation(self.actions.double())
        carry, weight = Links.of(
            torch.stack([agreement(c, following, scale) for c in self.choices]), continues
        )
        self._links = Links(carry, weight / weight.mean(1, keepdim=True))

    def _choice(self, target: Target) -> Tensor:
        following = self.log.next_observations
        chunks = (following[first : first + _CHUNK_ROWS] for first in range(0, len(following), _CHUNK_ROWS))
        choices = [target.choice(to_tensors(chunk, self.device), self.space, _DRAWS) for chunk in chunks]
        return torch.cat(choices, 0 if self._discrete else 1)

    def batch(self, size: int, *, held_out: bool = False) -> Batch:
        """About `size` rows, drawn with torch's generator. Each continuous choice is a single draw."""
        among = self.held_out_rows if held_out else self.training_rows
        places = torch.randint(len(among), (size // SEGMENT, 1)) + torch.arange(SEGMENT)
        rows = among[places.flatten().numpy() % len(among)]
        index = torch.as_tensor(rows, device=self.device)
        draw = int(torch.randint(_DRAWS, ()))
        return Batch(
            to_tensors(self.log.observations[rows], self.device),
            self.actions[index],
            self.rewards[index],
            to_tensors(self.log.next_observations[rows], self.device),
            self.live[index],
            [c[index] if self._discrete else c[draw % len(c)][index][None] for c in self.choices],
            Links(self._links.carry[:, index], self._links.weight[:, index]),
        )
