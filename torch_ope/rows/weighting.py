"""How each policy's rows enter its fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import StableFit
from torch_ope.linear.traces import averaged_
from torch_ope.rows.chunks import Chunk, Piece
from torch_ope.rows.sums import Gathered, Rows
from torch_ope.uncertainty.coverage import Novelty

_LEAST_RATIO, _LARGEST_RATIO = 0.05, 50.0


class Summed(NamedTuple):
    """A piece's weighted moments, its rows' weights, and their plain φ′ if that came up on the way."""

    moments: Moments
    weights: Tensor
    next_phi: Tensor | None


@dataclass(eq=False)
class Weighting:
    """How one policy's rows are weighted. φᵀ`ratio` is its occupancy over the first pass's distribution.

    `imagined` holds `share` of the weight, and `imagined_variance` is what its rollouts add to the value's.
    `novelty` is theirs, and `model_errors` are the model's on the judged rows. `first` are the sample's
    moments under the first weights.
    """

    policy: int
    span: Horizon
    traced: bool
    ratio: Tensor | None = None
    share: float = 0.0
    novelty: Novelty | None = None
    imagined: Moments | None = None
    imagined_variance: float = 0.0
    model_errors: Tensor | None = None
    first: Moments | None = None

    def _weights(self, own: Tensor, times: Callable[[Tensor], Tensor]) -> Tensor:
        """`times` multiplies the rows' φ by a vector."""
        if self.ratio is None:
            return own
        return own * (times(self.ratio).clamp(0, _LARGEST_RATIO) + _LEAST_RATIO)

    def _traced(self, plain: Rows, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """The successors, rewards and own weights."""
        carry, weights = (part[self.policy] for part in chunk.links)
        if not self.traced:
            return plain.next_phi, plain.reward, weights
        next_phi, reward, lengths = averaged_(plain.phi, plain.next_phi, plain.reward, carry, self.span)
        return next_phi, reward, weights * lengths

    def rows(self, plain: Rows, chunk: Chunk) -> Rows:
        """From the chunk's `plain` rows, whose successors it may overwrite."""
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
        return logged if self.imagined is None else logged + self.imagined


class Fitted(NamedTuple):
    """A policy's fit, the ridge that was tried first, the log's sums in it, and any weighting."""

    found: StableFit
    first_ridge: float
    gathered: Gathered
    weighting: Weighting | None

    def rows(self, plain: Rows, chunk: Chunk) -> Rows:
        """The chunk as it entered the fit, but for `scale`."""
        return self.weighting.rows(plain, chunk) if self.weighting else plain

    def mixed(self, logged: Moments) -> Moments:
        return self.weighting.mixed(logged) if self.weighting else logged

    @property
    def scale(self) -> float:
        """What `mixed` multiplies the whole log's weights by."""
        return (1 - self.weighting.share) / self.gathered.total.weight.item() if self.weighting else 1.0
