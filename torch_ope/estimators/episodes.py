"""A log as whole episodes with their returns, for the estimators that follow each from its start."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torch_ope.data.transitions import Transitions
from torch_ope.linear.horizon import Horizon
from torch_ope.observations import Array

# What follows a cut is taken to be like this last share of the episodes that were cut.
_LATE = 0.25


@dataclass(frozen=True, eq=False)
class Episodes:
    """The `rows` of some of a log's episodes that fall within the `span`, and the `steps` that they are."""

    log: Transitions
    span: Horizon
    rows: Array
    steps: Array

    @classmethod
    def of(cls, log: Transitions, span: Horizon, every: int = 1) -> Episodes | None:
        """One in `every`. None unless policies are valued from the starts of several logged episodes."""
        if log.start_observations is not None or len(log.first_rows) < 2 * every:
            return None
        steps = np.arange(len(log)) - log.first_rows[log.episodes]
        rows = np.flatnonzero((steps < (span.steps or len(log))) & (log.episodes % every == 0))
        return cls(log, span, rows, steps[rows])

    @cached_property
    def firsts(self) -> Array:
        return np.flatnonzero(self.steps == 0)

    @cached_property
    def lasts(self) -> Array:
        return np.append(self.firsts[1:], len(self.rows)) - 1

    @cached_property
    def discounts(self) -> Array:
        return self.span.gamma**self.steps

    def sums(self, values: Array) -> Array:
        """Each episode's discounted sum of the `values` at `rows`."""
        return np.add.reduceat(self.discounts * values, self.firsts)

    @cached_property
    def _tails(self) -> tuple[Array, float]:
        """The discounted steps that would follow each last row, as seen from it, and their mean reward."""
        log, span, lengths = self.log, self.span, self.steps[self.lasts] + 1
        cut = ~log.terminated[self.rows[self.lasts]]
        late = self.rows[self.steps >= np.floor((1 - _LATE) * np.median(lengths[cut]))] if cut.any() else [0]
        going = span.gamma * (1 - log.terminated[late].mean())
        left = np.inf if span.steps is None else span.steps - lengths
        steps = left if going == 1 else (1 - going**left) / (1 - going)
        return span.gamma * cut * steps, float(log.rewards[late].mean())

    @cached_property
    def missing(self) -> Array:
        """Each episode's discounted steps that the log lacks, since it was cut."""
        return self.discounts[self.lasts] * self._tails[0]

    def missing_share(self, weights: Array | float = 1.0) -> float:
        """The share of all discounted steps that are `missing`, with these weights for the episodes."""
        return float(
            (weights * self.missing).sum() / (weights * (self.missing + self.sums(np.ones(1)))).sum()
        )

    @cached_property
    def rewards(self) -> Array:
        """At `rows`. The last one of an episode that was cut also holds what would have followed."""
        rewards = self.log.rewards[self.rows]
        rewards[self.lasts] += np.multiply(*self._tails)
        return rewards

    @cached_property
    def returns(self) -> Array:
        return self.sums(self.rewards)
