"""One more pass over the sample, which gathers what each finished fit is judged on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import BLOCK_ROWS
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.influence import Influence
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import relative_fit
from torch_ope.rows.chunks import Chunk
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.passes import sample_pass
from torch_ope.rows.sums import Estimator
from torch_ope.rows.weighting import Fitted, Weighting


@dataclass(eq=False)
class Survey:
    """One policy's fit, its unweighted moments `logged`, and the values of the start states.

    Each indicator has its discounted `visits`, which make an episode's `steps`, and its logged `counts`. Each
    cluster has its `influences` on the value. At `neighbours.rows` it keeps the fit's `weights`, the
    occupancy's `ratios` to the log, and the values `q` and TD `residuals` of Q̂ = φᵀ`q_weights` at the
    matching discount. `retraced` are the sample's moments with traces if the fit has none, or without. `chi2`
    is against the unweighted rows.
    """

    rows: FeatureRows
    policy: int
    fitted: Fitted
    nu0: Tensor
    logged: Moments
    estimator: Estimator

    def __post_init__(self) -> None:
        fit, span = self.fitted.found.fit, self.estimator.quantity.span
        self._influence = Influence.of(fit, self.nu0, span)
        self._start_weights = fit.q_weights(horizon=span.steps, gamma=span.gamma)
        self.q_weights = fit.q_weights(gamma=span.matching_gamma) if span.steps else self._start_weights
        occupancy = fit.occupancy(self.nu0, horizon=span.steps, gamma=span.gamma)
        logged = fit
        if self.fitted.weighting:
            logged = relative_fit(self.logged[None][[]], self.rows.basis.indicators, self.fitted.found.ridge)
        self.chi2 = fit.chi2(self.nu0, horizon=span.steps, gamma=span.gamma, data=logged).item()
        ratio = logged.covariance.apply(occupancy)
        self._ratio = ratio * logged.moments.weight / (ratio @ logged.moments.features)
        self.visits = occupancy[: self.rows.basis.indicators]
        self.steps = self.visits.sum().clamp(1, span.length).item()
        self.counts = self.logged.gram.diagonal()[: len(self.visits)]
        self.unlogged_visits = self.visits[self.counts == 0].abs().sum().item()
        self.influences = torch.zeros_like(self.fitted.gathered.cluster_weights)
        # A group of episodes from beyond the sample is as independent a term as one episode.
        for place, group in enumerate(self.fitted.gathered.parts[1:]):
            self.influences[place] = self._influence.total(group)
        self.retraced: Moments | None = None
        self.q, self.residuals, self.weights, self.ratios = self.nu0.new_zeros(
            4, len(self.rows.neighbours.rows)
        )
        self.start_values = self.nu0.new_zeros(len(self.rows.log.starts))

    def add_rows(self, chunk: Chunk) -> None:
        rows, plain = self.rows, chunk.plain(self.policy)
        q, following = (x @ self.q_weights.to(x.dtype) for x in (plain.phi, plain.next_phi))
        entered = self.fitted.rows(plain, chunk)
        weights = torch.ones_like(chunk.reward) if entered.weights is None else entered.weights.double()
        self.influences.index_add_(0, chunk.clusters, entered.influences(self._influence))
        judged = rows.neighbours.rows
        places = np.isin(judged, chunk.rows, kind="table").nonzero()[0]
        index, kept = rows.tensor(chunk.rows.searchsorted(judged[places])), rows.tensor(places)
        residuals = chunk.reward + self.estimator.quantity.span.matching_gamma * following - q
        self.residuals[kept], self.weights[kept] = residuals[index], weights[index]
        self.q[kept] = q[index].double()
        self.ratios[kept] = (plain.phi @ self._ratio.to(plain.phi.dtype))[index].double()

    def add_starts(self, first: int, phi: Tensor) -> None:
        self.start_values[first : first + len(phi)] = phi.double() @ self._start_weights


def _retraced(survey: Survey) -> Weighting | None:
    """Imagined rows make this rival needless. Traces need a discount, so it takes the matching one."""
    rows, span, weighting = survey.rows, survey.estimator.quantity.span, survey.fitted.weighting
    if rows.tabular or not len(rows.neighbours.judged) or (weighting and weighting.imagined):
        return None
    was_traced = rows.trained and weighting is not None and span.steps is None
    ratio = weighting.ratio if weighting else None
    return Weighting(survey.policy, Horizon(None, span.matching_gamma), not was_traced, ratio)


def surveyed(
    rows: FeatureRows, fitted: dict[int, Fitted], nu0: Tensor, moments: Moments, estimator: Estimator
) -> dict[int, Survey]:
    surveys = {k: Survey(rows, k, each, nu0[k], moments[k], estimator) for k, each in fitted.items()}
    for chunk in rows.chunks(rows.sample if surveys else []):
        for survey in surveys.values():
            survey.add_rows(chunk)
    for block, found in enumerate(rows.starts()):
        for survey in surveys.values():
            survey.add_starts(block * BLOCK_ROWS, found.of(survey.policy))
    others = {k: other for k, survey in surveys.items() if (other := _retraced(survey))}
    for k, sums in zip(others, sample_pass(rows, list(others.values())), strict=True):
        surveys[k].retraced = sums
    return surveys
