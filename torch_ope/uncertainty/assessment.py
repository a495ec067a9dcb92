"""From one basis's feature rows to each of its policies' results."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ope.dynamics.model import TransitionModel
from torch_ope.estimators.reweighted import planned, reweighted_fit
from torch_ope.linear.certificate import RIDGES, certificates
from torch_ope.linear.repair import stable_fits
from torch_ope.linear.selection import held_out_ridge
from torch_ope.linear.theory.rates import MORE_TO_HALVE
from torch_ope.policies.target import Target
from torch_ope.progress import Advance
from torch_ope.results import Bound, Diagnostics, PolicyResult
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.passes import whole_pass
from torch_ope.rows.sums import Estimator, Gathered
from torch_ope.rows.weighting import Fitted
from torch_ope.training.loop import SNAPSHOTS
from torch_ope.uncertainty import geometry
from torch_ope.uncertainty.approximation import shortfall
from torch_ope.uncertainty.decisions import half_width
from torch_ope.uncertainty.fit_statistics import Survey, surveyed
from torch_ope.uncertainty.sampling import Error, sampling_error
from torch_ope.uncertainty.verdict import DIVERGED, Evidence, Verdict, judge

# Each λ that the bounds try costs a solve, so wider features try only λ = 1.
_WIDEST_SEARCH = 512


class Estimate(NamedTuple):
    """An unsupported policy has no `error`. `held_out` [2, n] is Q̂ and its TD error on the judged rows."""

    result: PolicyResult
    error: Error | None
    held_out: Tensor | None = None


def estimate(
    rows: FeatureRows, model: TransitionModel | None, estimator: Estimator, advance: Advance
) -> list[Estimate]:
    """The estimate of each of `rows.targets`. `advance` is told of progress, in policies."""
    nu0 = rows.nu0()
    weightings = planned(rows, nu0, model, estimator, advance) if estimator.reweight else []
    left, indicators = len(nu0) - len(weightings) / 2, rows.basis.indicators
    (sums, *weighted), longest = whole_pass(rows, weightings, lambda share: advance(share * left))
    fitted = {
        k: fit
        for k, (weighting, own) in enumerate(zip(weightings, weighted, strict=True))
        if (fit := reweighted_fit(weighting, own, nu0[k], indicators, estimator))
    }
    if (rest := [k for k in range(len(nu0)) if k not in fitted]) and weightings and rows.trained:
        [sums], _ = whole_pass(rows, [], lambda _: None)
    fitted |= _plain_fits(sums, nu0, rest, indicators, estimator)
    surveys = surveyed(rows, fitted, nu0, sums.total, estimator)
    bounds = _bounds(rows, sums, nu0, longest, estimator)
    # A trained network learns to ignore what the log never varies, which hides it from χ².
    far = rows.choices.far_shares() if rows.trained else [0.0] * len(nu0)
    shape = geometry.of_features(rows, sums)
    return [
        _judged(surveys[k], far[k], bounds[k], shape)
        if k in surveys
        else Estimate(_result(target, DIVERGED), None)
        for k, target in enumerate(rows.targets)
    ]


def _judged(survey: Survey, far_actions: float, bound: Bound | None, shape: dict[str, Any]) -> Estimate:
    rows, estimator, (found, first_ridge, _, weighting) = survey.rows, survey.estimator, survey.fitted
    quantity, target = estimator.quantity, rows.targets[survey.policy]
    noise = sampling_error(survey)
    lacking = shortfall(survey, noise.variance)
    chi2 = survey.chi2
    worth = len(rows.log) / (1 + chi2) if math.isfinite(chi2) else 0.0
    diagnostics = Diagnostics(
        effective_transitions=worth,
        effective_episodes=lacking.episodes,
        transitions_to_halve=math.ceil(MORE_TO_HALVE * worth),
        spectral_radius=None if rows.tabular else found.fit.spectral_radius.item(),
        incompleteness=lacking.incompleteness,
        unlogged_visits=survey.unlogged_visits,
        far_actions=far_actions,
        **lacking.novelty._asdict(),
        sampling_error=math.sqrt(noise.variance),
        feature_error=math.sqrt(lacking.error.variance),
        eigenvalues=geometry.leading_eigenvalues(found.fit.M),
        occupancy_weights=geometry.weight_quantiles(survey.ratios),
        **shape,
    )
    judged = judge(
        Evidence(
            diagnostics,
            chi2,
            lacking.inexact,
            rows.trained,
            rows.basis.dim,
            quantity.span.length,
            raised_ridge=found.ridge if found.ridge > first_ridge else None,
            fell_back=estimator.reweight and weighting is None,
        )
    )
    numbers: dict[str, Any] = {"chi2": chi2 if math.isfinite(chi2) else None, "ridge": found.ridge}
    numbers |= {"imagined": weighting.share if weighting else 0.0, "diagnostics": diagnostics}
    if judged.trust == "unsupported":
        return Estimate(_result(target, judged, **numbers), None)
    error = noise.plus(lacking.error)
    value, width = quantity.clip(found.value), half_width(error.variance, estimator.delta)
    interval = quantity.clip(value - width), quantity.clip(value + width)
    numbers |= {"value": value, "interval": interval, "bound": bound}
    held_out = torch.stack([rows.neighbours.at_judged(values) for values in (survey.q, -survey.residuals)])
    return Estimate(_result(target, judged, **numbers), error, held_out.float().cpu())


def _bounds(
    rows: FeatureRows, sums: Gathered, nu0: Tensor, longest: float, estimator: Estimator
) -> list[Bound | None]:
    """On rows that the features never saw. The held-out ones did choose a snapshot, which δ pays for."""
    moments, dim = sums.held_out if rows.trained else sums.seen, rows.basis.dim
    if moments is None:
        return [None] * len(nu0)
    found = certificates(
        moments,
        nu0,
        estimator.quantity,
        estimator.delta / (len(SNAPSHOTS) if rows.trained else 1),
        longest=longest,
        ridges=RIDGES if dim <= _WIDEST_SEARCH else (1.0,),
        # Each weight of a table is itself a value.
        omega=math.sqrt(dim) if rows.tabular else None,
    )
    return [Bound(**asdict(certificate)) if certificate else None for certificate in found]


def _plain_fits(
    sums: Gathered, nu0: Tensor, policies: list[int], indicators: int, estimator: Estimator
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
        fitted |= {k: Fitted(fit, ridge, sums.of(k), None) for k, fit in zip(group, fits, strict=True) if fit}
    return fitted


def labels(target: Target) -> dict[str, Any]:
    """The fields of its result that say which policy it is."""
    copied = ("name", "step", "run", "path", "normalizer", "stochastic", "epsilon", "action_noise")
    return {field: getattr(target, field) for field in copied}


def _result(target: Target, judged: Verdict, **numbers: Any) -> PolicyResult:
    return PolicyResult(
        trust=judged.trust, reasons=judged.reasons + target.notes, **labels(target), **numbers
    )
