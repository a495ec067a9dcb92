"""The error that comes from the features, and from the transition model that lends them rows.

No theorem gives it. docs/intervals.md says how each term was measured.
"""

import math
from typing import NamedTuple

from torch import Tensor

from torch_ope.rows.imagined import Imagined
from torch_ope.rows.neighbours import Coverage
from torch_ope.uncertainty.coverage import one_step_coverage
from torch_ope.uncertainty.fit_statistics import FitStatistics
from torch_ope.uncertainty.sampling import Error
from torch_ope.uncertainty.sensitivity import ALTERNATIVES, ON_SAMPLE

# Where the features may be complete, an alternative fit counts only beyond this many sampling errors.
_CHANCE = 3.0
# One-step errors average out over episodes, but no further than over this many.
_MOST_EPISODES = 400
_USUAL_UNSEEN = 0.05
# An imputed action's value may be off by this share of a typical TD error.
_IMPUTED_ERROR = 0.1
# A Bellman error below this share of Q̂ may come from float32 alone.
_ROUNDING = 1e-4


class Approximation(NamedTuple):
    """`inexact` is whether the features are learned or shown to be incomplete. The rest are diagnostics."""

    error: Error
    inexact: bool
    incompleteness: float
    coverage: Coverage


def approximation_error(statistics: FitStatistics, gaps: dict[str, float], sampling: Error) -> Approximation:
    rows, imagined = statistics.problem.rows, statistics.problem.imagined[statistics.policy]
    q_square, q_variance = statistics.q_moments
    # The fit gives no value to what follows an unlogged action, where a typical one is due.
    own = statistics.unlogged_visits**2 * q_square
    if rows.tabular or not len(rows.neighbours.validation):
        own += (_IMPUTED_ERROR * statistics.imputed_visits) ** 2 * statistics.residuals.square().mean().item()
        coverage = Coverage(
            statistics.imputed_visits / statistics.steps, 0.0, "those actions in those states"
        )
        return Approximation(Error(statistics.nu0.new_zeros(len(ALTERNATIVES)), own), False, 0.0, coverage)

    bellman = rows.neighbours.bellman_error(statistics.residuals, statistics.validation_weights)
    bellman *= bellman > _ROUNDING * math.sqrt(q_square)
    inexact = rows.trained or bellman > 0 or imagined is not None
    coverage = imagined.coverage if imagined else one_step_coverage(statistics) if inexact else Coverage()
    own += (
        _model_error(statistics, imagined) if imagined else _feature_error(statistics, bellman, coverage)
    ) ** 2
    # A fit to one kind of rows counts as far as the estimate uses them, and the log's only where it has any.
    share = statistics.fitted.weighting.share
    telling = {"log alone": (1 - share) * (1 - coverage.unseen_steps), "model alone": math.sqrt(share)}
    gaps = {name: gap * telling.get(name, 1.0) for name, gap in gaps.items()}
    shared = _sensitivity(statistics, gaps, 0.0 if inexact else sampling.variance)
    incompleteness = bellman and bellman / math.sqrt(bellman**2 + q_variance)
    return Approximation(Error(shared, own), inexact, incompleteness, coverage)


def _model_error(statistics: FitStatistics, imagined: Imagined) -> float:
    """From what the members disagree on, what they may all get wrong, and steps that are off the log."""
    problem, tuning, simulator = statistics.problem, statistics.problem.tuning, imagined.simulator
    disputed = tuning.disputed_error * imagined.value_disagreement(problem.rows.basis, statistics.q_weights)
    length, shared = problem.quantity.span.length, _shared_error(statistics, imagined)
    unseen = length * max(imagined.coverage.unseen_steps - _USUAL_UNSEEN, 0)
    off_log = tuning.off_log_error * simulator.stake * math.hypot(unseen, imagined.steps_off_the_log) / 3
    return statistics.fitted.weighting.share * math.hypot(disputed, shared, off_log)


def _shared_error(statistics: FitStatistics, imagined: Imagined) -> float:
    """A model errs by a part of what a policy achieves: its value's distance from that of a failure.

    It does so less where the log is dense, and hardly at all where its errors are lost in a step's noise.
    """
    quantity, tuning, simulator = statistics.problem.quantity, statistics.problem.tuning, imagined.simulator
    value = quantity.clip(statistics.fitted.found.value)
    failures = [simulator.floor * quantity.span.length] + [0.0] * simulator.can_end
    achieved = min(abs(value - failure) for failure in failures)
    telling = math.hypot(tuning.telling_disagreement, tuning.hidden_by_noise * imagined.randomness)
    rough = (imagined.disagreement / telling) ** 4
    sparse = math.pow(imagined.coverage.sparse_steps, tuning.sparse_power)
    return tuning.shared_error * achieved * sparse * rough / (1 + rough)


def _feature_error(statistics: FitStatistics, bellman: float, coverage: Coverage) -> float:
    """With no model: from the one-step Bellman error, and from the steps that are unlike the log."""
    problem, averaged = statistics.problem, math.sqrt(1 / statistics.episodes + 1 / _MOST_EPISODES)
    one_step = problem.tuning.one_step_error * statistics.steps * bellman * averaged
    # At an unseen step the reward could be any that the log shows. After a stray one, so could the value.
    unseen_steps = max(coverage.unseen_steps - _USUAL_UNSEEN, 0) * problem.quantity.span.length
    rewards = unseen_steps * float(problem.rows.log.rewards.std())
    values = coverage.stray_episodes * math.sqrt(statistics.q_moments[1])
    return math.hypot(one_step, problem.tuning.off_log_error * math.hypot(rewards, values))


def _sensitivity(statistics: FitStatistics, gaps: dict[str, float], noise: float) -> Tensor:
    """A term for each alternative fit, less what a sampling variance of `noise` could explain."""
    rows, tuning, parts = statistics.problem.rows, statistics.problem.tuning, statistics.fitted.sums.parts
    terms = statistics.nu0.new_tensor([gaps.get(name, 0.0) for name in ALTERNATIVES])
    fewer = len(rows.log) / parts[0].rows if parts else 1.0
    chance = (
        _CHANCE**2 * noise * terms.new_tensor([fewer if name in ON_SAMPLE else 1 for name in ALTERNATIVES])
    )
    # Alternatives share much of the estimate's error, and more so if no training fitted the features to the
    # task.
    multiple = tuning.learned_sensitivity if rows.trained else tuning.fixed_sensitivity
    return (
        terms.sign() * (terms.square() - chance).clamp(min=0).sqrt() * multiple / math.sqrt(max(len(gaps), 1))
    )
