"""Weighted importance sampling (Precup, Sutton and Singh, 2000)."""

import numpy as np

from torch_ope.estimators.importance import Importance, importance
from torch_ope.estimators.protocol import PointEstimate, Problem


def wis(problem: Problem) -> list[PointEstimate | None]:
    """Σ w·G / Σ w over the episodes, where G is an episode's return and w its weight."""
    return [_estimate(each) for each in importance(problem)] or [None] * len(problem.nu0)


def _estimate(weighted: Importance) -> PointEstimate | None:
    if not weighted.final.any():
        return None
    shares, returns = weighted.final / weighted.final.sum(), weighted.episodes.returns
    value = float(shares @ returns)
    return PointEstimate(value, float(np.linalg.norm(shares * (returns - value))))
