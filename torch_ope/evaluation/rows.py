"""A log as chunks of features, for several policies at once."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ope.data.transitions import Transitions
from torch_ope.features.encoders import deviation
from torch_ope.features.network import FeatureNetwork
from torch_ope.features.protocol import Basis
from torch_ope.linear.traces import Links, agreement
from torch_ope.modules import seeded
from torch_ope.observations import Array, Observations, to_tensors
from torch_ope.policies.target import Target
from torch_ope.spaces import Space

# Noise in a successor's sampled action averages out over the log, as the transitions' own noise does.
# Noise in ν₀ does not, so the start states share about this many draws, up to 1,024 each.
_NEXT_DRAWS = 2
_START_DRAWS = 16_384
# An action is far from the log's if it is beyond their range by this share of that range.
_FAR = 0.25
_CHUNK_ROWS = 4096
_CACHE_BYTES = 2**30


class Chunk(NamedTuple):
    """phi [n, d], next_phi [K, n, d], reward [n], links [K, n] and held_out [n], for the log's `rows`."""

    phi: Tensor
    next_phi: Tensor
    reward: Tensor
    links: Links
    held_out: Tensor
    rows: slice


def group_size(basis: Basis, rows: int, reweight: bool) -> int:
    """How many policies share a pass: as many as their d×d matrices allow.

    Reweighting reads the rows four times, so it prefers a group whose features all stay in the cache.
    """
    most = min(max(2**25 // basis.dim**2, 1), 32)
    cached = _CACHE_BYTES // (4 * rows * basis.dim) - 1
    return min(most, cached) if reweight and cached > 0 else most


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
        self.space, self.seed = space, seed
        self.trained = isinstance(basis, FeatureNetwork)
        self.action_deviation = deviation(self.tensor(log.actions).double())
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

    def tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array).to(self.device, non_blocking=True)

    def _chunk(self, index: int) -> Chunk:
        log, rows = self.log, slice(index * _CHUNK_ROWS, (index + 1) * _CHUNK_ROWS)
        actions = self.tensor(log.actions[rows])
        phi = self.basis.logged(to_tensors(log.observations[rows], self.device), actions)
        following = to_tensors(log.next_observations[rows], self.device)
        choices = self._choices(following, _NEXT_DRAWS, 2 * index)
        next_phi = self.basis.expected(following, choices)
        next_phi.index_fill_(1, self.tensor(log.terminated[rows].nonzero()[0]), 0.0)

        continues = self.tensor(log.continues[rows].copy())
        continues[-1] = False
        agreements = [agreement(choice, actions.roll(-1, 0), self.action_deviation) for choice in choices]
        links = Links.of(torch.stack(agreements), continues)
        return Chunk(
            phi, next_phi, self.tensor(log.rewards[rows]), links, self.tensor(log.held_out[rows]), rows
        )

    def _choices(self, observations: Observations, draws: int, stream: int) -> list[Tensor]:
        choices = []
        for target in self.targets:
            # Each policy gets the same random numbers, so its result does not depend on its company.
            with seeded(self.seed * 1_000_003 + stream, self.device):
                choices.append(target.choice(observations, self.space, draws))
        return choices

    def starts(self) -> Iterator[Tensor]:
        """The policies' expected features at the start states, in chunks [K, n, d]."""
        starts = self.log.starts
        draws = min(max(_START_DRAWS // len(starts), _NEXT_DRAWS), 1024)
        for index, first in enumerate(range(0, len(starts), _CHUNK_ROWS)):
            observations = to_tensors(starts[first : first + _CHUNK_ROWS], self.device)
            yield self.basis.expected(observations, self._choices(observations, draws, 2 * index + 1))

    def far_actions(self) -> list[float]:
        """The share of logged states at which each policy's continuous action is far beyond the log's."""
        actions = self.tensor(self.log.actions)
        if not actions.is_floating_point():
            return [0.0] * len(self.targets)
        low, high = actions.aminmax(dim=0)
        margin = _FAR * (high - low) + 1e-5 * high.abs()
        sample = to_tensors(self.log.observations[:: len(self) * 4], self.device)
        beyond = [(c[0] < low - margin) | (c[0] > high + margin) for c in self._choices(sample, 1, 1)]
        return [rows.reshape(len(rows), -1).any(1).float().mean().item() for rows in beyond]
