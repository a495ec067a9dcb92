"""Choosing between policies. They share a log, so the errors of their estimates partly cancel."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from torch_ope.errors import InputError
from torch_ope.options.validation import check_number
from torch_ope.results import LOGGED, PolicyResult, Results

_DRAWS = 20_000


@dataclass(frozen=True)
class Difference:
    """One value minus another, its interval, and the probability that it is above 0."""

    value: float
    interval: tuple[float, float]
    probability: float


@dataclass(frozen=True)
class Check:
    """True if the candidate passed. `leads` holds each valued policy's difference from the baseline."""

    passed: bool
    reason: str
    candidate: str
    baseline: str
    leads: dict[str, Difference]

    def __bool__(self) -> bool:
        return self.passed


def half_width(variance: float, delta: float) -> float:
    return -NormalDist().inv_cdf(delta / 2) * math.sqrt(max(variance, 0.0))


def best_probabilities(
    values: list[float], covariance: NDArray[np.float64], limits: tuple[float, float]
) -> list[float]:
    """The chance that each true value is the highest, given normal errors. Ties share it."""
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal(values, covariance, _DRAWS, check_valid="ignore", method="eigh")
    draws = draws.clip(*limits)
    top = draws >= draws.max(1, keepdims=True) - 1e-6 * np.abs(draws).max()
    return (top / top.sum(1, keepdims=True)).mean(0).tolist()


def _called(results: Results, name: str) -> list[PolicyResult]:
    """The policy of that name. Failing that, those whose names only add how they act, as " stochastic"."""
    acting = re.compile(re.escape(name) + r"( stochastic)?( epsilon=\S+)?( noise=\S+)?")
    found = [p for p in results if p.name == name] or [p for p in results if acting.fullmatch(p.name)]
    return found or ([results.logged] if name == LOGGED and results.logged else [])


def _named(results: Results, name: str, flag: str) -> PolicyResult:
    if len(found := _called(results, name)) != 1:
        names = ", ".join(policy.name for policy in found or results)
        if name == LOGGED and not found:
            cause = "these results hold no value of the logging policy"
            raise InputError(flag, cause, "Evaluate again, on a log of whole episodes and with no --starts")
        raise InputError(flag, f"the results have no policy '{name}'", f"Choose from {names}")
    return found[0]


def _baseline(results: Results, baseline: str | float) -> PolicyResult | float:
    """A policy's name wins over the number that it may spell."""
    if not (isinstance(baseline, str) and _called(results, baseline)):
        with suppress(ValueError):
            if math.isfinite(float(baseline)):
                return float(baseline)
    return _named(results, str(baseline), "--baseline")


def _covariance(results: Results) -> tuple[tuple[float, ...], ...]:
    if results.covariance is None:
        raise InputError("--results", "these results hold no paired errors", "Evaluate again")
    return results.covariance


def _between(results: Results, one: PolicyResult, other: PolicyResult) -> float:
    """The covariance of their errors."""
    if one is results.logged or other is results.logged:
        return (other if one is results.logged else one).logged_covariance
    return _covariance(results)[results.policies.index(one)][results.policies.index(other)]


def difference(results: Results, candidate: str, baseline: str | float) -> Difference:
    """The candidate's value minus the baseline's, which is a policy's name, "logged", or a known value."""
    return lead(results, _named(results, candidate, "--candidate"), _baseline(results, baseline))


def lead(results: Results, candidate: PolicyResult, baseline: PolicyResult | float) -> Difference:
    """As `difference`, for two of the results themselves."""
    value, signs = 0.0, list[tuple[int, PolicyResult]]()
    for sign, side in ((1, candidate), (-1, baseline)):
        if isinstance(side, float):
            value += sign * side
        elif side.value is None:
            raise InputError(side.name, "it is unsupported, so it has no value", "Log data closer to it")
        else:
            value += sign * side.value
            signs.append((sign, side))
    variance = sum(a * b * _between(results, i, j) for a, i in signs for b, j in signs)
    width = half_width(variance, results.settings["delta"])
    chance = NormalDist().cdf(value / math.sqrt(variance)) if width else (1 + np.sign(value).item()) / 2
    return Difference(value, (value - width, value + width), chance)


def check(
    results: Results, candidate: str | None = None, *, baseline: str | float, margin: float = 0.0
) -> Check:
    """Whether both are `ok`, and the whole interval of the candidate's lead is above `margin`.

    The candidate is by default the last policy given, which in a run is the latest checkpoint.
    """
    _covariance(results)
    check_number("margin", margin, -math.inf)
    ours = results[-1] if candidate is None else _named(results, candidate, "--candidate")
    theirs = _baseline(results, baseline)
    if theirs is ours:
        raise InputError("--candidate", f"'{ours.name}' is also the baseline", "Name another policy")
    label = f"{theirs:g}" if isinstance(theirs, float) else theirs.name
    valued = isinstance(theirs, float) or theirs.value is not None
    leads = {p.name: difference(results, p.name, baseline) for p in results if valued and p.value is not None}
    for side in (ours, theirs):
        if isinstance(side, PolicyResult) and side.trust != "ok":
            reason = f"{side.name} is {side.trust}: {'; '.join(side.reasons)}"
            return Check(False, reason, ours.name, label, leads)
    lowest = leads[ours.name].interval[0]
    reason = f"the lead of {ours.name} over {label} is at least {lowest:.4g}, and must be above {margin:g}"
    return Check(lowest > margin, reason, ours.name, label, leads)
