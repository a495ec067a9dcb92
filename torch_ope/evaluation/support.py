"""Whether imagined states and actions lie where the log has any. Learned features can hide that from χ²."""

import numpy as np
import torch
from torch import Tensor

from torch_ope.features.choices import Choices
from torch_ope.features.transition_model import TransitionModel, flat
from torch_ope.observations import thinned, to_tensors

QUERIES = 256
_NEIGHBOURS = 20_000
_USUAL = 0.99


def unseen_share(choices: Choices, model: TransitionModel, states: Tensor, actions: Tensor) -> float:
    """The share of pairs that are further from the log's nearest pair than 99% of its held-out rows are."""
    log = choices.log

    def logged(rows: np.ndarray) -> Tensor:
        return model.inputs(flat(to_tensors(log.observations[rows], choices.device)), choices.actions[rows])

    seen = logged(thinned(np.flatnonzero(~log.held_out), _NEIGHBOURS))
    held_out = logged(thinned(np.flatnonzero(log.held_out), 2 * QUERIES))
    usual, found = (torch.cdist(pairs, seen).amin(1) for pairs in (held_out, model.inputs(states, actions)))
    # Where states repeat exactly, the usual distance is 0 up to rounding.
    return (found > usual.quantile(_USUAL).clamp(min=0.05)).float().mean().item()
