"""How a task's estimates are scored. The spread is its highest true value minus its lowest."""

from collections.abc import Iterable, Sequence
from typing import Any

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


def trustworthiness(trials: list[dict[str, Any]]) -> dict[str, float]:
    """Shares of all the trials' policies, and the median `half-width` of those with an interval.

    One is `covered` if its interval holds the truth, give or take twice the truth's standard error. It is
    `wrongly ok` if it is `ok` and not covered. `paired` is the share of covered differences.
    """
    covered, widths, paired, trusts = [], [], [], []
    for trial in trials:
        truths, spread = trial["truth"], np.ptp(trial["truth"])
        trusts += trial["trust"]
        paired += [low <= truths[i] - truths[j] <= high for i, j, low, high in trial["leads"]]
        covered += are_covered(trial)
        widths += [(high - low) / 2 / spread for low, high in filter(None, trial["interval"])]
    return {
        "covered": float(np.mean(covered)),
        "half-width": float(np.median(widths)) if widths else np.nan,
        "paired": float(np.mean(paired)) if paired else np.nan,
        "ok": trusts.count("ok") / len(trusts),
        "unsupported": trusts.count("unsupported") / len(trusts),
        "wrongly ok": float(np.mean(np.equal(trusts, "ok") & ~np.array(covered))),
    }


def are_covered(trial: dict[str, Any]) -> list[bool]:
    each = zip(trial["truth"], trial["stderr"], trial["interval"], strict=True)
    return [bool(ends and ends[0] - 2 * noise <= truth <= ends[1] + 2 * noise) for truth, noise, ends in each]


def show(name: str, row: Iterable[float | str]) -> None:
    cells = (cell if isinstance(cell, str) else f"{cell:.3f}" for cell in row)
    print(f"{name:<28}", *(f"{cell:>11}" for cell in cells), flush=True)
