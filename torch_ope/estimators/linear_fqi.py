"""The paper's own estimator: linear fitted Q-iteration on the log's rows as they are."""

from torch_ope.estimators.protocol import LinearFit, Problem
from torch_ope.linear.repair import stable_fits
from torch_ope.rows.passes import whole_pass
from torch_ope.rows.weighting import Weighting


def linear_fqi(problem: Problem) -> list[LinearFit | None]:
    """Equation (8) and Algorithm 2, with one factorisation for all the policies."""
    rows, quantity = problem.rows, problem.quantity
    [sums] = whole_pass(rows, [], lambda share: problem.advance(share * len(problem.nu0)))
    fits = stable_fits(sums.total, problem.nu0, rows.basis.indicators, problem.ridge, quantity)
    return [
        LinearFit(fit, sums.of(k), sums, Weighting(k, quantity.span, problem.tuning, uniform=True))
        if fit
        else None
        for k, fit in enumerate(fits)
    ]
