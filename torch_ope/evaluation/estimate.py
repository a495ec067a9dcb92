"""From one basis's feature rows to each of its policies' results."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.evaluation import verdict
from torch_ope.evaluation.results import PolicyResult
from torch_ope.evaluation.reweighting import Fitted, reweighted_fits
from torch_ope.evaluation.rows import FeatureRows
from torch_ope.evaluation.sums import Estimator, Rows, Sums
from torch_ope.evaluation.uncertainty import half_widths, paper_bounds
from torch_ope.features.transition_model import TransitionModel
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.repair import relative_fit, stable_fits
from torch_ope.linear.selection import held_out_ridge
from torch_ope.policies.target import Target
from torch_ope.progress import Advance


def estimate(
    rows: FeatureRows, model: TransitionModel | None, estimator: Estimator, advance: Advance
) -> list[PolicyResult]:
    """The result of each of `rows.targets`. `advance` is told of progress, in policies."""
    quantity, indicators = estimator.quantity, rows.basis.indicators
    sums, nu0, longest = _gather(rows, advance)
    moments = sums.total
    fitted = reweighted_fits(rows, nu0, model, estimator, advance) if estimator.reweight else {}
    rest = [policy for policy in range(len(nu0)) if policy not in fitted]
    fitted |= _plain_fits(sums, nu0, rest, indicators, estimator)
    advance(0 if estimator.reweight else len(nu0) / 2)
    widths = half_widths(rows, fitted, nu0, quantity.span, estimator.delta)
    # The bound needs features that were fixed before its rows were seen.
    bounds = paper_bounds(sums.held_out or moments, nu0, longest, quantity, estimator.delta)

    # A trained network learns to ignore what the log never varies, which hides it from χ².
    far = rows.choices.far_shares() if rows.trained else [0.0] * len(nu0)

    results = []
    for policy, target in enumerate(rows.targets):
        if policy not in fitted:
            results.append(_result(target, verdict.DIVERGED))
            continue
        found, first_ridge, weighting = fitted[policy]
        logged = relative_fit(moments[policy], indicators, found.ridge) if weighting else found.fit
        chi2, unlogged = _mismatch(found.fit, logged, nu0[policy], indicators, quantity.span)
        judged = verdict.judge(
            unlogged_visits=unlogged,
            far_actions=far[policy],
            unseen=weighting.unseen if weighting else 0.0,
            effective_rows=moments.rows / (1 + chi2),
            ridge=found.ridge,
            repaired=found.ridge > first_ridge,
            fell_back=estimator.reweight and weighting is None,
        )
        numbers: dict[str, Any] = {"chi2": chi2 if math.isfinite(chi2) else None, "ridge": found.ridge}
        numbers["imagined"] = weighting.share if weighting else 0.0
        if judged.trust != "unsupported":
            value, width = quantity.clip(found.value), widths[policy]
            interval = quantity.clip(value - width), quantity.clip(value + width)
            numbers |= {"value": value, "interval": interval, "bound": bounds[policy]}
        results.append(_result(target, judged, **numbers))
    return results


def _gather(rows: FeatureRows, advance: Advance) -> tuple[Sums, Tensor, Tensor]:
    """One pass: the unweighted moments, ν₀ [K, d], and the largest ‖φ‖ of a logged row."""
    sums = Sums()
    longest = torch.ones((), dtype=torch.float64, device=rows.device)
    for chunk in rows:
        sums.add(Rows(chunk.phi, chunk.next_phi, chunk.reward), chunk.held_out if rows.trained else None)
        if not chunk.phi.is_sparse:
            longest = longest.maximum(chunk.phi.norm(dim=-1).max())
        advance(len(rows.targets) / len(rows) / 2)
    moments = sums.total
    nu0 = torch.stack([phi.double().sum(1) for phi in rows.starts()]).sum(0) / len(rows.log.starts)

    finite = (moments.gram.sum() + moments.reward.sum() + moments.cross.sum((1, 2)) + nu0.sum(1)).isfinite()
    if not finite.all():
        raise InputError(
            rows.targets[finite.tolist().index(False)].source,
            f"its features are NaN, infinite or out of range on some rows of {rows.log.source}",
            "Check its weights, and the log's largest observations and rewards",
        )
    return sums, nu0, longest


def _plain_fits(
    sums: Sums, nu0: Tensor, policies: list[int], indicators: int, estimator: Estimator
) -> dict[int, Fitted]:
    """The paper's unweighted fit of each of `policies`, unless it diverges."""
    quantity, held_out, gamma = estimator.quantity, sums.held_out, estimator.quantity.span.matching_gamma
    by_ridge: dict[float, list[int]] = {}
    for k in policies:
        ridge = estimator.ridge or held_out_ridge(sums.seen[k], held_out and held_out[k], indicators, gamma)
        by_ridge.setdefault(ridge, []).append(k)
    fitted: dict[int, Fitted] = {}
    for ridge, group in by_ridge.items():
        fits = stable_fits(sums.total[group], nu0[group], indicators, ridge, quantity)
        fitted |= {k: Fitted(fit, ridge, None) for k, fit in zip(group, fits, strict=True) if fit}
    return fitted


def _mismatch(
    fit: RidgeFit, logged: RidgeFit, nu0: Tensor, indicators: int, span: Horizon
) -> tuple[float, float]:
    """The restricted χ² against the `logged` rows, and the discounted visits to indicators they never set."""
    chi2 = fit.chi2(nu0, horizon=span.steps, gamma=span.gamma, data=logged).item()
    never = logged.moments.gram.diagonal()[:indicators] == 0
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
