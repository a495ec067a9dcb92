"""Each logged episode's importance weights under each policy, which `wis`, `pdis` and `dr` share."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from torch_ope.data.blocks import BLOCK_ROWS, runs
from torch_ope.data.transitions import Transitions
from torch_ope.estimators.episodes import Episodes
from torch_ope.estimators.propensities import estimated_propensities
from torch_ope.estimators.protocol import PointEstimate, Problem
from torch_ope.linear.horizon import Horizon
from torch_ope.observations import Array, fields, to_tensors
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.neighbours import Neighbours

# A larger log gives a sample of its episodes.
_MOST_ROWS = 2**17
# Propensities are estimated from vectors, and not from images.
_WIDEST = 512
FEWEST_EPISODES = 30


@dataclass(frozen=True, eq=False)
class Importance:
    """`weights` are Π π(a | s) / b(a | s) over each of the `episodes`' rows and those before it."""

    episodes: Episodes
    weights: Array

    @property
    def final(self) -> Array:
        """Each whole episode's weight."""
        return self.weights[self.episodes.lasts]

    @property
    def effective_sample_size(self) -> float:
        shares = self.final / max(self.final.sum(), 1e-300)
        return float(1 / (shares @ shares)) if shares.any() else 0.0


def mean_of(terms: Array) -> PointEstimate:
    """From one independent term an episode."""
    return PointEstimate(float(terms.mean()), float(terms.std(ddof=1) / len(terms) ** 0.5))


_KNOWN = WeakKeyDictionary[FeatureRows, list[Importance]]()
# All the policies of a job share its neighbours, its log and its span.
_LOGGED = WeakKeyDictionary[Neighbours, tuple[Episodes, Array] | None]()


def importance(problem: Problem) -> list[Importance]:
    """One for each policy; or none, unless the log has episodes of discrete actions that can be weighted."""
    if problem.rows not in _KNOWN:
        _KNOWN[problem.rows] = _weighted(problem)
    return _KNOWN[problem.rows]


def _logged(log: Transitions, span: Horizon) -> tuple[Episodes, Array] | None:
    """The episodes to weight, and the propensities at their rows."""
    if not log.is_of_decisions or len(log.first_rows) < FEWEST_EPISODES or log.breaks.any():
        return None
    if (episodes := Episodes.of(log, span, -(-len(log) // _MOST_ROWS))) is None:
        return None
    if log.propensities is not None:
        return episodes, log.propensities[episodes.rows]
    if sum(part.size for part in fields(log.observations[:1]).values()) > _WIDEST:
        return None
    return episodes, estimated_propensities(log, episodes.rows)


def _weighted(problem: Problem) -> list[Importance]:
    rows, span = problem.rows, problem.quantity.span
    log, actions, device = rows.log, rows.actions, rows.device
    if rows.neighbours not in _LOGGED:
        _LOGGED[rows.neighbours] = _logged(log, span)
    if (logged := _LOGGED[rows.neighbours]) is None:
        return []
    episodes, behaviour = logged

    def chances(rows: Array) -> Array:
        choices = actions.at(to_tensors(log.observations[rows], device), 1, int(rows[0]))
        return np.stack([c.numpy(force=True)[np.arange(len(rows)), log.actions[rows]] for c in choices])

    weights = np.concatenate([chances(rows) for rows in runs(episodes.rows, BLOCK_ROWS)], 1) / behaviour
    if log.propensities is None:
        # A rare action that the log lacks takes a little from the ratios' mean of 1, and that would compound.
        weights /= weights.mean(1, keepdims=True).clip(0.95, 1.05)
    by_step = np.split(np.argsort(episodes.steps, kind="stable"), np.bincount(episodes.steps).cumsum()[:-1])
    for places in by_step[1:]:
        weights[:, places] = (weights[:, places] * weights[:, places - 1]).clip(max=1e100)
    return [Importance(episodes, own) for own in weights]
