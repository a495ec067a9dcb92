"""An estimate's error as a sum of independent terms. Policies that share a term err together."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor

from torch_ope.rows.sums import MOST_CLUSTERS
from torch_ope.uncertainty.bootstrap import GROUPS, resampled
from torch_ope.uncertainty.fit_statistics import Survey


class Error(NamedTuple):
    """`shared` terms stand in the same order for every policy. `own` is the variance of the rest."""

    shared: Tensor
    own: float

    @property
    def variance(self) -> float:
        return self.shared.square().sum().item() + self.own

    def plus(self, other: Error) -> Error:
        return Error(torch.cat([self.shared, other.shared]), self.own + other.own)


def joint_covariance(errors: list[Error]) -> Tensor:
    terms = torch.stack([error.shared for error in errors])
    return terms @ terms.T + terms.new_tensor([error.own for error in errors]).diag()


def _unbiased(terms: Tensor) -> Tensor:
    """Independent terms, centred and scaled so that their squares sum to the variance of their sum."""
    return (terms - terms.mean()) * math.sqrt(len(terms) / max(len(terms) - 1, 1))


def _small_sample_factor(terms: Tensor, most: int, delta: float) -> float:
    """Student's quantile over the normal one. A few large terms leave few degrees of freedom."""
    shares = (terms.square() / terms.square().sum()).nan_to_num()
    # For n normal terms, the squared shares sum to about 3 / (n + 2).
    degrees = max(min((3 / shares.square().sum()).item() - 2, most - 1), 2)
    return float(stdtrit(degrees, delta / 2)) / NormalDist().inv_cdf(delta / 2)


def sampling_error(survey: Survey) -> Error:
    """The noise in the log's rows, its start states and the imagined rollouts."""
    log, estimator, weighting = survey.rows.log, survey.estimator, survey.fitted.weighting
    values = survey.start_values
    turns = torch.arange(len(values), device=values.device) % MOST_CLUSTERS
    influences = _unbiased(survey.influences) * survey.fitted.scale
    starts = turns.bincount(_unbiased(values) / len(values))
    paired = log.clusters is log.episodes and log.start_observations is None
    terms = influences + starts if paired else torch.cat([influences, starts])
    most = min(len(terms), GROUPS, estimator.bootstrap) if estimator.bootstrap else len(terms)
    factor = _small_sample_factor(terms, most, estimator.delta)
    if estimator.bootstrap:
        terms = resampled(survey, starts) if paired else torch.cat([resampled(survey, None), starts])
    own = weighting.imagined_variance if weighting else 0.0
    if survey.rows.tabular:
        # A pair's own fit absorbs 1/n of the noise in its n rows, and so all of it where n is 1.
        hidden = (survey.visits / survey.counts)[survey.counts > 0].square().sum()
        own += (hidden * survey.residuals.square().mean()).item()
    return Error(factor * terms, own)
