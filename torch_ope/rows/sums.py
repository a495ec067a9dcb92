"""Rows as they enter a fit, and the sums of a whole log."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from torch_ope.linear.influence import Influence
from torch_ope.linear.moments import Moments

# Sums of independent episodes are as independent, and more of them than this add no precision.
MOST_CLUSTERS = 4096


class Rows(NamedTuple):
    """phi [n, d], next_phi [n, d], reward [n] and weights [n], for one policy."""

    phi: Tensor
    next_phi: Tensor
    reward: Tensor
    weights: Tensor | None = None

    def only(self, index: Tensor) -> Rows:
        weights = None if self.weights is None else self.weights[index]
        phi, next_phi = self.phi.index_select(0, index), self.next_phi.index_select(0, index)
        return Rows(phi, next_phi, self.reward[index], weights)

    def moments(self) -> Moments:
        """As a batch of one policy."""
        return Moments.of(*self)[None]

    def influences(self, influence: Influence) -> Tensor:
        """Each row's influence on the one policy's value, [n]."""
        each = influence(self.phi, self.next_phi, self.reward)
        return each if self.weights is None else each * self.weights


def added(parts: Iterable[Moments | None]) -> Moments | None:
    present = (part for part in parts if part is not None)
    first = next(present, None)
    return first and sum(present, first)


@dataclass(frozen=True, eq=False)
class LogSums:
    """A whole log's moments, split into `seen` and `held_out` rows, and each cluster's weight in them.

    If it is larger than its sample, `parts` split them another way: the sample's, then each group's.
    `longest` is the largest ‖φ‖.
    """

    seen: Moments
    held_out: Moments | None
    parts: list[Moments]
    cluster_weights: Tensor
    longest: float

    @cached_property
    def total(self) -> Moments:
        return self.seen if self.held_out is None else self.seen + self.held_out

    def of(self, policy: int) -> LogSums:
        """One policy's, as a batch of one."""
        seen, *parts = (moments[policy][None] for moments in (self.seen, *self.parts))
        return replace(self, seen=seen, held_out=self.held_out and self.held_out[policy][None], parts=parts)
