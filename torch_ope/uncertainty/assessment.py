"""From an estimator's fits to each policy's result: its interval, bound, diagnostics and verdict."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.estimators.protocol import LinearFit, PointEstimate, Problem
from torch_ope.features.one_hot import StateTable
from torch_ope.linear.certificate import RIDGES, certificates
from torch_ope.linear.theory.rates import MORE_TO_HALVE
from torch_ope.policies.target import Target
from torch_ope.results import Bound, Diagnostics, PolicyResult
from torch_ope.rows import geometry
from torch_ope.rows.sums import LogSums
from torch_ope.training.loop import SNAPSHOTS
from torch_ope.uncertainty.approximation import approximation_error
from torch_ope.uncertainty.coverage import unlogged_actions
from torch_ope.uncertainty.cross_checks import NO_OPINION, SecondOpinion, second_opinions
from torch_ope.uncertainty.decisions import half_width
from torch_ope.uncertainty.fit_statistics import FitStatistics, fit_statistics
from torch_ope.uncertainty.hidden_state import history_share
from torch_ope.uncertainty.sampling import Error, hidden_risk, sampling_error
from torch_ope.uncertainty.sensitivity import alternative_gaps, retraced_moments
from torch_ope.uncertainty.verdict import DIVERGED, Evidence, Verdict, judge

# Each λ that the bounds try costs a solve, so wider features try only λ = 1.
_WIDEST_SEARCH = 512
_UNCHECKED = Verdict("weak", ("its interval holds only the standard error that the estimator gave",))


class Estimate(NamedTuple):
    """An unsupported policy has no `error`.

    `held_out` [2, n] is Q̂ and its TD error on the validation rows. `subgroups` are from each group of starts.
    """

    result: PolicyResult
    error: Error | None
    held_out: Tensor | None = None
    subgroups: tuple[Estimate, ...] = ()


def assess(
    problem: Problem, fits: Sequence[LinearFit | PointEstimate | None], delta: float, bootstrap: int
) -> list[Estimate]:
    """Each policy's estimate, for a confidence of 1 − `delta`."""
    rows, signatures = problem.rows, problem.rows.actions.signatures()
    if len(fits) != len(rows.targets) or not all(
        isinstance(f, LinearFit | PointEstimate | None) for f in fits
    ):
        cause = f"it returned {[type(fit).__name__ for fit in fits]} for {len(rows.targets)} policies"
        raise InputError("estimator", cause, "Return a PointEstimate or None for each row of problem.nu0")
    found = [Estimate(_result(target, DIVERGED), None) for target in rows.targets]
    if linear := {k: fit for k, fit in enumerate(fits) if isinstance(fit, LinearFit)}:
        sums = next(iter(linear.values())).unweighted
        bounds, shape = _bounds(problem, sums, delta), geometry.of_features(rows, sums)
        retraced = retraced_moments(problem, linear)
        opinions = second_opinions(problem, fits, delta)
        for k, statistics in fit_statistics(problem, linear).items():
            gaps = {} if rows.tabular else alternative_gaps(statistics, retraced.get(k))
            found[k] = _assessed(
                statistics, gaps, bounds[k], shape, opinions.get(k, NO_OPINION), delta, bootstrap
            )
    for k, fit in enumerate(fits):
        if isinstance(fit, PointEstimate) and math.isfinite(fit.value + fit.stderr):
            error = Error(problem.nu0.new_zeros(0), float(fit.stderr) ** 2)
            numbers = _interval(problem, float(fit.value), error, delta)
            found[k] = Estimate(_result(rows.targets[k], _UNCHECKED, **numbers), error)
    return [
        each._replace(error=each.error and each.error._replace(signature=signature))
        for each, signature in zip(found, signatures, strict=True)
    ]


def _assessed(
    statistics: FitStatistics,
    gaps: dict[str, float],
    bound: Bound | None,
    shape: dict[str, Any],
    opinion: SecondOpinion,
    delta: float,
    bootstrap: int,
) -> Estimate:
    problem, (found, *_, weighting), chi2 = statistics.problem, statistics.fitted, statistics.chi2
    rows, target = problem.rows, problem.rows.targets[statistics.policy]
    sampling = sampling_error(statistics, delta, bootstrap)
    approximation = approximation_error(statistics, gaps, sampling)
    error, risk = hidden_risk(statistics, sampling.plus(approximation.error), delta)
    far_actions, unlogged = unlogged_actions(statistics)
    worth = len(rows.log) / (1 + chi2) if math.isfinite(chi2) else 0.0
    diagnostics = Diagnostics(
        effective_transitions=worth,
        effective_episodes=statistics.episodes,
        transitions_to_halve=math.ceil(MORE_TO_HALVE * worth),
        spectral_radius=None if rows.tabular else found.fit.spectral_radius.item(),
        incompleteness=approximation.incompleteness,
        unlogged_visits=statistics.unlogged_visits,
        far_actions=far_actions,
        unseen_steps=approximation.coverage.unseen_steps,
        stray_episodes=approximation.coverage.stray_episodes,
        sampling_error=math.sqrt(sampling.variance),
        feature_error=math.sqrt(approximation.error.variance),
        eigenvalues=() if isinstance(rows.basis, StateTable) else geometry.leading_eigenvalues(found.fit.M),
        occupancy_weights=geometry.weight_quantiles(statistics.ratios),
        history_share=history_share(statistics),
        **shape,
    )
    raised = found.ridge if found.ridge > problem.ridge else 0.0
    better = "raise --effort" if rows.trained else "use learned features"
    missing = approximation.coverage.missing
    other = opinion.disagreement(found.value, error.variance)
    verdict = judge(
        Evidence(diagnostics, approximation.inexact, missing, unlogged, raised, risk, better, *other)
    )
    numbers: dict[str, Any] = {"chi2": chi2 if math.isfinite(chi2) else None, "ridge": found.ridge}
    numbers |= {"imagined": weighting.share, "diagnostics": diagnostics}
    if verdict.trust == "unsupported":
        return Estimate(_result(target, verdict, **numbers), None)
    numbers |= _interval(problem, found.value, error, delta) | {"bound": bound}
    numbers |= {"cross_checks": dict(opinion.checks), "risk": opinion.risk}
    held_out = torch.stack([rows.neighbours.at_validation(x) for x in (statistics.q, -statistics.residuals)])
    return Estimate(_result(target, verdict, **numbers), error, held_out.float().cpu())


def _interval(problem: Problem, value: float, error: Error, delta: float) -> dict[str, Any]:
    clip, width = problem.quantity.clip, half_width(error.variance, delta)
    return {"value": clip(value), "interval": (clip(clip(value) - width), clip(clip(value) + width))}


def _bounds(problem: Problem, sums: LogSums, delta: float) -> list[Bound | None]:
    """On rows that the features never saw. The held-out ones did choose a snapshot, which δ pays for."""
    rows = problem.rows
    moments, dim = sums.held_out if rows.trained else sums.seen, rows.basis.dim
    # The bounds are for unweighted rows.
    if moments is None or rows.basis.row_weights is not None:
        return [None] * len(problem.nu0)
    found = certificates(
        moments,
        problem.nu0,
        problem.quantity,
        delta / (len(SNAPSHOTS) if rows.trained else 1),
        longest=sums.longest,
        ridges=RIDGES if dim <= _WIDEST_SEARCH else (1.0,),
        # Each weight of a table is itself a value.
        omega=math.sqrt(dim) if rows.tabular else None,
    )
    return [Bound(**asdict(certificate)) if certificate else None for certificate in found]


def labels(target: Target) -> dict[str, Any]:
    """The fields of its result that say which policy it is."""
    copied = ("name", "step", "run", "path", "normalizer", "stochastic", "epsilon", "action_noise")
    return {field: getattr(target, field) for field in copied}


def _result(target: Target, verdict: Verdict, **numbers: Any) -> PolicyResult:
    return PolicyResult(
        trust=verdict.trust, reasons=verdict.reasons + target.notes, **labels(target), **numbers
    )
