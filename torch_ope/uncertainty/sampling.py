"""An estimate's error as a sum of independent terms. Policies that share a term err together."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torch_ope.rows.sums import MOST_CLUSTERS
from torch_ope.uncertainty.bootstrap import GROUPS, resampled
from torch_ope.uncertainty.fit_statistics import FitStatistics

# Policies whose choices differ by much less than this share the errors that are otherwise each one's own.
_ALIKE = 0.05
# Measured errors under this share of what an unseen outcome could cost say that the log showed no risk at
# all.
_NEGLIGIBLE = 0.15


class Error(NamedTuple):
    """`shared` terms stand in the same order for every policy. `own` is the variance of the rest.

    Policies with the same `signature` act alike.
    """

    shared: Tensor
    own: float
    signature: Tensor = torch.zeros(0)

    @property
    def variance(self) -> float:
        return self.shared.square().sum().item() + self.own

    def plus(self, other: Error) -> Error:
        return Error(torch.cat([self.shared, other.shared]), self.own + other.own)


def joint_covariance(errors: list[Error]) -> Tensor:
    terms = pad_sequence([error.shared.cpu() for error in errors], batch_first=True)
    signatures = torch.stack([error.signature for error in errors])
    alike = (-((signatures - signatures[:, None]) / _ALIKE).square().sum(-1) / 2).exp()
    own = terms.new_tensor([error.own for error in errors]).sqrt()
    return terms @ terms.T + own[:, None] * alike * own


def shared_covariance(one: Error, other: Error) -> float:
    """From their `shared` terms alone."""
    count = min(len(one.shared), len(other.shared))
    return (one.shared[:count].cpu() @ other.shared[:count].cpu()).item()


def _unbiased(terms: Tensor) -> Tensor:
    """Independent terms, centred and scaled so that their squares sum to the variance of their sum."""
    return (terms - terms.mean()) * math.sqrt(len(terms) / max(len(terms) - 1, 1))


def mean_terms(values: Tensor, among: Tensor) -> Tensor:
    """Each cluster's term in the error of a mean of `values`, one an episode, over those in `among`."""
    terms = torch.zeros_like(values).masked_scatter_(among, _unbiased(values[among]) / among.sum())
    return (torch.arange(len(values), device=values.device) % MOST_CLUSTERS).bincount(terms)


def small_sample_factor(terms: Tensor, most: int, delta: float) -> float:
    """Student's quantile over the normal one. A few large terms leave few degrees of freedom."""
    shares = (terms.square() / terms.square().sum()).nan_to_num()
    # For n normal terms, the squared shares sum to about 3 / (n + 2).
    degrees = max(min((3 / shares.square().sum()).item() - 2, most - 1), 2)
    return float(stdtrit(degrees, delta / 2)) / NormalDist().inv_cdf(delta / 2)


def sampling_error(statistics: FitStatistics, delta: float, bootstrap: int) -> Error:
    """The noise in the log's rows, its start states and the imagined rollouts."""
    rows, values, imagined = (
        statistics.problem.rows,
        statistics.start_values,
        statistics.fitted.weighting.imagined,
    )
    influences = _unbiased(statistics.influences) * statistics.fitted.scale
    among = statistics.problem.among
    starts = mean_terms(values, torch.ones_like(values).bool() if among is None else rows.tensor(among))
    paired = rows.log.clusters is rows.log.episodes and rows.log.start_observations is None
    terms = influences + starts if paired else torch.cat([influences, starts])
    factor = small_sample_factor(
        terms, min(len(terms), GROUPS, bootstrap) if bootstrap else len(terms), delta
    )
    if bootstrap:
        terms = resampled(statistics, bootstrap, starts if paired else None)
        terms = terms if paired else torch.cat([terms, starts])
    own = imagined.variance if imagined else 0.0
    if rows.tabular:
        # A pair's own fit absorbs 1/n of the noise in its n rows, and so all of it where n is 1.
        hidden = (statistics.visits / statistics.counts)[statistics.counts > 0].square().sum()
        own += (hidden * statistics.residuals.square().mean()).item()
    return Error(factor * terms, own)


def hidden_risk(statistics: FitStatistics, error: Error, delta: float) -> tuple[Error, float]:
    """The error, raised if need be to allow for an outcome that the log is too small to show.

    N rows can all miss what happens ln(1/δ) / N of the time, and it may cost the whole value. Also returns
    its chance in an episode where the log shows next to no other error, and otherwise 0.
    """
    quantity, rows = statistics.problem.quantity, len(statistics.problem.rows.log)
    risk = min(statistics.steps * math.log(1 / delta) / rows, 1.0)
    stake = max(abs(statistics.fitted.found.value), (quantity.highest_reward - quantity.lowest_reward) / 2)
    least = (risk * stake / NormalDist().inv_cdf(delta / 2)) ** 2
    raised = error._replace(own=error.own + max(least - error.variance, 0.0))
    return raised, risk if error.variance <= _NEGLIGIBLE**2 * least else 0.0
