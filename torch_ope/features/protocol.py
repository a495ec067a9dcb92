"""What users supply as features, and what the estimator is given."""

from typing import Any, Protocol

from torch import Tensor

from torch_ope.observations import Observations


class FeatureMap(Protocol):
    """A network from a batch of raw observations and actions to features [N, d].

    Discrete observations and actions are int64 [N]; others are floats [N, *shape] in the environment's units.
    """

    def __call__(self, observations: Any, actions: Tensor, /) -> Tensor: ...


class StateFeatureMap(Protocol):
    """A network from observations alone to features [N, d], which are then lifted to states and actions."""

    def __call__(self, observations: Any, /) -> Tensor: ...


class Basis(Protocol):
    """The φ that the ridge layer sees: `dim` columns.

    The first `indicators` columns mark disjoint cases, such as each discrete action, and sum to 1. They hold
    the constant that the method needs, and one that the log never sets marks a case that it says nothing of.
    """

    dim: int
    indicators: int

    def logged(self, observations: Observations, actions: Tensor) -> Tensor:
        """φ(s, a), [N, dim]."""

    def expected(self, observations: Observations, choices: list[Tensor]) -> Tensor:
        """The mean of φ(s, a) under each of K policies' choices, [K, N, dim].

        A choice is probabilities [N, A] for discrete actions, or equally likely draws [m, N, *shape].
        """
