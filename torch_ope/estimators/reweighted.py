"""The default estimator: linear FQI on rows weighted towards each policy's own occupancy.

Linear FQI is a contraction under that occupancy, and the fit itself estimates it. So the log is fitted once,
reweighted, and fitted again. Imagined rows join both the estimate of the occupancy and the second fit.
"""

import math
from contextlib import suppress
from functools import partial

from torch import Tensor

from torch_ope.dynamics.model import TransitionModel
from torch_ope.dynamics.rollouts import Imagined, imagine, model_share
from torch_ope.errors import InputError
from torch_ope.linear.influence import Influence
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, StableFit, stable_fits
from torch_ope.linear.selection import held_out_ridge
from torch_ope.modules import seeded
from torch_ope.progress import Advance
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.passes import sample_pass
from torch_ope.rows.sums import Estimator, Gathered
from torch_ope.rows.weighting import Fitted, Weighting

# The weights need only a rough occupancy, and a larger ridge keeps them smooth.
_FIRST_RIDGE = 1e-2
# Rollouts are not worth their time below the first share, and the log always keeps a say.
_LEAST_SHARE, _LARGEST_SHARE = 0.02, 0.98


def _imagined(
    found: StableFit, weighting: Weighting, rows: FeatureRows, model: TransitionModel, count: int
) -> Imagined | None:
    """Imagined rows, if the model earns enough weight, which the weighting then records."""
    span, policy = weighting.span, weighting.policy
    q_weights = found.fit.q_weights(gamma=span.matching_gamma)
    # A policy that ran on the whole log may still fail on a state that the model made up.
    with seeded(rows.choices.seed, rows.device), suppress(InputError):
        share, errors = model_share(rows, model, policy, q_weights, span.matching_gamma)
        if (share := min(share, _LARGEST_SHARE)) >= _LEAST_SHARE:
            imagined = imagine(rows, model, rows.targets[policy], span, count, share)
            weighting.share, weighting.model_errors, weighting.novelty = share, errors, imagined.novelty
            return imagined
    return None


def _plan(
    weighting: Weighting,
    moments: Moments,
    nu0: Tensor,
    rows: FeatureRows,
    model: TransitionModel | None,
    estimator: Estimator,
) -> None:
    """Set the weighting from its first pass's `moments`. If they diverge, the first weights stand."""
    span = weighting.span

    def first_fit() -> StableFit | None:
        mixed = weighting.mixed(moments)
        fit = partial(stable_fits, mixed, nu0[None], rows.basis.indicators, _FIRST_RIDGE)
        # A fit that only overshoots the possible values can still guide the one that is reported.
        return fit(estimator.quantity)[0] or fit(Quantity(span, -math.inf, math.inf))[0]

    found = first_fit()
    judged = len(rows.neighbours.judged)
    if (
        found
        and model
        and judged
        and (earned := _imagined(found, weighting, rows, model, estimator.imagined_rows))
    ):
        imagined, rollouts, _ = earned
        weighting.imagined = imagined.moments()
        if found := first_fit():
            each = rollouts.bincount(imagined.influences(Influence.of(found.fit, nu0, span)))
            weighting.imagined_variance = (len(each) * each.var()).item()
    if found:
        fit = found.fit
        ratio = fit.covariance.apply(fit.occupancy(nu0, horizon=span.steps, gamma=span.gamma))
        mean = ratio @ fit.moments.features
        weighting.ratio = (ratio / mean).float() if mean > 0 else None


def planned(
    rows: FeatureRows, nu0: Tensor, model: TransitionModel | None, estimator: Estimator, advance: Advance
) -> list[Weighting]:
    """Each policy's weighting, from a first fit to the sample."""
    # Traces fit the average return of a row's neighbours, which misleads unless features tell them apart.
    weightings = [Weighting(k, estimator.quantity.span, traced=rows.trained) for k in range(len(nu0))]
    for weighting, moments in zip(weightings, sample_pass(rows, weightings), strict=True):
        weighting.first = moments
        _plan(weighting, moments, nu0[weighting.policy], rows, model, estimator)
        advance(1 / 2)
    return weightings


def reweighted_fit(
    weighting: Weighting, sums: Gathered, nu0: Tensor, indicators: int, estimator: Estimator
) -> Fitted | None:
    """None if it diverges."""
    gamma = weighting.span.matching_gamma
    ridge = estimator.ridge or held_out_ridge(
        weighting.mixed(sums.seen)[0], sums.held_out and sums.held_out[0], indicators, gamma
    )
    [fit] = stable_fits(weighting.mixed(sums.total), nu0[None], indicators, ridge, estimator.quantity)
    return Fitted(fit, ridge, sums, weighting) if fit else None
