"""The paper's rates with Σ̂ and ν̂ plugged in, read as how much data an error needs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ope.linear.bounds import check_delta
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon

# The error goes as one over the root of the log's worth, N / (1 + χ²). That is the least Σ f² over functions
# of mean 1 under the policy, so each of the policy's own transitions adds at least 1 to it.
MORE_TO_HALVE = 3


@dataclass(frozen=True, eq=False)
class Rates:
    """Leading terms of the error at N = `rows`, for rewards in [0, 1], each [] or [K].

    `upper` is Theorem 2's (10) or Theorem 5's (25), and `lower` is Theorem 3's (18) or Theorem 5's (26).
    `improved` is (11), and `tabular` is Corollary 1's (12), which only an undiscounted horizon has.
    """

    upper: Tensor
    improved: Tensor
    tabular: Tensor | None
    lower: Tensor
    chi2: Tensor
    rows: int

    def transitions_for(self, error: float | Tensor) -> tuple[Tensor, Tensor]:
        """The sizes of such a log that are necessary in the worst case, and sufficient, for `error`."""
        return self.rows * (self.lower / error) ** 2, self.rows * (self.upper / error) ** 2

    def transitions_to_halve(self, *, on_policy: bool = False) -> Tensor:
        """How many more transitions halve the error: ones like the log's, or the policy's own."""
        worth = self.rows / (1 + self.chi2) if on_policy else torch.full_like(self.chi2, self.rows)
        return MORE_TO_HALVE * worth


def error_rates(
    fit: RidgeFit,
    nu0: Tensor,
    *,
    horizon: int | None = None,
    gamma: float | None = None,
    delta: float = 0.05,
    mixing: float = 0.5,
) -> Rates:
    """The rates of an unweighted fit. Since Σ ≈ Σ̂/N, each ‖ν‖/√N in Σ⁻¹ is ‖ν̂‖ in Σ̂⁻¹.

    `mixing` is Theorem 3's c: the least chance to step to a high-value state, or to a low-value one.
    """
    check_delta(delta)
    if fit.moments.weighted or not 0 < mixing <= 0.5:
        raise ValueError("The rates need unweighted rows, and a mixing above 0 and at most 0.5.")
    span, rows, norm = Horizon.of(horizon, gamma), fit.moments.rows, fit.covariance.norm
    visits, stakes = fit.staked_visits(nu0, span)
    chi2 = fit.chi2(nu0, horizon=horizon, gamma=gamma)
    confidence = math.sqrt(math.log(12 / delta) / 2)
    # The lower bound perturbs transitions alone, so a step's own reward is not at stake.
    later = stakes - (1 if horizon is None else span.discounts(stakes.device))
    tabular = None
    if horizon is not None and span.gamma == 1:
        tabular = 3 * max(horizon - 1, 1) ** 2 * ((1 + chi2) / rows).sqrt() * confidence
    return Rates(
        upper=norm(visits) @ stakes * confidence,
        improved=norm(stakes @ visits) * confidence,
        tabular=tabular,
        lower=norm(later @ visits) * math.sqrt(mixing) / 24,
        chi2=chi2,
        rows=rows,
    )
