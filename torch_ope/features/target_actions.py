"""What the policies would do on a log's rows, and how that compares with what was logged."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import BLOCK_ROWS, rows_of
from torch_ope.data.transitions import Transitions
from torch_ope.encoders import deviation
from torch_ope.features.basis import Steps
from torch_ope.linear.kernels import padding
from torch_ope.linear.traces import Links, agreement, kernel_variance
from torch_ope.modules import seeded
from torch_ope.observations import Array, Observations, thinned, to_device, to_tensors
from torch_ope.policies.stacked import StackedPolicies
from torch_ope.policies.target import Target
from torch_ope.spaces import Space
from torch_ope.tuning import Tuning

# Noise in a successor's sampled action averages out over the log, as the transitions' own noise does.
NEXT_DRAWS = 2
_SCALE_ROWS = 2**17
# A weight that counts only where the log has none of the policy's actions.
_TRACE_OF_WEIGHT = 1e-7


def inverse_propensities(log: Transitions) -> Array | None:
    """Weights under which no action depends on what the logging policy saw. Nearly all are at most 1."""
    if log.propensities is None:
        return None
    return np.quantile(thinned(log.propensities, _SCALE_ROWS), 0.01) / log.propensities


class TargetActions:
    """What several policies would do on a log's rows.

    A policy's choice is probabilities [N, A] for discrete actions, or equally likely draws [m, N, *shape].
    `row_weights` are as in `Basis`.
    """

    def __init__(
        self,
        log: Transitions,
        space: Space,
        targets: list[Target],
        seed: int,
        tuning: Tuning,
        device: torch.device,
        row_weights: Array | None = None,
    ) -> None:
        self.log, self.space, self.targets, self.seed, self.device = log, space, targets, seed, device
        self._least_weight = tuning.least_decision_weight if log.is_of_decisions else tuning.least_weight
        self.row_weights = inverse_propensities(log)
        if row_weights is not None:
            self.row_weights, self._least_weight = row_weights, _TRACE_OF_WEIGHT
        # These shape training, which must learn nothing from the held-out rows.
        sample = to_tensors(log.observations[thinned(log.training_rows, BLOCK_ROWS // 4)], device)
        self._stacked = StackedPolicies(targets, sample, stack=device.type == "cuda")
        self.variances: list[Tensor | None] = [None] * len(targets)
        if log.actions.dtype.kind == "f":
            scale = deviation(
                to_device(log.actions[thinned(log.training_rows, _SCALE_ROWS)], device).double()
            )
            self.variances = [
                kernel_variance(draws, tuning.reach * scale) for draws in self.at(sample, NEXT_DRAWS, 0)
            ]

    def at(self, observations: Observations, draws: int, stream: int) -> list[Tensor]:
        """Each policy gets the same random numbers, so that its result does not depend on its company."""
        choices = []
        for target, output in zip(self.targets, self._stacked.outputs(observations), strict=True):
            with seeded(self.seed * 1_000_003 + stream, self.device):
                choices.append(target.choice(observations, self.space, draws, output))
        return choices

    def _read(self, blocks: Array) -> tuple[Array, Array, Array]:
        """The rows, whether each leads on to the next, and the states that `Steps` holds."""
        log, rows = self.log, rows_of(blocks, self.log)
        continues = log.continues[rows] & (rows % BLOCK_ROWS != BLOCK_ROWS - 1)
        opening = rows[~np.roll(continues, 1)]
        opening = np.pad(opening, (0, padding(len(rows) + len(opening), self.device)), "edge")
        return rows, continues, np.concatenate([log.next_observations[rows], log.observations[opening]])

    def _steps(self, rows: Array, continues: Array, states: Array) -> Steps:
        places, device = np.arange(len(rows)) - 1, self.device
        opens = (~np.roll(continues, 1)).nonzero()[0]
        places[opens] = len(rows) + np.arange(len(opens))
        observations, own = to_tensors(states, device), to_device(places, device)
        actions = to_device(self.log.actions.take(rows, 0), device)
        axis = 1 if actions.is_floating_point() else 0
        choices = self.at(observations, NEXT_DRAWS, int(rows[0]))
        pairs = zip(choices, self.variances, strict=True)
        agreed = torch.stack([agreement(c.index_select(axis, own), actions, v) for c, v in pairs])
        carry, weights = agreed, agreed + self._least_weight
        if self.row_weights is not None:
            factors = to_device(self.row_weights[rows], device).float()
            carry, weights = carry * factors.clamp(max=1), weights * factors
        links = Links(carry.roll(-1, 1) * to_device(continues, device), weights)
        return Steps(observations, own, actions, [c.narrow(axis, 0, len(rows)) for c in choices], links)

    def steps(self, chunks: Sequence[Array]) -> Iterator[tuple[Array, Steps]]:
        """The rows of each chunk of blocks, with their steps. On a GPU, the next is read in the meantime."""
        if self.device.type == "cpu":
            yield from ((read[0], self._steps(*read)) for read in map(self._read, chunks))
            return
        with ThreadPoolExecutor(1) as reader:
            pending = [reader.submit(self._read, blocks) for blocks in chunks[:1]]
            for number in range(len(chunks)):
                read = pending.pop().result()
                pending += [reader.submit(self._read, blocks) for blocks in chunks[number + 1 : number + 2]]
                yield read[0], self._steps(*read)

    @cached_property
    def sampled(self) -> list[Tensor]:
        """Each policy's choice, with one draw, at states from all over the log."""
        return self.at(to_tensors(thinned(self.log.observations, BLOCK_ROWS // 4), self.device), 1, 0)

    def signatures(self) -> Tensor:
        """[K, 64]. Their distances are about the root mean square gaps between the policies' choices."""
        acted = torch.stack(self.sampled).cpu().double()
        if self.log.actions.dtype.kind == "f":
            acted /= deviation(torch.tensor(thinned(self.log.actions, BLOCK_ROWS)).double())
        acted = acted.flatten(1)[:, : 16 * BLOCK_ROWS]
        directions = np.random.default_rng(0).normal(size=(acted.shape[1], 64))
        return acted @ torch.as_tensor(directions) / directions.size**0.5
