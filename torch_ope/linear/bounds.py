"""The brackets of the computable bounds, and the ω that they need.

The paper prints √(2λω); its proof, (D.12) and (D.13), gives √(2λ)·ω.
"""

import math

import torch
from torch import Tensor

from torch_ope.linear.covariance import Covariance
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments


def check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, not {delta}.")


def check_bellman_error(error: float) -> None:
    if not 0 <= error < math.inf:
        raise ValueError(f"bellman_error must be finite and at least 0, not {error}.")


def check_units(moments: Moments) -> None:
    """Refuse rows with ‖φ‖ above 1 or a reward outside [0, 1], by more than float32's rounding."""
    if moments.extremes is None:
        return
    longest, highest, deepest = moments.extremes.tolist()
    if max(longest - 1, highest - 1, deepest) > 1e-5:
        raise ValueError(
            f"The bounds assume ‖φ‖ ≤ 1 and rewards in [0, 1], but ‖φ‖ reaches {longest:.6g} and the rewards "
            f"run from {-deepest:z.6g} to {highest:.6g}. Use torch_ope.certify, which takes any units."
        )


def paper_radius(rows: int, dim: int, ridge: Tensor, omega: float | Tensor, log_events: float) -> Tensor:
    """√(2λ)·ω + 2√(2d ln(1 + N/λd) L) + 4L/3, where L is `log_events`.

    L is ln(3N²H/δ) in (23) and ln(2N²/δ) in (27).
    """
    information = dim * torch.log1p(rows / (ridge * dim))
    return (2 * ridge).sqrt() * omega + 2 * (2 * information * log_events).sqrt() + 4 / 3 * log_events


def log_events(rows: int, steps: int | None, delta: float) -> float:
    """L for a horizon of `steps` rewards, or an infinite one. The union bound in (23) needs H ≥ 2."""
    return math.log((2 if steps is None else 3 * max(steps - 1, 2)) * rows**2 / delta)


def noise_radius(information: Tensor, regressions: int, delta: float) -> Tensor:
    """½√(ln det(Σ̂/λ) + 2 ln(T/δ)), which bounds ‖Σ φη‖ in Σ̂⁻¹ for T noises η of range 1 at once."""
    return (information + 2 * math.log(regressions / delta)).sqrt() / 2


def approximation_term(rows: int, norms: Tensor, span: Horizon) -> Tensor:
    """Σ γʰ (1 + √N ‖ν̂_h‖): what each unit of Bellman error adds, from the visits' `norms` [..., T]."""
    total = norms[..., 0] if span.steps is None else norms @ span.discounts(norms.device)
    return span.length + math.sqrt(rows) * total


@torch.no_grad()
def omega_bound(moments: Moments, nu0: Tensor) -> Tensor:
    """A bound on the part of any w with |φᵀw| ≤ 1 everywhere that a ν̂_h can meet, as [] or [K].

    Such a w has mean (φᵀw)² ≤ 1, so 1/√σ_min(mean φφᵀ) serves if the rows span every direction. If not, φ′
    and ν₀ limit w in the same way, and with the rows they span all the ν̂_h.
    """
    gram = moments.gram / moments.weight
    values = torch.linalg.eigvalsh(gram)
    if values[0] <= moments.precision * values[-1]:
        cross = moments.cross / moments.weight
        following = cross.mT @ Covariance.factorise(gram, moments.precision).solve(cross)
        values = torch.linalg.eigvalsh((gram + following + nu0[..., None] * nu0[..., None, :]) / 3)
    return torch.where(values > moments.precision * values[..., -1:], values, torch.inf).amin(-1).rsqrt()
