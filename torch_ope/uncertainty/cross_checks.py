"""What importance weights add to an estimate, if they leave enough episodes: cross-checks, and risk."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_ope.estimators.dr import dr
from torch_ope.estimators.importance import FEWEST_EPISODES, Importance, importance
from torch_ope.estimators.pdis import pdis
from torch_ope.estimators.protocol import LinearFit, PointEstimate, Problem
from torch_ope.estimators.wis import wis
from torch_ope.results import CrossCheck, Risk
from torch_ope.uncertainty.decisions import half_width
from torch_ope.uncertainty.returns import MOST_MISSING, risk

# Weights have a mean of 1, unless the log lacks some of the policy's episodes or its propensities are wrong.
_MOST_IMBALANCE = 0.25
# PDIS is not normalised, so it loses all the weight that estimated propensities do.
_MOST_UNNORMALISED = 0.1


class SecondOpinion(NamedTuple):
    """One policy's cross-checks and risk. `witnesses` are the cross-checks that can lower its verdict."""

    checks: dict[str, CrossCheck]
    witnesses: dict[str, PointEstimate]
    risk: Risk | None

    def disagreement(self, value: float, variance: float) -> tuple[float, str]:
        """How many standard errors the furthest witness is from an estimate, and what it gives."""
        gaps = [
            (
                abs(other.value - value) / math.sqrt(variance + other.stderr**2),
                f"{name} gives {other.value:.4g}",
            )
            for name, other in self.witnesses.items()
            if variance
        ]
        return max(gaps, default=(0.0, ""))


NO_OPINION = SecondOpinion({}, {}, None)


def _is_usable(weighted: Importance) -> bool:
    balanced = abs(weighted.final.mean() - 1) <= _MOST_IMBALANCE
    return bool(balanced) and weighted.effective_sample_size >= FEWEST_EPISODES


def second_opinions(problem: Problem, fits: Sequence[object], delta: float) -> dict[int, SecondOpinion]:
    """For each policy that has a linear fit and usable weights, if the problem is of all the start states."""
    weighted = importance(problem) if problem.among is None else []
    linear = {k: fit for k, fit in enumerate(fits) if isinstance(fit, LinearFit)}
    usable = {k: own for k, own in enumerate(weighted) if k in linear and _is_usable(own)}
    if not usable:
        return {}
    fitted = [linear[k] if k in usable else None for k in range(len(fits))]
    found = {"wis": wis(problem), "pdis": pdis(problem), "dr": dr(problem, fitted)}
    return {
        k: _opinion(problem, own, {name: each[k] for name, each in found.items()}, delta)
        for k, own in usable.items()
    }


def _opinion(
    problem: Problem, weighted: Importance, found: dict[str, PointEstimate | None], delta: float
) -> SecondOpinion:
    estimated, clip = problem.rows.log.propensities is None, problem.quantity.clip
    # Only Q̂ can say what the policy would have earned after an episode was cut.
    whole = weighted.episodes.missing_share(weighted.final) <= MOST_MISSING
    kept = {name: each for name, each in found.items() if each and (whole or name == "dr")}
    if estimated and abs(weighted.final.mean() - 1) > _MOST_UNNORMALISED:
        kept.pop("pdis", None)
    checks = {}
    for name, (value, stderr) in kept.items():
        width = half_width(stderr**2, delta)
        interval = clip(value - width), clip(value + width)
        checks[name] = CrossCheck(clip(value), interval, weighted.effective_sample_size, estimated)
    # The others are only as good as the propensities, and PDIS's standard error is often too small.
    witnesses = {name: kept[name] for name in (("dr",) if estimated else ("dr", "wis")) if name in kept}
    method = f"logged returns, weighted by {'estimated' if estimated else 'logged'} propensities"
    return SecondOpinion(checks, witnesses, risk(weighted.episodes, weighted.final, method))
