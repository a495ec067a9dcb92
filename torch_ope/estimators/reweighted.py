"""The default estimator: linear FQI on logged and imagined rows, weighted towards the policy's occupancy.

Linear FQI is a contraction under that occupancy, and the fit itself estimates it. So the rows are fitted
once, reweighted, and fitted again.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch_ope.estimators.protocol import LinearFit, Problem
from torch_ope.linear.influence import Influence
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, StableFit, stable_fits
from torch_ope.rows.imagined import Imagined, ImaginedSums
from torch_ope.rows.passes import sample_pass, whole_pass
from torch_ope.rows.sums import Rows
from torch_ope.rows.weighting import Weighting

# The weights need only a rough occupancy, and a larger ridge keeps them smooth.
_FIRST_RIDGE = 1e-2


def reweighted_fqi(problem: Problem) -> list[LinearFit | None]:
    rows, span, policies = problem.rows, problem.quantity.span, len(problem.nu0)
    # Traces fit the average return of a row's neighbours, which misleads unless features tell them apart.
    first = [Weighting(k, span, problem.tuning, traced=rows.trained) for k in range(policies)]
    # In a table, a weight that depends only on the column would cancel.
    second = first if rows.tabular else list(_reweighted(problem, first))
    problem.advance(policies / 2)
    unweighted, *weighted = whole_pass(rows, second, lambda share: problem.advance(share * policies / 2))
    fits: list[LinearFit | None] = []
    for weighting, sums, nu0 in zip(second, weighted, problem.nu0, strict=True):
        possible = weighting.imagined.quantity if weighting.imagined else problem.quantity
        [fit] = stable_fits(
            weighting.mixed(sums.total), nu0[None], rows.basis.indicators, problem.ridge, possible
        )
        fits.append(LinearFit(fit, sums, unweighted, weighting) if fit else None)
    return fits


def _reweighted(problem: Problem, first: list[Weighting]) -> Iterator[Weighting]:
    for weighting, moments in zip(first, sample_pass(problem.rows, first), strict=True):
        weighting = replace(weighting, first=moments)
        if imagined := problem.imagined[weighting.policy]:
            weighting = _with_imagined(problem, weighting, imagined)
        yield _towards_occupancy(problem, weighting)


def _first_fit(problem: Problem, weighting: Weighting) -> StableFit | None:
    """On the first pass's sums. One that only overshoots the possible values can still guide the second."""
    assert weighting.first is not None
    moments: Moments = weighting.mixed(weighting.first)
    given = moments, problem.nu0[weighting.policy, None], problem.rows.basis.indicators, _FIRST_RIDGE
    unlimited = Quantity(weighting.span, -math.inf, math.inf)
    return stable_fits(*given, problem.quantity)[0] or stable_fits(*given, unlimited)[0]


def _on_time(problem: Problem, weighting: Weighting, imagined: Imagined, rows: Rows) -> ImaginedSums:
    """Its imagined sums, with the constant added to each reward that makes their fit give their own return.

    That holds by itself for a discounted sum. But M̂ keeps time only roughly, which a horizon shows.
    """
    sums, span = weighting.imagined, weighting.span
    assert sums is not None
    if (found := _first_fit(problem, replace(weighting, share=problem.tuning.largest_share))) is None:
        return sums
    visits = found.fit.occupancy(problem.nu0[weighting.policy], horizon=span.steps, gamma=span.gamma)
    steps = visits[: problem.rows.basis.indicators].sum().clamp(min=1)
    reward = sums.moments.reward + imagined.shortfall(rows, found.fit, span) / steps * sums.moments.features
    return sums._replace(moments=replace(sums.moments, reward=reward))


def _with_imagined(problem: Problem, weighting: Weighting, imagined: Imagined) -> Weighting:
    """Imagined rows get the weight that the model earns, and of the rest, what the log has no rows for."""
    policy, span, rows = weighting.policy, weighting.span, imagined.rows(problem.rows.basis)
    sums = ImaginedSums(rows.moments(), problem.quantity.including(rows.reward))
    if span.steps:
        sums = _on_time(problem, replace(weighting, imagined=sums), imagined, rows)
    if (found := _first_fit(problem, replace(weighting, imagined=sums, share=1 / 2))) is None:
        return replace(weighting, imagined=sums, share=problem.tuning.largest_share)
    q_weights = found.fit.q_weights(gamma=span.matching_gamma)
    # Features that were not fitted to the task err widely on the log's rows, and little on the policy's own.
    trust = imagined.model_trust(problem.rows, policy, q_weights) if problem.rows.trained else 1.0
    # The model knows no propensities, so it keeps any bias that they correct.
    trust *= problem.rows.log.propensities is None
    share = min(trust + (1 - trust) * imagined.coverage.unseen_steps, problem.tuning.largest_share)
    weighting = replace(weighting, imagined=sums, share=share)

    fit = (_first_fit(problem, weighting) or found).fit
    influences = share * rows.influences(Influence.of(fit, problem.nu0[policy], span))
    each = imagined.rollouts.episodes.bincount(influences)
    variance = (len(each) * each.var()).item()
    return replace(weighting, imagined=sums._replace(variance=variance))


def _towards_occupancy(problem: Problem, weighting: Weighting) -> Weighting:
    """If the first fit diverges, the first weights stand."""
    if (found := _first_fit(problem, weighting)) is None:
        return weighting
    fit, span = found.fit, weighting.span
    occupancy = fit.occupancy(problem.nu0[weighting.policy], horizon=span.steps, gamma=span.gamma)
    ratio = fit.covariance.apply(occupancy)
    mean = ratio @ fit.moments.features
    return replace(weighting, ratio=(ratio / mean).float()) if mean > 0 else weighting
