"""Both bounds in the rewards' own units, with the scaling, ω and λ that the theorems leave to their user."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from torch_ope.linear.bounds import check_bellman_error, check_delta, omega_bound
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity
from torch_ope.linear.ridge import RidgeEmbedding

RIDGES = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)


@dataclass(frozen=True)
class Certificate:
    """The paper's estimator at λ = `ridge`, and the half-widths of the two bounds around it."""

    center: float
    paper: float
    tight: float
    ridge: float


def certificates(
    moments: Moments,
    nu0: Tensor,
    quantity: Quantity,
    delta: float,
    *,
    longest: float,
    ridges: tuple[float, ...] = RIDGES,
    omega: float | None = None,
    narrowest: Literal["tight", "paper"] = "tight",
    bellman_error: float = 0.0,
) -> list[Certificate | None]:
    """For each of K policies, at the narrowest of `ridges` at which it does not diverge, if there is one.

    `longest` is the largest ‖φ‖, and `omega` is for the unscaled φ. The proofs use only the range of the
    rewards, so the half-widths scale with it and rewards need no shift.
    """
    # The scale is chosen from the data too. These shares of δ sum to less than 1 over all exponents.
    exponent = math.ceil(math.log2(longest)) if longest else 0
    delta /= len(ridges) * 2 * (abs(exponent) + 1) * (abs(exponent) + 2)
    moments, nu0 = replace(moments.scaled(0.5**exponent), extremes=None), nu0.double() * 0.5**exponent
    limit = omega_bound(moments, nu0) if omega is None else omega * 2.0**exponent
    span, unit = quantity.span, quantity.highest_reward - quantity.lowest_reward

    @cache
    def fit(ridge: float) -> RidgeFit:
        return RidgeEmbedding(ridge).solve(moments)

    @cache
    def widths(kind: str, ridge: float) -> list[float]:
        tight = partial(fit(ridge).bound, bellman_error=bellman_error / (unit or 1.0))
        bound: Callable[..., Tensor] = tight if kind == "tight" else fit(ridge).paper_bound
        return (unit * bound(nu0, horizon=span.steps, gamma=span.gamma, delta=delta, omega=limit)).tolist()

    @cache
    def centers(ridge: float) -> list[float | None]:
        return quantity.values(fit(ridge), nu0)

    def best(policy: int) -> Certificate | None:
        found = [(widths(narrowest, ridge)[policy], ridge) for ridge in ridges]
        for _, ridge in sorted(pair for pair in found if math.isfinite(pair[0])):
            if (center := centers(ridge)[policy]) is not None:
                paper, tight = (widths(kind, ridge)[policy] for kind in ("paper", "tight"))
                return Certificate(center, paper, tight, ridge)
        return None

    return [best(policy) for policy in range(len(nu0))]


@torch.no_grad()
def certify(
    phi: Tensor,
    next_phi: Tensor,
    reward: Tensor,
    nu0: Tensor,
    *,
    horizon: int | None = None,
    gamma: float | None = None,
    delta: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    ridge: float | None = None,
    narrowest: Literal["tight", "paper"] = "tight",
    bellman_error: float = 0.0,
) -> list[Certificate | None]:
    """One certificate for each policy, from features and rewards in any units. None if its fit diverges.

    Shapes are those of `RidgeEmbedding`. `reward_range` is by default that of `reward`. With no `ridge`, λ is
    chosen for the `narrowest` of the two bounds, and the choice is paid for in δ. A `bellman_error`, in the
    rewards' units, widens the tight bound to hold for features that are complete only to within that.
    """
    check_delta(delta)
    check_bellman_error(bellman_error)
    if narrowest not in ("tight", "paper"):
        raise ValueError(f"narrowest must be 'tight' or 'paper', not {narrowest!r}.")
    moments = Moments.of(phi, next_phi[None] if next_phi.ndim == 2 else next_phi, reward)
    RidgeEmbedding().solve(moments).nu(nu0, horizon=1)  # Names any misuse.
    limits = reward if reward_range is None else torch.tensor(reward_range, dtype=reward.dtype)
    if reward.min() < limits.min() or reward.max() > limits.max():
        raise ValueError(f"Some rewards lie outside reward_range, {reward_range}.")
    return certificates(
        moments,
        nu0.expand(len(moments.cross), -1),
        Quantity.of(Horizon.of(horizon, gamma), limits),
        delta,
        longest=phi.to_dense().double().norm(dim=-1).max().item(),
        ridges=RIDGES if ridge is None else (ridge,),
        narrowest=narrowest,
        bellman_error=bellman_error,
    )
