"""The φ that the ridge layer sees."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ope.linear.traces import Links
from torch_ope.observations import Array, Observations, each, parts

# More would overflow a CPU's cache.
_ROWS_A_CALL = 4096
_FEW_ACTIONS = 8


class Steps(NamedTuple):
    """n rows of a log. `observations` are their n successors, then the states that succeed none of them.

    `own` [n] is the place there of each row's own state. `choices` are the policies' at the successors.
    Any states that no row owns or leads to are padding.
    """

    observations: Observations
    own: Tensor
    actions: Tensor
    choices: list[Tensor]
    links: Links


class Expected(NamedTuple):
    """`of(k)` is policy k's mean features [N, d], in a tensor that may be changed. It keeps `held` alive.

    `only(places)` is the same for some of the rows, at no cost for the others.
    """

    of: Callable[[int], Tensor]
    only: Callable[[Tensor], Expected]
    held: list[Tensor]


Filled = Callable[[Tensor | None], Tensor]
"""From places among a `Steps`' rows, or None for all, to their `filled` φ."""


def _at(values: Tensor, places: Tensor | None) -> Tensor:
    return values if places is None else values.index_select(0, places)


def _kept(mean: Tensor, places: Tensor | None = None) -> Expected:
    """From every policy's mean features [K, N, d]."""

    def of(policy: int) -> Tensor:
        return mean[policy].clone() if places is None else _at(mean[policy], places)

    return Expected(of, lambda some: _kept(mean, some if places is None else places[some]), [mean])


class Basis:
    """`dim` columns. The first `indicators` mark disjoint cases, such as each discrete action, and sum to 1.

    They hold the constant that the method needs, and one that the log never sets marks a case that it says
    nothing of. A choice is probabilities [N, A] for discrete actions, or equally likely draws [m, N, *shape].
    """

    dim: int
    indicators: int
    # Whether `mean` is cheap once the states are encoded, so that it need not be kept for each policy.
    compact = False
    # Whether it was fitted to the log's training rows.
    trained = False
    # The axis of a choice that runs over the rows.
    rows_axis = 0
    # A weight for each row of the log, if φ leaves it to the weights to say which action is taken.
    row_weights: Array | None = None

    def encoded(self, observations: Observations) -> Observations:
        """The part of the work that every action shares."""
        return observations

    def at(self, states: Observations, actions: Tensor) -> Tensor:
        """φ [N, dim], from encoded observations."""
        raise NotImplementedError

    def mean(self, states: Observations, choices: list[Tensor]) -> Tensor:
        """The mean of φ under each of K choices, [K, N, dim], from encoded observations."""
        given = parts(states)[0]
        mean = torch.zeros(len(choices), len(given), self.dim, device=given.device)
        for policy, draws in enumerate(choices):
            for some in draws.split(max(_ROWS_A_CALL // len(given), 1)):
                repeated = each(lambda part: torch.cat([part] * len(some)), states)  # noqa: B023
                phi = self.at(repeated, some.flatten(0, 1)).unflatten(0, (len(some), -1))
                mean[policy].add_(phi.sum(0) if len(some) > 1 else phi[0], alpha=1 / len(draws))
        return mean

    def logged(self, observations: Observations, actions: Tensor) -> Tensor:
        return self.at(self.encoded(observations), actions)

    def expected(self, observations: Observations, choices: list[Tensor]) -> Tensor:
        return self.mean(self.encoded(observations), choices)

    def filled(self, states: Observations, actions: Tensor) -> Tensor:
        """φ without any blocks that belong to other actions."""
        return self.at(states, actions)

    def spread(self, filled: Tensor, actions: Tensor) -> Tensor:
        """Undo `filled`."""
        return filled

    def when_asked(self, states: Observations, choices: list[Tensor]) -> Expected:
        if not self.compact:
            return _kept(self.mean(states, choices))

        def only(places: Tensor) -> Expected:
            some = each(partial(_at, places=places), states)
            return self.when_asked(some, [c.index_select(self.rows_axis, places) for c in choices])

        return Expected(lambda k: self.mean(states, [choices[k]])[0], only, [*parts(states), *choices])

    def of_steps(self, steps: Steps) -> tuple[Filled, Expected]:
        """φ and the policies' φ′, with each state encoded once."""
        states = self.encoded(steps.observations)

        def filled(places: Tensor | None) -> Tensor:
            own = each(partial(_at, places=_at(steps.own, places)), states)
            return self.filled(own, _at(steps.actions, places))

        expected = self.when_asked(each(lambda part: part[: len(steps.own)], states), steps.choices)
        return filled if self.compact else partial(_at, filled(None)), expected


def _mixed(each_action: Iterable[Tensor], probabilities: Tensor) -> Tensor:
    """[..., N, d], from each action's features at N or more states, and probabilities [..., N, A]."""
    pairs = zip(each_action, probabilities[..., None].unbind(-2), strict=True)
    terms = ((phi[: probabilities.shape[-2]], share) for phi, share in pairs)
    mean = torch.mul(*next(terms))
    for phi, share in terms:
        mean.addcmul_(phi, share)
    return mean


def _tabled(table: Tensor, choices: list[Tensor]) -> Expected:
    """From each action's features [A, N, d]."""

    def only(places: Tensor) -> Expected:
        return _tabled(table.index_select(1, places), [c.index_select(0, places) for c in choices])

    return Expected(lambda k: _mixed(table, choices[k]), only, [table, *choices])


class JointBasis(Basis):
    """A network that sees the action, and so must run for each one where they are `discrete`."""

    discrete: bool

    @property
    def compact(self) -> bool:  # type: ignore[override]
        return self.discrete and self.indicators <= _FEW_ACTIONS

    def _each_action(self, states: Observations) -> Iterator[Tensor]:
        given = parts(states)[0]
        for action in range(self.indicators):
            yield self.at(states, torch.full((len(given),), action, device=given.device))

    def mean(self, states: Observations, choices: list[Tensor]) -> Tensor:
        if not self.discrete:
            return super().mean(states, choices)
        return _mixed(self._each_action(states), torch.stack(choices))

    def _from_table(self, states: Observations, choices: list[Tensor]) -> Expected:
        given = parts(states)[0]
        table = torch.empty(self.indicators, len(given), self.dim, dtype=torch.float32, device=given.device)
        size = _ROWS_A_CALL if given.is_cpu else len(given)
        for first in range(0, len(given), size):
            rows = slice(first, first + size)
            for action, phi in enumerate(self._each_action(each(itemgetter(rows), states))):
                table[action, rows] = phi
        return _tabled(table, choices)

    def when_asked(self, states: Observations, choices: list[Tensor]) -> Expected:
        return self._from_table(states, choices) if self.compact else super().when_asked(states, choices)

    def of_steps(self, steps: Steps) -> tuple[Filled, Expected]:
        """The logged action is one of those that the successor of the row before is run with."""
        if not self.compact:
            return super().of_steps(steps)
        expected = self._from_table(self.encoded(steps.observations), steps.choices)
        table = expected.held[0]
        logged = steps.actions * table.shape[1] + steps.own
        return lambda places: _at(table.flatten(0, 1), _at(logged, places)), expected
