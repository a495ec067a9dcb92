"""Passes that add up moments: over the sample, and the one pass over the whole log, which the ranks share."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_ope import ranks
from torch_ope.linear.moments import Moments
from torch_ope.progress import Advance
from torch_ope.rows.chunks import Piece
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.sums import MOST_CLUSTERS, LogSums, added
from torch_ope.rows.weighting import Weighting


class _Tally:
    """Moments by kind of piece, each in its own columns until they are asked for."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[bool, int], tuple[Moments, Tensor | None]] = {}

    def add(self, piece: Piece, moments: Moments) -> None:
        kind = piece.held_out, piece.kind
        self._kinds[kind] = (
            (self._kinds[kind][0] + moments if kind in self._kinds else moments),
            piece.columns,
        )

    def sums(self) -> list[Moments | None]:
        """Of the seen rows, and of the held-out ones."""

        def of(held_out: bool) -> Moments | None:
            found = [entry for kind, entry in sorted(self._kinds.items()) if kind[0] == held_out]
            blocks = [(moments, columns) for moments, columns in found if columns is not None]
            return Moments.of_blocks(blocks) if blocks else added(moments for moments, _ in found)

        return [of(held_out) for held_out in (False, True)]


def _checked(moments: Moments | None, rows: FeatureRows, policy: int) -> Moments:
    assert moments is not None
    rows.check_finite(moments.gram.sum() + moments.reward.sum() + moments.cross.sum((1, 2)), policy)
    return moments


def sample_pass(rows: FeatureRows, weightings: list[Weighting]) -> list[Moments]:
    tallies = [_Tally() for _ in weightings]
    for chunk in rows.chunks(rows.sample if weightings else []):
        pieces = list(chunk.pieces())
        for weighting, tally in zip(weightings, tallies, strict=True):
            for piece, summed in zip(pieces, weighting.summed(chunk, pieces), strict=True):
                tally.add(piece, summed.moments)
    return [_checked(added(t.sums()), rows, w.policy) for w, t in zip(weightings, tallies, strict=True)]


def _over_ranks(found: list[Moments | None], rows: FeatureRows, weighted: bool) -> list[Moments | None]:
    """Each one's sum over the ranks, where any of them had rows for it."""
    if ranks.count() == 1:
        return found
    phi = torch.empty(0, rows.basis.dim, dtype=torch.float64 if rows.tabular else torch.float32).to(
        rows.device
    )
    none = phi, phi.expand(1 if weighted else len(rows.targets), -1, -1), phi[:, 0]
    filled = [m or Moments.of(*none, phi[:, 0] if weighted else None) for m in found]
    counts = filled[0].weight.new_tensor([moments.rows for moments in filled])
    ranks.add_([counts, *(tensor for moments in filled for tensor in moments.sums)])
    return [replace(m, rows=int(n)) if n else None for m, n in zip(filled, counts.tolist(), strict=True)]


def _add_chunk(
    rows: FeatureRows,
    pieces: list[Piece],
    weightings: list[Weighting],
    tallies: list[_Tally],
    cluster_weights: Tensor,
) -> None:
    """One policy at a time, so that its successors stay in the cache."""
    chunk, every_cross = pieces[0].chunk, not (weightings and rows.trained)
    crosses: list[list[Tensor]] = [[] for _ in pieces]
    cluster_weights[0].index_add_(0, chunk.clusters, cluster_weights.new_ones(len(chunk.rows)))
    for policy in range(len(rows.targets)):
        weighted = weightings[policy].summed(chunk, pieces) if weightings else [None] * len(pieces)
        for piece, summed, cross in zip(pieces, weighted, crosses, strict=True):
            if summed:
                tallies[1 + policy].add(piece, summed.moments)
                cluster_weights[1 + policy].index_add_(0, piece.clusters, summed.weights.double())
            if every_cross or piece.held_out:
                at_hand = summed.next_phi if summed else None
                cross.append(piece.design.cross(piece.next_phi(policy) if at_hand is None else at_hand))
    for piece, cross in zip(pieces, crosses, strict=True):
        no_policies = chunk.reward.new_empty(0, len(piece.index), rows.basis.dim)
        shared = piece.moments(no_policies, piece.reward, None)
        stacked = (
            torch.stack(cross)
            if cross
            else shared.cross.new_zeros(len(rows.targets), *shared.cross.shape[1:])
        )
        tallies[0].add(piece, replace(shared, cross=stacked))


def whole_pass(rows: FeatureRows, weightings: list[Weighting], advance: Advance) -> list[LogSums]:
    """The unweighted sums and then each weighting's. `advance` is told of shares.

    Weighted fits of trained features need the unweighted Σφφ′ᵀ only of the held-out rows. The rest is left 0.
    """
    log, count, rank = rows.log, 1 + len(weightings), ranks.rank()
    found: list[list[Moments | None]] = [[None, None] for _ in range(count)]
    longest = torch.ones((), dtype=torch.float64, device=rows.device)
    cluster_weights = longest.new_zeros(count, min(int(log.clusters[-1]) + 1, MOST_CLUSTERS))
    shares = [rows.sample[rank :: ranks.count()]]
    shares += [group if number % ranks.count() == rank else [] for number, group in enumerate(rows.groups)]
    for share in shares:
        tallies = [_Tally() for _ in found]
        for chunk in rows.chunks(share):
            pieces = list(chunk.pieces())
            for piece in [] if rows.tabular else pieces:
                longest = longest.maximum(piece.design.columns.square().sum(0).max().sqrt())
            _add_chunk(rows, pieces, weightings, tallies, cluster_weights)
            advance(1 / sum(map(len, shares)))
        for own, sums in zip(found, (tally.sums() for tally in tallies), strict=True):
            own[:2] = map(added, zip(own[:2], sums, strict=True))
            own += [added(sums)] if rows.groups else []

    ranks.add_([cluster_weights])
    gathered, norm = [], ranks.largest(longest.item())
    for place, own in enumerate(found):
        seen, held_out, *parts = _over_ranks(own, rows, weighted=place > 0)
        assert seen is not None
        gathered.append(
            LogSums(seen, held_out, [part for part in parts if part], cluster_weights[place], norm)
        )
        _checked(gathered[-1].total, rows, weightings[place - 1].policy if place else 0)
    return gathered
