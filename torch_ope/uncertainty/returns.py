"""What the logged returns show: the logging policy's own value, and the lower tail of a return."""

import math

import numpy as np
import torch

from torch_ope.estimators.episodes import Episodes
from torch_ope.linear.repair import Quantity
from torch_ope.observations import Array
from torch_ope.results import LOGGED, PolicyResult, Risk
from torch_ope.uncertainty.decisions import half_width
from torch_ope.uncertainty.sampling import Error, mean_terms, small_sample_factor

_LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
# Beyond these shares of steps that the log lacks, a mean is weak, and a tail is not given.
_WEAK_MISSING, MOST_MISSING = 0.2, 0.05


def risk(episodes: Episodes, weights: Array, method: str) -> Risk | None:
    """Quantiles and CVaR of the returns under these weights, unless too much of the episodes was cut off."""
    if episodes.missing_share(weights) > MOST_MISSING:
        return None
    order = np.argsort(episodes.returns)
    returns, shares = episodes.returns[order], weights[order].cumsum() / weights.sum()
    quantiles = returns[np.searchsorted(shares, np.subtract(_LEVELS, 1e-12))]
    cvar = [float(np.diff(shares.clip(max=level), prepend=0) @ returns / level) for level in _LEVELS]
    return Risk(_LEVELS, tuple(quantiles.tolist()), tuple(cvar), method)


def logged_value(
    episodes: Episodes, among: Array, quantity: Quantity, delta: float, paired: bool
) -> tuple[PolicyResult, Error]:
    """The mean return of the episodes flagged in `among`. If `paired`, its terms line up with a policy's."""
    log, value, count = episodes.log, float(episodes.returns[among].mean()), int(among.sum())
    terms = mean_terms(torch.as_tensor(episodes.returns), torch.as_tensor(among))
    terms *= small_sample_factor(terms, min(len(terms), count), delta)
    # The rate of reward after a cut is a guess, which may be off by a share of the rewards' spread.
    guessed = (episodes.missing[among].mean() * float(log.rewards.std()) / 4) ** 2
    error = Error(terms, guessed) if paired else Error(terms[:0], Error(terms, guessed).variance)
    # So many episodes can all miss an outcome that comes in ln(1/δ) of them.
    unseen = min(math.log(1 / delta) / count, 1) * abs(value) / half_width(1, delta)
    error = error._replace(own=error.own + max(unseen**2 - error.variance, 0))

    reasons = []
    if (missing := episodes.missing_share(among)) > _WEAK_MISSING:
        reasons.append(
            f"its episodes were cut, so {missing:.0%} of its steps are taken to be like their last"
        )
    if log.breaks.any():
        reasons.append("its episodes have lost rows, whose rewards are not counted")
    width = half_width(error.variance, delta)
    result = PolicyResult(
        name=LOGGED,
        step=None,
        value=quantity.clip(value),
        interval=(quantity.clip(value - width), quantity.clip(value + width)),
        trust="weak" if reasons else "ok",
        reasons=tuple(reasons),
        risk=risk(episodes, among.astype(float), "the logged returns"),
        run=LOGGED,
        path=None,
        normalizer=None,
        stochastic=False,
        epsilon=0.0,
        action_noise=0.0,
    )
    return result, error
