"""Alternative fits to the same rows. They would all agree if the features were Bellman-complete."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torch_ope.estimators.protocol import LinearFit, Problem
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, stable_fits
from torch_ope.rows.passes import sample_pass
from torch_ope.uncertainty.fit_statistics import FitStatistics

ALTERNATIVES = ("even features", "odd features", "log alone", "model alone", "first weights", "traced")
# These see only a large log's sample.
ON_SAMPLE = ALTERNATIVES[-2:]


def retraced_moments(problem: Problem, fits: dict[int, LinearFit]) -> dict[int, Moments]:
    """The sample's moments with traces where a fit has none, and without where it has.

    Imagined rows make this alternative needless. Traces need a discount, so it takes the matching one.
    """
    rows, span = problem.rows, problem.quantity.span
    if rows.tabular or not len(rows.neighbours.validation):
        return {}
    others = [
        replace(own, span=Horizon(None, span.matching_gamma), traced=not (own.traced and span.steps is None))
        for own in (fit.weighting for fit in fits.values())
        if not own.imagined
    ]
    return {other.policy: sums for other, sums in zip(others, sample_pass(rows, others), strict=True)}


def alternative_gaps(statistics: FitStatistics, retraced: Moments | None) -> dict[str, float]:
    """How far each alternative's value is from the estimate, unless it diverges."""
    rows, nu0, quantity = statistics.problem.rows, statistics.nu0, statistics.problem.quantity
    indicators, (found, sums, _, weighting) = rows.basis.indicators, statistics.fitted

    def valued(moments: Moments, start: Tensor = nu0, as_what: Quantity = quantity) -> float:
        [other] = stable_fits(moments, start[None], indicators, found.ridge, as_what)
        return as_what.clip(other.value) if other else math.nan

    def on_sample(as_what: Quantity, whole: float) -> float:
        """An alternative that saw only the sample is set against the estimator on those same rows."""
        value = valued(weighting.mixed(sums.parts[0]), nu0, as_what) if sums.parts else math.nan
        return as_what.clip(whole) if math.isnan(value) else value

    value, gaps = quantity.clip(found.value), {}
    if weighting.first:
        gaps["first weights"] = valued(weighting.mixed(weighting.first)) - on_sample(quantity, value)
    if weighting.imagined:
        gaps["log alone"] = valued(sums.total) - value
        # A trace of the log keeps its indicators free of the ridge.
        gaps["model alone"] = valued(weighting.imagined.moments + sums.total.with_weight(1e-3)) - value
    if rows.trained:
        # Trained features are redundant, so half of them should do nearly as well.
        columns = torch.arange(len(nu0), device=nu0.device)
        for parity, name in enumerate(ALTERNATIVES[:2]):
            kept = columns[(columns < indicators) | (columns % 2 == parity)]
            gaps[name] = valued(weighting.mixed(sums.total).columns(kept), nu0[kept]) - value
    if retraced:
        discounted = replace(quantity, span=Horizon(None, quantity.span.matching_gamma))
        whole = (nu0 @ statistics.q_weights).item()
        gaps["traced"] = valued(retraced, nu0, discounted) - on_sample(discounted, whole)
    return {name: size for name, size in gaps.items() if not math.isnan(size)}
