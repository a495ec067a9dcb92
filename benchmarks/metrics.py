"""How a task's estimates are scored. The spread is its highest true value minus its lowest."""

from collections.abc import Iterable, Sequence

import numpy as np


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    return ((values[:, None] > values).sum(1) + (values[:, None] >= values).sum(1)) / 2


def errors(estimates: Sequence[float | None], truths: Sequence[float]) -> np.ndarray:
    """Each |estimate − truth| / spread, capped at 1. A missing estimate has error 1."""
    estimate = np.array([np.inf if value is None else value for value in estimates])
    return np.fmin(np.abs(estimate - truths) / np.ptp(truths), 1)


def score(estimates: Sequence[float | None], truths: Sequence[float]) -> dict[str, float]:
    """Error, Spearman's rank correlation and regret. A missing estimate ranks last."""
    truth = np.array(truths)
    estimate = np.array([-np.inf if value is None else value for value in estimates])
    spread = np.ptp(truth)
    ranks = _ranks(estimate)
    return {
        "error": float(errors(estimates, truths).mean()),
        "spearman": float(np.corrcoef(ranks, _ranks(truth))[0, 1]) if np.ptp(ranks) else 0.0,
        "regret": float((truth.max() - truth[estimate == estimate.max()].mean()) / spread),
    }


def show(name: str, row: Iterable[float | str]) -> None:
    cells = (cell if isinstance(cell, str) else f"{cell:.3f}" for cell in row)
    print(f"{name:<28}", *(f"{cell:>11}" for cell in cells), flush=True)
