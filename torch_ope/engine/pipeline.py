"""A whole evaluation, from a loaded log and policies to results."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray

from torch_ope import __version__, ranks
from torch_ope.data.environment import Environment
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.endings import EndingRule
from torch_ope.dynamics.rollouts import Simulator
from torch_ope.engine.cache import Cache, code_digest, features_key, is_known_code, policy_key
from torch_ope.engine.fits import RawFeatures
from torch_ope.engine.simulation import true_value
from torch_ope.engine.stages import estimate
from torch_ope.estimators.episodes import Episodes
from torch_ope.features.bases import Bases
from torch_ope.features.basis import Basis
from torch_ope.features.representation import Representation, name_of
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.repair import Quantity
from torch_ope.observations import Array
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.policies.memory import Carrier
from torch_ope.policies.target import Target
from torch_ope.progress import Advance, Stage
from torch_ope.results import LogSummary, PolicyResult, Results, Truth
from torch_ope.rows.neighbours import Neighbours
from torch_ope.spaces import Spaces
from torch_ope.uncertainty.assessment import Estimate, labels
from torch_ope.uncertainty.decisions import best_probabilities
from torch_ope.uncertainty.returns import logged_value
from torch_ope.uncertainty.sampling import joint_covariance, shared_covariance
from torch_ope.uncertainty.subgroups import start_groups

# So many episodes end at exactly the longest length only if the task stops there.
_FEWEST_FULL, _LEAST_FULL_SHARE = 10, 0.1
_SLACK = 3
VERSIONS = {"torch_ope": __version__, "torch": str(torch.__version__), "gymnasium": gymnasium.__version__}


def _joined(estimates: list[Estimate], quantity: Quantity) -> tuple[list[PolicyResult], NDArray[np.float64]]:
    """The results with each one's chance to be the best, and the covariance of their errors."""
    results, covariance = [each.result for each in estimates], np.zeros(2 * [len(estimates)])
    errors = {index: each.error for index, each in enumerate(estimates) if each.error is not None}
    if errors:
        among = np.ix_(list(errors), list(errors))
        covariance[among] = joint_covariance(list(errors.values())).cpu().numpy()
        values = [result.value for result in results if result.value is not None]
        for index, chance in zip(
            errors, best_probabilities(values, covariance[among], quantity.range), strict=True
        ):
            results[index] = replace(results[index], p_best=chance)
    return results, covariance


def _settings(options: EvaluateOptions, device: torch.device) -> dict[str, Any]:
    """Arrays and functions from Python have no place in a results file."""
    starts = options.starts if isinstance(options.starts, str | PathLike | None) else "an array"
    factory = options.factory and str(options.factory)
    settings = vars(options) | {"device": str(device), "starts": starts and str(starts), "factory": factory}
    functions = {name: name_of(value) for name, value in settings.items() if callable(value)}
    return copy.deepcopy(settings | functions) | {"effort": str(options.effort)}


def _solved_over(span: Horizon, log: Transitions) -> Horizon:
    """`span`, or a longer one if the task itself ends every episode within it, as one of fixed stages does.

    M̂ keeps time only roughly, so a horizon that cuts nothing off would still lose some of the last rewards.
    """
    if span.steps is None:
        return span
    lengths = np.bincount(log.episodes)
    longest = int(lengths.max())
    ended = log.terminated[lengths.cumsum()[lengths == longest] - 1]
    is_built_in = ended.all() and len(ended) >= max(_FEWEST_FULL, _LEAST_FULL_SHARE * len(lengths))
    if not (is_built_in and 1 < longest <= span.steps):
        return span
    return Horizon(max(span.steps, _SLACK * longest), span.gamma, ends_by=longest)


def context(log: Transitions, options: EvaluateOptions, device: torch.device) -> tuple[Any, ...]:
    """All that an estimate depends on, but for its policy and its features."""
    return log.digest, _settings(options, device), VERSIONS, code_digest()


class Pipeline:
    """What all the estimates from one log share. `log` must be in `spaces` already."""

    def __init__(
        self,
        log: Transitions,
        spaces: Spaces,
        environment: Environment | None,
        options: EvaluateOptions,
        device: torch.device,
    ) -> None:
        self.log, self.spaces, self.environment = log, spaces, environment
        self.options, self.device = options, device
        self.span = Horizon.of(options.horizon, options.gamma)
        quantity = Quantity.of(_solved_over(self.span, log), torch.as_tensor(log.rewards))
        self.quantity = replace(quantity, paid_once=not log.rewards[~log.terminated].any())
        self._groups = start_groups(log, options.by)
        self._neighbours = Neighbours(log, spaces, device)
        self._rule = None if options.terminates is None else EndingRule(options.terminates, log, device)

    @property
    def settings(self) -> dict[str, Any]:
        return _settings(self.options, self.device)

    @property
    def summary(self) -> LogSummary:
        log = self.log
        sizes, weighted = (len(log), len(log.first_rows)), log.propensities is not None
        return LogSummary(log.source, self.spaces.env, *sizes, self.quantity.range, log.notes, weighted)

    def _bases(self, features: Representation, lenders: list[Target]) -> Bases:
        return Bases(features, lenders, self.log, self.spaces, self.options.seed, self.device)

    @torch.no_grad()
    def basis(self, targets: list[Target], features: Representation) -> Basis:
        """The last policy's. It fails if the features cannot serve."""
        basis, _ = next(self._bases(features, targets).of(targets[::-1]))
        return basis

    def _key(self, features: Representation) -> str | None:
        """A hash of the features. None if they or the options run their user's code."""
        own = self.options.has_own_code or any(each.encoder is not None for each in features.learned)
        return None if own else features_key(features)

    def _fresh(
        self, targets: list[Target], wanted: list[Target], features: Representation, advance: Advance
    ) -> Iterator[Estimate]:
        """The estimates of those of `targets` that are `wanted`. The others may lend their networks."""
        if not wanted:
            return
        bases, simulator = self._bases(features, targets), self._simulator(features, targets)
        threadsafe = self._key(features) is not None and all(map(is_known_code, targets))
        yield from estimate(
            wanted, bases, simulator, self._neighbours, self.quantity, self.options, advance, threadsafe
        )

    def _restored(
        self, saved: dict[Target, Estimate], lenders: list[Target], features: Representation
    ) -> dict[str, Estimate]:
        """Saved estimates by name, with their policies' present labels and their fits' features."""
        found = {}
        for basis, served in self._bases(features, lenders).of(list(saved)):
            for target in served:
                result, raw = saved[target].result, RawFeatures(basis, self.spaces, self.device)
                result = replace(
                    result, **labels(target), fit=result.fit and replace(result.fit, features=raw)
                )
                found[target.name] = saved[target]._replace(result=result)
        return found

    def _simulator(self, features: Representation, targets: list[Target]) -> Simulator | None:
        options, span = self.options, self.span
        if features.model is None or not len(self._neighbours.validation):
            return None
        model = features.model.network(self.spaces, self.device)
        carrier = Carrier.of(self.spaces, targets)
        return Simulator(
            model, self.log, self.spaces.action, span, self._rule, carrier, options.tuning, options.seed
        )

    def truth(self, target: Target) -> Truth | None:
        options, span = self.options, self.span
        if not options.rollouts or self.environment is None or ranks.rank():
            return None
        return true_value(self.environment, target, span, options.rollouts, options.seed, self.device)

    @torch.no_grad()
    def estimates(
        self, targets: list[Target], features: Representation, stage: Stage, cached_in: Path | None = None
    ) -> list[Estimate]:
        """Those that the folder `cached_in` holds are read from it, and the others are added."""
        found: dict[str, Estimate] = {}
        cache, keys = None, {}
        # Ranks need not share a disk, and must all make the same passes.
        keeps = cached_in is not None and ranks.count() == 1 and not self._groups
        if keeps and (known := self._key(features)):
            assert cached_in is not None
            cache = Cache(cached_in, (context(self.log, self.options, self.device), known), self.device)
            keys = {target.name: key for target in targets if (key := policy_key(target))}
            saved = {t: kept for t in targets if t.name in keys and (kept := cache.get(keys[t.name]))}
            found = self._restored(saved, targets, features) if saved else {}
        wanted = [target for target in targets if target.name not in found]
        fresh = {
            e.result.name: e for e in self._fresh(targets, wanted, features, stage("Evaluating", len(wanted)))
        }
        advance = stage("Rolling out", len(wanted)) if self.options.rollouts else None
        for target in wanted:
            each = fresh[target.name]
            found[target.name] = each._replace(result=replace(each.result, truth=self.truth(target)))
            if cache and target.name in keys:
                cache.put(keys[target.name], found[target.name])
            if advance:
                advance(1)
        return [found[target.name] for target in targets]

    def results(self, estimates: list[Estimate], features: Representation) -> Results:
        settings = self.settings | {"features": features.name}
        if features.learned:
            settings["training"] = features.learned[0].training
        subgroups = {
            label: self._from_starts([each.subgroups[place] for each in estimates], among, settings)
            for place, (label, among) in enumerate(self._groups.items())
        }
        whole = self._from_starts(estimates, np.ones(len(self.log.first_rows), bool), settings)
        return replace(whole, subgroups=subgroups)

    def _from_starts(self, estimates: list[Estimate], among: Array, settings: dict[str, Any]) -> Results:
        """The results from the starts of the episodes flagged in `among`, with what those episodes earned."""
        found, covariance = _joined(estimates, self.quantity)
        log, options, logged = self.log, self.options, None
        if episodes := Episodes.of(log, self.span):
            paired = log.clusters is log.episodes and not options.bootstrap
            logged, error = logged_value(episodes, among, self.quantity, options.delta, paired)
            logged = replace(logged, logged_covariance=error.variance)
            for k, each in enumerate(estimates):
                if each.error:
                    found[k] = replace(found[k], logged_covariance=shared_covariance(each.error, error))
        summary = replace(self.summary, episodes=int(among.sum()))
        matrix = tuple(map(tuple, covariance.tolist()))
        return Results(tuple(found), summary, settings, dict(VERSIONS), matrix, logged)
