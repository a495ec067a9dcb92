"""One evaluation's stages in order, from trained networks to each policy's estimate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch_ope.dynamics.rollouts import Simulator
from torch_ope.engine.fits import PolicyFit, RawFeatures
from torch_ope.estimators.linear_fqi import linear_fqi
from torch_ope.estimators.protocol import Estimator, LinearFit, Problem
from torch_ope.estimators.reweighted import reweighted_fqi
from torch_ope.features.bases import Bases
from torch_ope.features.target_actions import TargetActions
from torch_ope.linear.repair import Quantity
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.policies.target import Target
from torch_ope.progress import Advance
from torch_ope.rows.feature_rows import FeatureRows, group_size
from torch_ope.rows.imagined import Imagined
from torch_ope.rows.neighbours import Neighbours
from torch_ope.uncertainty.assessment import Estimate, assess

# Policies that are imagined together share each product, and their rollouts must all fit in memory.
_IMAGINED_TOGETHER = 16


def estimate(
    targets: list[Target],
    bases: Bases,
    simulator: Simulator | None,
    neighbours: Neighbours,
    quantity: Quantity,
    options: EvaluateOptions,
    advance: Advance,
) -> Iterator[Estimate]:
    """Imagine, summarise, solve and assess, for as many policies at a time as can share the work."""
    log, space, device, tuning = bases.log, bases.spaces.action, bases.device, options.tuning
    for together in _groups(targets, _IMAGINED_TOGETHER if simulator else len(targets)):
        imagined = _imagine(together, simulator, neighbours)
        for basis, served in bases.of(together):
            for group in _groups(served, group_size(basis, log, device)):
                actions = TargetActions(log, space, group, options.seed, tuning, device)
                rows = FeatureRows(actions, basis, neighbours)
                ridge = options.ridge or (tuning.ridge if rows.trained else tuning.fixed_ridge)
                own = [imagined.get(target) for target in group]
                problem = Problem(rows, rows.nu0(), own, quantity, ridge, tuning, advance)
                fits = _estimator(options, rows)(problem)
                raw = RawFeatures(basis, bases.spaces, device)
                yield from _with_fits(
                    assess(problem, fits, options.delta, options.bootstrap), fits, problem, raw
                )
                del rows, problem, fits


def _with_fits(
    estimates: list[Estimate], fits: Sequence[object], problem: Problem, features: RawFeatures
) -> Iterator[Estimate]:
    for each, fit, nu0 in zip(estimates, fits, problem.nu0, strict=True):
        if isinstance(fit, LinearFit) and each.result.value is not None:
            kept = PolicyFit.of(fit.found.fit, nu0, problem.quantity.span, features)
            each = each._replace(result=replace(each.result, fit=kept))
        yield each


def _groups(targets: list[Target], size: int) -> list[list[Target]]:
    return [targets[first : first + size] for first in range(0, len(targets), size)]


def _imagine(
    targets: list[Target], simulator: Simulator | None, neighbours: Neighbours
) -> dict[Target, Imagined]:
    if simulator is None:
        return {}
    pairs = zip(targets, simulator.rollouts(targets), strict=True)
    return {target: Imagined.of(simulator, rollouts, neighbours) for target, rollouts in pairs if rollouts}


def _estimator(options: EvaluateOptions, rows: FeatureRows) -> Estimator:
    # With a column for each state and action, weights cancel and the plain fit is exact.
    return options.estimator or (reweighted_fqi if options.reweight and not rows.tabular else linear_fqi)
