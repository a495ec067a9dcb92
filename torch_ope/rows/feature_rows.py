"""A log as chunks of features, for several policies at once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torch_ope import ranks
from torch_ope.data.blocks import BLOCK_ROWS, all_blocks, dealt, runs, sampled_blocks
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.features.basis import Basis, Expected
from torch_ope.features.one_hot import OneHot
from torch_ope.features.target_actions import NEXT_DRAWS, TargetActions
from torch_ope.observations import Array, to_device, to_tensors
from torch_ope.rows.chunks import Chunk
from torch_ope.rows.neighbours import SAMPLE_BLOCKS, Neighbours

# Noise in ν₀ does not average out over the log, so the start states share about this many draws.
_START_DRAWS = 16_384
_CACHE_BYTES = 2**29 + 2**27
# A log of this many times its sample needs the memory more than the few percent of time that a cache saves.
_MOST_SAMPLES = 32
# Beyond its sample, a log's moments are kept for this many groups of episodes, which give its sampling error.
_GROUPS, _WIDEST_GROUPED = 32, 1025
# Blocks in a chunk. More save calls, but on a CPU only narrow features then still fit in the cache.
_CPU_BLOCKS, _MOST_BLOCKS, _NARROW = 4, 8, 100


def _free_bytes(device: torch.device) -> int:
    """The least that any rank has, so that all cut the work alike."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 4 * _CACHE_BYTES
    return -int(ranks.largest(-free))


def _sample(log: Transitions, basis: Basis) -> Array:
    whole = isinstance(basis, OneHot) or basis.dim > _WIDEST_GROUPED
    return all_blocks(log) if whole else sampled_blocks(log, SAMPLE_BLOCKS)


def group_size(basis: Basis, log: Transitions, device: torch.device) -> int:
    """How many policies share a pass: as many as their d×d matrices allow.

    The sample is read several times, so this prefers a group whose features there all stay in the cache.
    """
    sample, room = _sample(log, basis), _free_bytes(device) // 4
    matrices = 3 * _GROUPS if len(sample) < len(all_blocks(log)) else 2
    most = min(max(2**26 // (matrices * basis.dim**2), 1), 32)
    cached = room // (4 * min(len(sample) * BLOCK_ROWS, len(log)) * basis.dim) - 1
    return min(most, cached) if cached > 0 and not (basis.compact or isinstance(basis, OneHot)) else most


class FeatureRows:
    """The `sample` of blocks is read several times, and the other blocks, in `groups`, once.

    Every pass yields the same chunks. As much of the sample as fits is kept.
    """

    def __init__(self, actions: TargetActions, basis: Basis, neighbours: Neighbours) -> None:
        self.actions, self.basis, self.neighbours = actions, basis, neighbours
        self.log, self.targets, self.device = log, _, device = actions.log, actions.targets, actions.device
        self.trained, self.tabular = basis.trained, isinstance(basis, OneHot)
        self._room = _free_bytes(device) // 4
        # The size takes no account of the policies, whose random numbers must not depend on their company.
        row_bytes = 4 * basis.dim * (12 if basis.compact else 36) + 64 * log.observations[:1].nbytes
        on_cpu = 1 if not basis.compact else _MOST_BLOCKS if basis.dim <= _NARROW else _CPU_BLOCKS
        most = on_cpu if device.type == "cpu" else _MOST_BLOCKS
        size = _MOST_BLOCKS if self.tabular else min(max(self._room // (row_bytes * BLOCK_ROWS), 1), most)
        sample = _sample(log, basis)
        groups = dealt(np.setdiff1d(all_blocks(log), sample), log, _GROUPS)
        self.sample, self.groups = runs(sample, size), [runs(group, size) for group in groups if len(group)]
        self._sampled = set(sample.tolist() if len(all_blocks(log)) < _MOST_SAMPLES * len(sample) else [])
        self._cache: dict[int, Chunk] = {}
        self._starts: dict[int, Expected] = {}

    def chunks(self, wanted: list[Array]) -> Iterator[Chunk]:
        """Those of `wanted`, which is from `sample` or `groups`."""
        fresh = self.actions.steps([blocks for blocks in wanted if blocks[0] not in self._cache])
        for first in (int(blocks[0]) for blocks in wanted):
            if (chunk := self._cache.get(first)) is None:
                rows, steps = next(fresh)
                chunk = Chunk(self.log, rows, self.basis, steps)
                if first in self._sampled and self._fits(chunk.phi, *chunk.expected.held):
                    self._cache[first] = chunk
            yield chunk

    def every_chunk(self) -> Iterator[Chunk]:
        return self.chunks([blocks for share in (self.sample, *self.groups) for blocks in share])

    def _fits(self, *tensors: Tensor) -> bool:
        size = sum(24 * x._nnz() if x.is_sparse else x.nbytes for x in tensors)
        fits = size <= self._room
        self._room -= size * fits
        return fits

    def tensor(self, array: Array) -> Tensor:
        return to_device(array, self.device)

    def starts(self) -> Iterator[Expected]:
        """The policies' expected features at the start states, a block at a time."""
        starts, basis = self.log.starts, self.basis
        draws = min(max(_START_DRAWS // len(starts), NEXT_DRAWS), 1024)
        for first in range(0, len(starts), BLOCK_ROWS):
            if (found := self._starts.get(first)) is None:
                observations = to_tensors(starts[first : first + BLOCK_ROWS], self.device)
                found = basis.when_asked(
                    basis.encoded(observations), self.actions.at(observations, draws, first + 2)
                )
                if first < len(self.sample) * BLOCK_ROWS and self._fits(*found.held):
                    self._starts[first] = found
            yield found

    def nu0(self) -> Tensor:
        """[K, d]."""
        policies = range(len(self.targets))
        sums = (
            torch.stack([found.of(k).double().sum(0).to_dense() for k in policies]) for found in self.starts()
        )
        nu0 = sum(sums, next(sums)) / len(self.log.starts)
        self.check_finite(nu0.sum(1))
        return nu0

    def check_finite(self, each: Tensor, policy: int = 0) -> None:
        """`each` is a sum for every policy, from `policy` on."""
        if not (finite := each.isfinite()).all():
            raise InputError(
                self.targets[policy + finite.tolist().index(False)].source,
                f"its features are NaN, infinite or out of range on some rows of {self.log.source}",
                "Check its weights, and the log's largest observations and rewards",
            )
