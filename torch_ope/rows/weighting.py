"""How each policy's rows enter its fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.traces import averaged_
from torch_ope.rows.chunks import Chunk, Piece
from torch_ope.rows.imagined import ImaginedSums
from torch_ope.rows.sums import Rows
from torch_ope.tuning import Tuning


class Summed(NamedTuple):
    """A piece's weighted moments, its rows' weights, and their plain φ′ if that came up on the way."""

    moments: Moments
    weights: Tensor
    next_phi: Tensor | None


@dataclass(frozen=True, eq=False)
class Weighting:
    """How one policy's rows enter its fit: all alike if `uniform`, or by their actions' agreement with it.

    If `traced`, a row's TD residual is the mean along the rows that follow it. φᵀ`ratio` is the policy's
    occupancy over the first weights, under which the sample's moments were `first`. `imagined` rows hold
    `share` of the weight.
    """

    policy: int
    span: Horizon
    tuning: Tuning
    uniform: bool = False
    traced: bool = False
    ratio: Tensor | None = None
    first: Moments | None = None
    imagined: ImaginedSums | None = None
    share: float = 0.0

    def _weights(self, own: Tensor, times: Callable[[Tensor], Tensor]) -> Tensor:
        """`times` multiplies the rows' φ by a vector."""
        if self.ratio is None:
            return own
        return own * (times(self.ratio).clamp(0, self.tuning.largest_ratio) + self.tuning.least_ratio)

    def _traced(self, plain: Rows, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """The successors, rewards and own weights."""
        carry, weights = (part[self.policy] for part in chunk.links)
        weights = torch.ones_like(weights) if self.uniform else weights
        if not self.traced:
            return plain.next_phi, plain.reward, weights
        next_phi, reward, lengths = averaged_(
            plain.phi, plain.next_phi, plain.reward, carry, self.span, self.tuning.trace_steps
        )
        return next_phi, reward, weights * lengths

    def rows(self, plain: Rows, chunk: Chunk) -> Rows:
        """From the chunk's `plain` rows, whose successors it may overwrite."""
        if self.uniform and not self.traced:
            return plain
        next_phi, reward, own = self._traced(plain, chunk)
        return Rows(plain.phi, next_phi, reward, self._weights(own, plain.phi.mv))

    def summed(self, chunk: Chunk, pieces: list[Piece]) -> Iterator[Summed]:
        """Each piece in turn. Only traces need the whole chunk, in its order."""
        traced = self._traced(chunk.plain(self.policy), chunk) if self.traced else None
        for piece in pieces:
            if traced:
                next_phi, reward, own = map(piece.of, traced)
            else:
                next_phi, reward = piece.next_phi(self.policy), piece.reward
                own = piece.of(chunk.links.weight[self.policy])
            weights = self._weights(own, piece.times)
            moments = piece.moments(next_phi, reward, weights)[None]
            yield Summed(moments, weights[: piece.size], None if traced else next_phi)

    def mixed(self, logged: Moments) -> Moments:
        """The log's moments with the imagined ones, at a total weight of 1."""
        logged = logged.with_weight(1 - self.share)
        return logged + self.imagined.moments.with_weight(self.share) if self.imagined else logged
