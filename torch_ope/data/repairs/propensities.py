"""A propensity score that is the probability of treatment in every row, and not of the action taken."""

import numpy as np

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array


def _deviations(errors: Array) -> float:
    """How many standard errors their mean lies from 0."""
    return float(abs(errors.sum()) / max(np.linalg.norm(errors), 1e-9))


def check_propensities(log: Transitions) -> None:
    """With two actions, refuse propensities that predict one of them but do not weigh the other's rows."""
    scores, actions = log.propensities, log.actions.ravel()
    if scores is None or len(actions) != len(log) or len(kinds := np.unique(actions)) != 2:
        return
    for kind in kinds:
        errors = (actions == kind) - scores
        # True propensities give the rows of each action inverse weights that sum to the number of rows.
        weighs_the_other = _deviations((actions != kind) / scores - 1) < 5
        if not weighs_the_other and max(_deviations(errors), _deviations(errors * scores)) < 3:
            name = log.codebook.actions[kind] if log.codebook and log.codebook.actions else kind.item()
            cause = (
                f"its propensities are the probability of action {name!r} even in rows that took the other"
            )
            remedy = "Give 1 minus the propensity in those rows, or pass --columns '{propensity: null}'"
            raise InputError(log.source, cause, remedy)
