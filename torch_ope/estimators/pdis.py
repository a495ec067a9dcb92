"""Per-decision importance sampling (Precup, Sutton and Singh, 2000)."""

from torch_ope.estimators.importance import importance, mean_of
from torch_ope.estimators.protocol import PointEstimate, Problem


def pdis(problem: Problem) -> list[PointEstimate | None]:
    """The mean over the episodes of Σ γᵗ w_t r_t, where w_t is the weight of the steps up to t."""
    terms = (each.episodes.sums(each.weights * each.episodes.rewards) for each in importance(problem))
    return [*map(mean_of, terms)] or [None] * len(problem.nu0)
