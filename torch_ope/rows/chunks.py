"""Some rows of a log as features: a chunk in the log's order, and the pieces in which it is summed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import runs
from torch_ope.data.transitions import Transitions
from torch_ope.features.basis import Basis, Expected, Steps
from torch_ope.features.one_hot import OneHot
from torch_ope.features.state_action import DiscreteBlocks
from torch_ope.linear.kernels import padding
from torch_ope.linear.moments import CHUNK_ROWS, Design, Moments
from torch_ope.observations import Array, to_device
from torch_ope.rows.sums import MOST_CLUSTERS, Rows


def _ended(next_phi: Tensor, ends: Tensor) -> Tensor:
    if not next_phi.is_sparse:
        return next_phi.index_fill_(0, ends, 0.0)
    next_phi = next_phi.coalesce()
    next_phi.values().masked_fill_(torch.isin(next_phi.indices()[0], ends), 0.0)
    return next_phi


class Chunk:
    """The log's `rows`, with their φ, their successors, `reward` [n] and `links` [K, n]."""

    def __init__(self, log: Transitions, rows: Array, basis: Basis, steps: Steps) -> None:
        self._log, self.rows, self._basis = log, rows, basis
        self.filled, self.expected = basis.of_steps(steps)
        self._actions, self.links, self.device = steps.actions, steps.links, steps.actions.device
        self.terminated, self.reward = log.terminated[rows], to_device(log.rewards[rows], self.device)
        self.clusters = to_device(log.clusters[rows] % MOST_CLUSTERS, self.device)
        self._ends = to_device(self.terminated.nonzero()[0], self.device)

    @cached_property
    def phi(self) -> Tensor:
        return self._basis.spread(self.filled(None), self._actions)

    def plain(self, policy: int) -> Rows:
        return Rows(self.phi, _ended(self.expected.of(policy), self._ends), self.reward)

    def pieces(self) -> Iterator[Piece]:
        """With a block for each action, a piece is of one action, and its products skip the other blocks."""
        basis, sparse = self._basis, isinstance(self._basis, OneHot)
        held_out = self._log.held_out[self.rows] & (not sparse)
        kinds = held_out + (2 * self._log.actions[self.rows] if isinstance(basis, DiscreteBlocks) else 0)
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            columns = basis.columns(kind // 2, self.device) if isinstance(basis, DiscreteBlocks) else None
            for places in runs((kinds == kind).nonzero()[0], CHUNK_ROWS):
                extra = 0 if sparse else padding(len(places), self.device)
                yield Piece(self, np.pad(places, (0, extra), "edge"), len(places), kind, columns)


@dataclass(eq=False)
class Piece:
    """A chunk's rows at `index`. They are of one `kind`: all are held out or none, and fill only `columns`.

    Those after the first `size` are padding, whose φ is 0.
    """

    chunk: Chunk
    index: Array
    size: int
    kind: int
    columns: Tensor | None

    def __post_init__(self) -> None:
        self._places = to_device(self.index, self.chunk.device)
        phi, self.reward = self.chunk.filled(self._places), self.of(self.chunk.reward)
        if not phi.is_sparse:
            phi[self.size :] = 0.0
        self.design, self.clusters = Design(phi, phi.dtype), self.of(self.chunk.clusters)[: self.size]

    @property
    def held_out(self) -> bool:
        return bool(self.kind % 2)

    def of(self, values: Tensor) -> Tensor:
        """Its rows of the chunk's `values`."""
        return values.index_select(0, self._places)

    @cached_property
    def _successors(self) -> tuple[Expected, Tensor]:
        ends = to_device(self.chunk.terminated[self.index].nonzero()[0], self.chunk.device)
        return self.chunk.expected.only(self._places), ends

    def next_phi(self, policy: int) -> Tensor:
        expected, ends = self._successors
        return _ended(expected.of(policy), ends)

    def times(self, vector: Tensor) -> Tensor:
        """φᵀ`vector` for each row."""
        columns = self.design.columns
        return (vector if self.columns is None else vector[self.columns]).to(columns.dtype) @ columns

    def moments(self, next_phi: Tensor, reward: Tensor, weights: Tensor | None) -> Moments:
        if weights is not None:
            weights[self.size :] = 0.0
        found = self.design.moments(next_phi, reward, weights)
        weight = found.weight if found.weighted else torch.full_like(found.weight, self.size)
        return replace(found, rows=self.size, weight=weight)
