"""Figures that describe features and a fit. No estimate or verdict rests on them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ope.linear.repair import relative_fit
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.sums import LogSums

_REWARD_RIDGE = 1e-6
# Eigenvalues cost d³ at a slow rate, which for wider features would rival the whole fit.
_WIDEST_SYMMETRIC, _WIDEST = 4097, 1100
_EIGENVALUES, _QUANTILES = 32, 21


def _rounded(values: Any) -> tuple[float, ...]:
    return tuple(float(f"{value:.5g}") for value in values.tolist())


def _spectrum(rows: FeatureRows, gram: Tensor) -> dict[str, float | None]:
    """Of the features' covariance once the indicators are taken out; for a table, of its pairs' counts."""
    first = rows.basis.indicators
    counts = gram.diagonal()[:first]
    if rows.tabular:
        values = counts[counts > 0]
    elif first < len(gram) <= _WIDEST_SYMMETRIC:
        sums = gram[first:, :first]
        values = torch.linalg.eigvalsh((gram[first:, first:] - (sums / counts.clamp(min=1)) @ sums.T).cpu())
    else:
        return {}
    if not values.sum() > 0:
        return {}
    shares = values.clamp(min=0) / values.clamp(min=0).sum()
    condition = (values.max() / values.min()).item() if values.min() > 0 else None
    return {"effective_rank": torch.special.entr(shares).sum().exp().item(), "condition_number": condition}


def _reward_error(rows: FeatureRows, sums: LogSums) -> float | None:
    """The root mean square error on the held-out rows, of a regression on the others."""
    if (held := sums.held_out) is None:
        return None
    weights = relative_fit(sums.seen[[]], rows.basis.indicators, _REWARD_RIDGE).R
    rewards = rows.log.rewards[rows.log.held_out]
    squares = float(rewards @ rewards) + weights @ (held.gram @ weights - 2 * held.reward)
    return (squares.clamp(min=0) / len(rewards)).sqrt().item()


def of_features(rows: FeatureRows, sums: LogSums) -> dict[str, Any]:
    """The fields of `Diagnostics` that all the policies share, from the unweighted `sums`."""
    found = {"features": rows.basis.dim, "reward_error": _reward_error(rows, sums)}
    return found | _spectrum(rows, sums.total.gram)


def leading_eigenvalues(transition: Tensor) -> tuple[tuple[float, float], ...]:
    """Those of M̂ with the greatest modulus, as real and imaginary parts."""
    if len(transition) > _WIDEST:
        return ()
    values = np.linalg.eigvals(transition.cpu().numpy())
    leading = values[np.argsort(-np.abs(values), kind="stable")[:_EIGENVALUES]]
    return tuple(zip(_rounded(leading.real), _rounded(leading.imag), strict=True))


def weight_quantiles(ratios: Tensor) -> tuple[float, ...]:
    """The least, every fifth percentile, and the greatest."""
    if not ratios.isfinite().all():
        return ()
    return _rounded(np.quantile(ratios.cpu().numpy(), np.linspace(0, 1, _QUANTILES)))
