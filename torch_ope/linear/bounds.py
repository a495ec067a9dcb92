"""The brackets of the paper's computable bounds, with its misprints corrected.

Both print √(2λω); the proof, (D.12) and (D.13), gives √(2λ)·ω.
"""

import math

import torch
from torch import Tensor

from torch_ope.linear.moments import Moments


def confidence_radius(rows: int, dim: int, ridge: Tensor, omega: float | Tensor, log_events: float) -> Tensor:
    """√(2λ)·ω + 2√(2d ln(1 + N/λd) L) + 4L/3, where L is `log_events`.

    L is ln(3N²H/δ) in (23) and ln(2N²/δ) in (27).
    """
    information = dim * torch.log1p(rows / (ridge * dim))
    return (2 * ridge).sqrt() * omega + 2 * (2 * information * log_events).sqrt() + 4 / 3 * log_events


def log_events(rows: int, steps: int | None, delta: float) -> float:
    """L for a horizon of `steps` rewards, or an infinite one. The union bound in (23) needs H ≥ 2."""
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, not {delta}.")
    return math.log((2 if steps is None else 3 * max(steps - 1, 2)) * rows**2 / delta)


def omega_bound(moments: Moments) -> Tensor:
    """1/√σ_min(mean φφᵀ), over the directions that the data spans.

    If |φᵀw| ≤ 1 everywhere then mean (φᵀw)² ≤ 1, so no such w in that span is longer than this.
    """
    values = torch.linalg.eigvalsh(moments.gram / moments.weight)
    return torch.where(values > moments.precision * values[-1], values, values[-1]).min().rsqrt()
