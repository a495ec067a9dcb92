"""From one basis's feature rows to each of its policies' results."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.evaluation import verdict
from torch_ope.evaluation.repair import Quantity, StableFit, stable_fits
from torch_ope.evaluation.results import PolicyResult
from torch_ope.evaluation.rows import FeatureRows
from torch_ope.evaluation.uncertainty import half_widths, paper_bounds
from torch_ope.linear.moments import Moments
from torch_ope.linear.ridge import RidgeEmbedding
from torch_ope.policies.target import Target


def estimate(
    rows: FeatureRows, quantity: Quantity, ridge: float, delta: float, advance: Callable[[float], None]
) -> list[PolicyResult]:
    """The result of each of `rows.targets`. `advance` is told of progress, in policies."""
    moments, nu0, longest = _gather(rows, advance)
    stable = stable_fits(moments, nu0, rows.basis.indicators, ridge, quantity)
    fits = {policy: found.fit for policy, found in enumerate(stable) if found is not None}
    widths = half_widths(rows, fits, nu0, quantity.span, delta)
    bounds = paper_bounds(moments, nu0, longest, quantity, delta)

    results = []
    for policy, (target, found) in enumerate(zip(rows.targets, stable, strict=True)):
        if found is None:
            results.append(_result(target, verdict.DIVERGED))
            continue
        chi2, unlogged = _mismatch(found, nu0[policy], rows.basis.indicators, quantity)
        judged = verdict.judge(
            unlogged_visits=unlogged,
            effective_rows=moments.rows / (1 + chi2),
            ridge=found.ridge,
            repaired=found.ridge > ridge,
        )
        numbers: dict[str, Any] = {"chi2": chi2 if math.isfinite(chi2) else None, "ridge": found.ridge}
        if judged.trust != "unsupported":
            value, width = quantity.clip(found.value), widths[policy]
            interval = quantity.clip(value - width), quantity.clip(value + width)
            numbers |= {"value": value, "interval": interval, "bound": bounds[policy]}
        results.append(_result(target, judged, **numbers))
    return results


def _gather(rows: FeatureRows, advance: Callable[[float], None]) -> tuple[Moments, Tensor, Tensor]:
    """One pass: the moments, ν₀ [K, d], and the largest ‖φ‖ of a logged row."""
    layer = RidgeEmbedding()
    longest = torch.ones((), dtype=torch.float64, device=rows.device)
    for chunk in rows:
        layer.update(chunk.phi, chunk.next_phi, chunk.reward)
        if not chunk.phi.is_sparse:
            longest = longest.maximum(chunk.phi.norm(dim=-1).max())
        advance(len(rows.targets) / len(rows))
    moments = layer.moments
    assert moments is not None
    nu0 = torch.stack([phi.double().sum(1) for phi in rows.starts()]).sum(0) / len(rows.log.starts)

    finite = (moments.gram.sum() + moments.reward.sum() + moments.cross.sum((1, 2)) + nu0.sum(1)).isfinite()
    if not finite.all():
        raise InputError(
            rows.targets[finite.tolist().index(False)].source,
            f"its actions or features are NaN, infinite or out of range on some rows of {rows.log.source}",
            "Check its weights, and the log's largest observations and rewards",
        )
    return moments, nu0, longest


def _mismatch(found: StableFit, nu0: Tensor, indicators: int, quantity: Quantity) -> tuple[float, float]:
    """The restricted χ², and the discounted number of visits to indicators that the log never sets."""
    fit, span = found.fit, quantity.span
    chi2 = fit.chi2(nu0, horizon=span.steps, gamma=span.gamma).item()
    never = fit.moments.gram.diagonal()[:indicators] == 0
    if not never.any():
        return chi2, 0.0
    visits = fit.occupancy(nu0, horizon=span.steps, gamma=span.gamma)[:indicators]
    return chi2, visits[never].abs().sum().item()


def _result(target: Target, judged: verdict.Verdict, **numbers: Any) -> PolicyResult:
    copied = ("name", "step", "run", "path", "normalizer", "stochastic", "epsilon", "action_noise")
    return PolicyResult(
        trust=judged.trust,
        reasons=judged.reasons + target.notes,
        **{field: getattr(target, field) for field in copied},
        **numbers,
    )
