"""The log as training batches, with what each policy would do next."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_ope import ranks
from torch_ope.data.blocks import rows_of, runs, sampled_blocks
from torch_ope.features.basis import Basis
from torch_ope.features.target_actions import NEXT_DRAWS, TargetActions
from torch_ope.linear.traces import Links
from torch_ope.observations import Observations, each, to_device, to_tensors

SEGMENT = 16
# Training draws about a million rows in all, so it gains little from more blocks than this.
_MOST_BLOCKS = 128
_RESIDENT_BYTES = 2**28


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

    def features(self, basis: Basis, policies: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """φ [n, d], and those policies' φ′ [K, n, d], which is 0 after a termination."""
        following = basis.expected(self.next_observations, self.choices[policies]).mul_(self.live[:, None])
        return basis.logged(self.observations, self.actions), following


class Experience:
    """The log's `rows` that training draws on: all of them, or blocks from all over a large log.

    `seen` and `held_out` are places among those, and `own` is this rank's share of the seen ones.
    `offset` has been taken from the `rewards`. Observations are kept on the device if they fit, and otherwise
    read for each batch.
    """

    def __init__(self, policies: TargetActions) -> None:
        self.policies = policies
        self.log, self.device = log, device = policies.log, policies.device
        blocks = sampled_blocks(log, _MOST_BLOCKS)
        self.rows = rows = rows_of(blocks, log)
        self.seen, self.held_out = (np.flatnonzero(log.held_out[rows] == held) for held in (False, True))
        self.own = np.array_split(self.seen, ranks.count())[ranks.rank()]
        # Where no episode ends, a constant added to the rewards must not change what is learned.
        self.offset = 0.0 if log.terminated.any() else float(log.rewards[rows[self.seen]].mean())
        self.actions, self.rewards, self.live = (
            to_device(column, device)
            for column in (log.actions[rows], log.rewards[rows] - self.offset, ~log.terminated[rows])
        )
        room = torch.cuda.mem_get_info(device)[0] // 8 if device.type == "cuda" else _RESIDENT_BYTES
        self._resident: list[Observations] = []
        if len(rows) * log.observations[:1].nbytes <= room:
            self._resident = self.observed(np.arange(len(rows)))
        self._axis = 1 if self.actions.is_floating_point() else 0
        self.choices, (carry, weight) = self._chosen(blocks)
        self._links = Links(carry, weight / weight[:, to_device(self.seen, device)].mean(1, keepdim=True))

    def _chosen(self, blocks: np.ndarray) -> tuple[list[Tensor], Links]:
        """Each rank runs the policies on its own blocks."""
        policies, axis, size = self.policies, self._axis, len(self.rows)
        like = policies.at(to_tensors(self.log.observations[:2], self.device), NEXT_DRAWS, 0)
        choices = [c.new_zeros(*c.shape[:axis], size, *c.shape[axis + 1 :]) for c in like]
        links = torch.zeros(2, len(choices), size, device=self.device)
        for rows, steps in policies.steps(runs(blocks, 1)[ranks.rank() :: ranks.count()]):
            first = int(self.rows.searchsorted(rows[0]))
            links[..., first : first + len(rows)] = torch.stack(steps.links)
            for whole, part in zip(choices, steps.choices, strict=True):
                whole.narrow(axis, first, len(rows)).copy_(part)
        ranks.add_([*choices, links])
        return choices, Links(*links)

    def observed(self, places: np.ndarray) -> list[Observations]:
        """The observations and their successors."""
        if self._resident:
            index = to_device(places, self.device)
            return [each(lambda part: part.index_select(0, index), column) for column in self._resident]
        columns = self.log.observations, self.log.next_observations
        return [to_tensors(column[self.rows[places]], self.device) for column in columns]

    def batch(self, size: int, among: np.ndarray) -> Batch:
        """About `size` rows, drawn with torch's generator. Each continuous choice is a single draw."""
        firsts = torch.randint(len(among), (size // SEGMENT, 1))
        places = among[(firsts + torch.arange(SEGMENT)).flatten().numpy() % len(among)]
        index, draw = to_device(places, self.device), int(torch.randint(NEXT_DRAWS, ()))
        observations, following = self.observed(places)
        at = partial(torch.index_select, dim=0, index=index)
        return Batch(
            observations,
            at(self.actions),
            at(self.rewards),
            following,
            at(self.live),
            [at(c[draw % len(c)])[None] if self._axis else at(c) for c in self.choices],
            Links(*(part.index_select(1, index) for part in self._links)),
        )
