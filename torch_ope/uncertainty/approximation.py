"""The error that comes from the features, and from the transition model that lends them rows.

No theorem gives it. It is read from rival fits, which would all agree if the features were Bellman-complete,
and from one-step errors on held-out rows. docs/intervals.md says how the constants were set.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, stable_fits
from torch_ope.modules import seeded
from torch_ope.observations import Array, thinned, to_tensors
from torch_ope.uncertainty.coverage import EARLY_STEPS, QUERIES, Novelty
from torch_ope.uncertainty.fit_statistics import Survey
from torch_ope.uncertainty.sampling import Error

_RIVALS = ("even features", "odd features", "first weights", "log alone", "model alone", "traced")
_ON_SAMPLE = ("first weights", "traced")
# Rivals share much of the estimate's error, and more so if no training has fitted the features to the task.
_LEARNED_RIVALS, _FIXED_RIVALS = 1.75, 3.0
# Where the features may be complete, a rival counts only beyond this many sampling errors.
_CHANCE = 3.0
_BELLMAN = 0.5
# One-step errors average out over episodes, but no further than over this many.
_MOST_EPISODES = 400
_USUAL_UNSEEN, _USUAL_STRAY = 0.05, 0.01
# A Bellman error below this share of Q̂ may come from float32 alone.
_ROUNDING = 1e-4


class Shortfall(NamedTuple):
    """`inexact` is whether the features are learned or shown to be incomplete. The rest are diagnostics."""

    error: Error
    inexact: bool
    incompleteness: float
    novelty: Novelty
    episodes: float


def _rivals(survey: Survey) -> dict[str, float]:
    """How far each rival's value is from the estimate, unless it diverges."""
    rows, nu0, quantity = survey.rows, survey.nu0, survey.estimator.quantity
    indicators, fitted, (found, _, sums, weighting) = rows.basis.indicators, survey.fitted, survey.fitted

    def valued(moments: Moments, start: Tensor = nu0, as_what: Quantity = quantity) -> float:
        [rival] = stable_fits(moments, start[None], indicators, found.ridge, as_what)
        return as_what.clip(rival.value) if rival else math.nan

    def on_sample(as_what: Quantity, whole: float) -> float:
        """A rival that saw only the sample is set against the estimator on those same rows."""
        value = valued(fitted.mixed(sums.parts[0]), nu0, as_what) if sums.parts else math.nan
        return as_what.clip(whole) if math.isnan(value) else value

    value, gaps = quantity.clip(found.value), {}
    if weighting and weighting.first:
        gaps["first weights"] = valued(weighting.mixed(weighting.first)) - on_sample(quantity, value)
    if weighting and weighting.imagined:
        gaps["log alone"] = valued(sums.total) - value
        # A trace of the log keeps its indicators free of the ridge.
        imagined = weighting.imagined.with_weight(1.0) + sums.total.with_weight(1e-3)
        gaps["model alone"] = valued(imagined) - value
    if rows.trained:
        # Trained features are redundant, so half of them should do nearly as well.
        columns = torch.arange(len(nu0), device=nu0.device)
        for parity, name in enumerate(_RIVALS[:2]):
            kept = columns[(columns < indicators) | (columns % 2 == parity)]
            gaps[name] = valued(fitted.mixed(sums.total).columns(kept), nu0[kept]) - value
    if survey.retraced:
        discounted = replace(quantity, span=Horizon(None, quantity.span.matching_gamma))
        whole = (nu0 @ survey.q_weights).item()
        gaps["traced"] = valued(survey.retraced, nu0, discounted) - on_sample(discounted, whole)
    return {name: size for name, size in gaps.items() if not math.isnan(size)}


def _novelty_in_one_step(survey: Survey, weights: Tensor) -> Novelty:
    """With no imagined steps: from the policy's actions at the start states, and after the judged rows."""
    rows, log, neighbours = survey.rows, survey.rows.log, survey.rows.neighbours

    def of(states: Array) -> Novelty:
        observations = to_tensors(states, rows.device)
        actions = rows.targets[survey.policy].sample(observations, rows.choices.space)
        return neighbours.novelty(observations, actions)

    weights, later = weights * rows.tensor(~log.terminated[neighbours.judged]), Novelty()
    with seeded(rows.choices.seed, rows.device):
        if weights.sum() > 0:
            typical = neighbours.judged[torch.multinomial(weights, QUERIES, replacement=True).cpu().numpy()]
            later = of(log.next_observations[typical])
        first = of(thinned(log.starts, QUERIES))
    # Each later step is taken for another chance to stray.
    chance, chances = max(later.stray_episodes - _USUAL_STRAY, 0), min(survey.steps, EARLY_STEPS) - 1
    return Novelty(later.unseen_steps, 1 - (1 - first.stray_episodes) * (1 - chance) ** chances)


def _step_variance(survey: Survey, weights: Tensor, bellman: float, episodes: float) -> float:
    """From the one-step errors of the model and of the features, each by its share of the fit."""
    weighting, share, model = survey.fitted.weighting, 0.0, 0.0
    if weighting and weighting.model_errors is not None:
        share, model = weighting.share, (weights @ weighting.model_errors).item()
    each = math.hypot(share * model, (1 - share) * _BELLMAN * bellman)
    return (survey.steps * each) ** 2 * (1 / episodes + 1 / _MOST_EPISODES)


def shortfall(survey: Survey, sampling_variance: float) -> Shortfall:
    rows, logged, q_weights, weighting = survey.rows, survey.logged, survey.q_weights, survey.fitted.weighting
    sums = survey.fitted.gathered
    episodes = (sums.cluster_weights.sum() ** 2 / sums.cluster_weights.square().sum()).item()
    q_mean = (q_weights @ logged.features / logged.weight).item()
    q_square = max((q_weights @ logged.gram @ q_weights / logged.weight).item(), 0.0)
    # The fit gives no value to what follows an unlogged action, where a typical one is due.
    own = survey.unlogged_visits**2 * q_square
    if rows.tabular or not len(rows.neighbours.judged):
        return Shortfall(Error(q_weights.new_zeros(len(_RIVALS)), own), False, 0.0, Novelty(), episodes)

    weights = rows.neighbours.at_judged(survey.weights)
    weights = weights / weights.sum()
    bellman = rows.neighbours.bellman_error(survey.residuals, weights)
    bellman *= bellman > _ROUNDING * math.sqrt(q_square)
    inexact = rows.trained or bellman > 0
    own += _step_variance(survey, weights, bellman, episodes)

    novelty = weighting.novelty if weighting else None
    if novelty is None:
        novelty = _novelty_in_one_step(survey, weights) if inexact else Novelty()
    # At a step unlike the log, the reward could be any that the log shows.
    unseen_steps = max(novelty.unseen_steps - _USUAL_UNSEEN, 0) * survey.estimator.quantity.span.length
    own += (unseen_steps * float(rows.log.rewards.std())) ** 2
    # After a stray step, the value could be any.
    q_variance = max(q_square - q_mean**2, 0)
    own += novelty.stray_episodes**2 * q_variance

    gaps = _rivals(survey)
    terms = q_weights.new_tensor([gaps.get(name, 0.0) for name in _RIVALS])
    if not inexact:
        fewer = len(rows.log) / sums.parts[0].rows if sums.parts else 1.0
        noise = sampling_variance * terms.new_tensor([fewer if name in _ON_SAMPLE else 1 for name in _RIVALS])
        terms = terms.sign() * (terms.square() - _CHANCE**2 * noise).clamp(min=0).sqrt()
    terms *= (_LEARNED_RIVALS if rows.trained else _FIXED_RIVALS) / math.sqrt(max(len(gaps), 1))

    incompleteness = bellman and bellman / math.sqrt(bellman**2 + q_variance)
    return Shortfall(Error(terms, own), inexact, incompleteness, novelty, episodes)
