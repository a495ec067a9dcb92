"""A log as chunks of features, for several policies at once."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from torch_ope.data.transitions import Array, Transitions
from torch_ope.features.protocol import Basis
from torch_ope.modules import seeded
from torch_ope.policies.target import Target
from torch_ope.spaces import Space

# Noise in a successor's sampled action averages out over the log, as the transitions' own noise does.
# Noise in ν₀ does not, so the start states share about this many draws, up to 1,024 each.
_NEXT_DRAWS = 2
_START_DRAWS = 16_384
_CHUNK_ROWS = 4096
_CACHE_BYTES = 2**30


class Chunk(NamedTuple):
    """phi [n, d], next_phi [K, n, d] and reward [n], for the log's `rows`."""

    phi: Tensor
    next_phi: Tensor
    reward: Tensor
    rows: slice


class FeatureRows:
    """Every pass yields the same chunks. The first gigabyte is kept, and the rest computed again."""

    def __init__(
        self,
        log: Transitions,
        space: Space,
        basis: Basis,
        targets: list[Target],
        seed: int,
        device: torch.device,
    ) -> None:
        self.log, self.basis, self.targets, self.device = log, basis, targets, device
        self._space, self._seed = space, seed
        self._cache: dict[int, Chunk] = {}

    def __len__(self) -> int:
        return -(-len(self.log) // _CHUNK_ROWS)

    def __iter__(self) -> Iterator[Chunk]:
        size = 0
        for index in range(len(self)):
            chunk = self._cache.get(index) or self._chunk(index)
            size += chunk.next_phi.nbytes + chunk.next_phi[0].nbytes
            if size <= _CACHE_BYTES:
                self._cache[index] = chunk
            yield chunk

    def _tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array).to(self.device, non_blocking=True)

    def _chunk(self, index: int) -> Chunk:
        log, rows = self.log, slice(index * _CHUNK_ROWS, (index + 1) * _CHUNK_ROWS)
        phi = self.basis.logged(self._tensor(log.observations[rows]), self._tensor(log.actions[rows]))
        next_phi = self._expected(self._tensor(log.next_observations[rows]), _NEXT_DRAWS, 2 * index)
        next_phi.index_fill_(1, self._tensor(log.terminated[rows].nonzero()[0]), 0.0)
        return Chunk(phi, next_phi, self._tensor(log.rewards[rows]), rows)

    def _expected(self, observations: Tensor, draws: int, stream: int) -> Tensor:
        choices = []
        for target in self.targets:
            # Each policy gets the same random numbers, so its result does not depend on its company.
            with seeded(self._seed * 1_000_003 + stream, self.device):
                if isinstance(self._space, Discrete):
                    choices.append(target.probabilities(observations, self._space))
                else:
                    choices.append(target.draws(observations, self._space, draws if target.is_random else 1))
        return self.basis.expected(observations, choices)

    def starts(self) -> Iterator[Tensor]:
        """The policies' expected features at the start states, in chunks [K, n, d]."""
        starts = self.log.starts
        draws = min(max(_START_DRAWS // len(starts), _NEXT_DRAWS), 1024)
        for index, first in enumerate(range(0, len(starts), _CHUNK_ROWS)):
            yield self._expected(self._tensor(starts[first : first + _CHUNK_ROWS]), draws, 2 * index + 1)
