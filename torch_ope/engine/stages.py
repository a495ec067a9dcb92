"""One evaluation's stages in order, from trained networks to each policy's estimate."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from torch_ope.dynamics.rollouts import Simulator
from torch_ope.engine.fits import PolicyFit, RawFeatures
from torch_ope.estimators.linear_fqi import linear_fqi
from torch_ope.estimators.protocol import Estimator, LinearFit, Problem
from torch_ope.estimators.reweighted import reweighted_fqi
from torch_ope.features.bases import Bases
from torch_ope.features.basis import Basis
from torch_ope.features.one_hot import OneHot
from torch_ope.features.target_actions import TargetActions
from torch_ope.linear.repair import Quantity
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.pairing import lanes, paired, side_by_side
from torch_ope.policies.target import Target
from torch_ope.progress import Advance
from torch_ope.rows.feature_rows import FeatureRows, group_size
from torch_ope.rows.imagined import Imagined
from torch_ope.rows.neighbours import Neighbours
from torch_ope.uncertainty.assessment import Estimate, assess
from torch_ope.uncertainty.subgroups import from_starts, start_groups

# Policies that are imagined together share each product, and their rollouts must all fit in memory.
_IMAGINED_TOGETHER = 16
# Wider features make products that torch shares out well itself, and matrices too large to hold twice.
_WIDEST_PAIRED = 512


def estimate(
    targets: list[Target],
    bases: Bases,
    simulator: Simulator | None,
    neighbours: Neighbours,
    quantity: Quantity,
    options: EvaluateOptions,
    advance: Advance,
    threadsafe: bool,
) -> Iterator[Estimate]:
    """Imagine, summarise, solve and assess, for as many policies at a time as can share the work.

    If the policies, features and options are all `threadsafe`, two threads share out the policies.
    """
    log, space, device, tuning = bases.log, bases.spaces.action, bases.device, options.tuning

    def solved(basis: Basis, group: list[Target], imagined: dict[Target, Imagined]) -> list[Estimate]:
        actions = TargetActions(log, space, group, options.seed, tuning, device, basis.row_weights)
        rows = FeatureRows(actions, basis, neighbours)
        ridge = options.ridge or (tuning.ridge if rows.trained else tuning.fixed_ridge)
        own = [imagined.get(target) for target in group]
        problem = Problem(rows, rows.nu0(), own, quantity, ridge, tuning, advance)
        return list(_solved(problem, options, RawFeatures(basis, bases.spaces, device)))

    for together in _groups(targets, _IMAGINED_TOGETHER if simulator else len(targets)):
        with paired(device, threadsafe and len(together) > 1):
            found = side_by_side([partial(_imagine, own, simulator, neighbours) for own in _shares(together)])
        imagined, served = dict(ChainMap(*found)), list(bases.of(together))
        narrow = all(basis.dim <= _WIDEST_PAIRED and not isinstance(basis, OneHot) for basis, _ in served)
        with paired(device, threadsafe and narrow and len(together) > 1):
            found = side_by_side(
                [
                    partial(solved, basis, group, imagined)
                    for basis, own in served
                    for share in (_shares(own) if len(served) == 1 else [own])
                    for group in _groups(share, -(-group_size(basis, log, device) // lanes()))
                ]
            )
        yield from chain(*found)


def _solved(problem: Problem, options: EvaluateOptions, features: RawFeatures) -> Iterator[Estimate]:
    """From all the start states, with each fit kept, and again from each subgroup of them."""
    estimator, groups = _estimator(options, problem.rows), start_groups(problem.rows.log, options.by)
    narrowed = (from_starts(problem, among) for among in groups.values())
    subgroups = [assess(each, estimator(each), options.delta, options.bootstrap) for each in narrowed]
    fits = estimator(problem)
    for k, each in enumerate(assess(problem, fits, options.delta, options.bootstrap)):
        if isinstance(fit := fits[k], LinearFit) and each.result.value is not None:
            kept = PolicyFit.of(fit.found.fit, problem.nu0[k], problem.quantity.span, features)
            each = each._replace(result=replace(each.result, fit=kept))
        yield each._replace(subgroups=tuple(group[k] for group in subgroups))


def _groups(targets: list[Target], size: int) -> list[list[Target]]:
    return [targets[first : first + size] for first in range(0, len(targets), size)]


def _shares(targets: list[Target]) -> list[list[Target]]:
    return _groups(targets, -(-len(targets) // lanes()))


def _imagine(
    targets: list[Target], simulator: Simulator | None, neighbours: Neighbours
) -> dict[Target, Imagined]:
    if simulator is None:
        return {}
    pairs = zip(targets, simulator.rollouts(targets), strict=True)
    return {target: Imagined.of(simulator, target, own, neighbours) for target, own in pairs if own}


def _estimator(options: EvaluateOptions, rows: FeatureRows) -> Estimator:
    # With a column for each state and action, all weights but the propensities' cancel.
    wanted = options.reweight and (not rows.tabular or rows.log.propensities is not None)
    return options.estimator or (
        reweighted_fqi if wanted or rows.basis.row_weights is not None else linear_fqi
    )
