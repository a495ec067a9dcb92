"""Fitting at the smallest ridge at which the estimate does not diverge."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.ridge import RidgeEmbedding

# At a ridge as large as the features' variance, little but the log's average is left of the fit.
_LARGEST_RIDGE = 1.0
# A policy that earns the most possible is estimated a little above that about half the time.
# The slack is a share of the limit crossed: a share of the whole range could exceed the policies' values.
_LIMIT_SLACK = 0.02
_SLACK_AT_ZERO = 1e-4


@dataclass(frozen=True)
class Quantity:
    """The sum of rewards to estimate, and the range of one reward, which includes the 0 after termination.

    If `paid_once`, rewards come only as an episode ends, so that a return is at most one of them.
    """

    span: Horizon
    lowest_reward: float
    highest_reward: float
    paid_once: bool = False

    @classmethod
    def of(cls, span: Horizon, rewards: Tensor) -> Quantity:
        return cls(span, min(rewards.min().item(), 0.0), max(rewards.max().item(), 0.0))

    def including(self, rewards: Tensor) -> Quantity:
        """The same, with a range that also holds these rewards."""
        return Quantity.of(
            self.span, torch.cat([rewards, rewards.new_tensor([self.lowest_reward, self.highest_reward])])
        )

    @property
    def range(self) -> tuple[float, float]:
        return self._over(1.0 if self.paid_once else self.span.length)

    def _over(self, steps: float) -> tuple[float, float]:
        return self.lowest_reward * steps, self.highest_reward * steps

    def clip(self, value: float) -> float:
        return min(max(value, self.range[0]), self.range[1])

    def values(self, fit: RidgeFit, nu0: Tensor) -> list[float | None]:
        """Each policy's value, or None where its powers of M̂ grow or its value is impossible."""
        values = fit.value(nu0, horizon=self.span.steps, gamma=self.span.gamma)
        low, high = self._over(self.span.length)
        slack = _SLACK_AT_ZERO * (high - low)
        possible = (values >= (1 + _LIMIT_SLACK) * low - slack) & (
            values <= (1 + _LIMIT_SLACK) * high + slack
        )
        # The true M never grows. Allow M̂ to grow by less than a factor of e over the horizon's length.
        sound = possible & fit.radius_below(math.exp(1 / self.span.length))
        return [value if ok else None for value, ok in zip(values.tolist(), sound.tolist(), strict=True)]


@dataclass(frozen=True, eq=False)
class StableFit:
    """One policy's fit and value, with the relative ridge that they needed."""

    fit: RidgeFit
    value: float
    ridge: float


def relative_fit(moments: Moments, indicators: int, ridge: float) -> RidgeFit:
    """The fit at a ridge that is relative to the features' mean variance.

    The logged `indicators` are not penalised: they hold the constant, and shrinking it would leak value at
    every step.
    """
    squares = moments.gram.detach().diagonal()
    free = (torch.arange(len(squares), device=squares.device) < indicators) & (squares > 0)
    variance = moments.variance[indicators:].mean().nan_to_num()
    penalty = ridge * moments.weight * torch.where(variance > 0, variance, 1.0)
    # No ridge is of use below the rounding error of its own feature's products.
    return RidgeEmbedding(~free * penalty.maximum(16 * moments.precision * squares)).solve(moments)


def stable_fits(
    moments: Moments, nu0: Tensor, indicators: int, ridge: float, quantity: Quantity
) -> list[StableFit | None]:
    """Fit K policies, raising the relative ridge tenfold for those that diverge. None where none helps."""
    fits: list[StableFit | None] = [None] * len(nu0)
    waiting = list(range(len(nu0)))
    while waiting:
        fit = relative_fit(moments[waiting], indicators, ridge)
        values = quantity.values(fit, nu0[waiting])
        for place, (policy, value) in enumerate(zip(waiting, values, strict=True)):
            if value is not None:
                fits[policy] = StableFit(fit[place], value, ridge)
        ridge = float(f"{10 * ridge:.12g}")
        waiting = [policy for policy in waiting if fits[policy] is None and ridge <= _LARGEST_RIDGE]
    return fits
