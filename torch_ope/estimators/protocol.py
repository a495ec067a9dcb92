"""What an estimator is given, and what it returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, StableFit
from torch_ope.observations import Array
from torch_ope.progress import Advance
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.imagined import Imagined
from torch_ope.rows.sums import LogSums, Rows
from torch_ope.rows.weighting import Weighting
from torch_ope.tuning import Tuning


@dataclass(frozen=True, eq=False)
class Problem:
    """K policies to value from one log: its `rows` of features, and their mean start features `nu0` [K, d].

    `imagined` holds each policy's rollouts in the transition model, or None. `quantity` is the sum of rewards
    that is wanted, and `ridge` is relative to the features' variance. `advance` is told of policies done.
    `among` flags the start states that `nu0` is the mean over, where that is not all of them.
    """

    rows: FeatureRows
    nu0: Tensor
    imagined: Sequence[Imagined | None]
    quantity: Quantity
    ridge: float
    tuning: Tuning
    advance: Advance
    among: Array | None = None

    def batches(self, policy: int) -> Iterator[Rows]:
        """The whole log's φ, φ′ and rewards for one policy, a batch at a time."""
        return (chunk.plain(policy) for chunk in self.rows.every_chunk())


class LinearFit(NamedTuple):
    """A value that came out of the ridge layer, and so can be given an interval, a bound and a verdict.

    `sums` are the log's as they entered the fit, under the `weighting`. `unweighted` are all K policies'.
    """

    found: StableFit
    sums: LogSums
    unweighted: LogSums
    weighting: Weighting

    @property
    def scale(self) -> float:
        """What the weights in `sums` were multiplied by."""
        return (self.found.fit.moments.weight * (1 - self.weighting.share) / self.sums.total.weight).item()

    def mixed(self, logged: Moments) -> Moments:
        """Other moments of the log, with this fit's imagined rows."""
        return self.weighting.mixed(logged)


class PointEstimate(NamedTuple):
    """A value that was found in any other way, with its standard error."""

    value: float
    stderr: float


class Estimator(Protocol):
    def __call__(self, problem: Problem, /) -> Sequence[LinearFit | PointEstimate | None]:
        """Each policy's estimate, or None where it diverges."""
        ...
