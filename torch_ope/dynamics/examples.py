"""What the transition model learns from."""

import numpy as np
import torch

from torch_ope import ranks
from torch_ope.data.blocks import BLOCK_ROWS, rows_of, sampled_blocks
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.model import TransitionModel
from torch_ope.observations import flat, thinned, to_device, to_tensors

_PROBE_ROWS = 8192
# Training draws about a million rows in all, and holds their states in float64.
_MOST_BLOCKS, _FEWEST_BLOCKS, _RESIDENT_BYTES = 128, 25, 2**28


class Examples:
    """The log's rows, or a sample of a large log's, as inputs and targets. It adapts the `model` to them.

    `own` are the rows that this rank trains on, `batch` at a time.
    """

    def __init__(self, model: TransitionModel, log: Transitions, device: torch.device) -> None:
        fitting = _RESIDENT_BYTES // (8 * model.states.dim * BLOCK_ROWS)
        rows = rows_of(sampled_blocks(log, min(max(fitting, _FEWEST_BLOCKS), _MOST_BLOCKS)), log)
        states, following = (
            flat(to_tensors(x[rows], device)) for x in (log.observations, log.next_observations)
        )
        actions, rewards, live = (
            to_device(x[rows], device) for x in (log.actions, log.rewards, ~log.terminated)
        )
        stepped = model.adapt(states, actions, rewards, following, live)

        self.inputs = model.inputs(states, actions)
        # An ending's reward is often unlike the others, so it has an output of its own.
        self.known = torch.cat([stepped[:, None].expand_as(states), live[:, None]], 1).float()
        outcomes = model.outcomes(torch.cat([following - states, rewards[:, None]], 1))
        self.outcomes = torch.where(self.known > 0, outcomes, 0.0)
        offsets, self.slack = (self.known * part for part in model.censoring(following))
        self.targets = self.outcomes + offsets
        self.censored = self.slack.any(0).nonzero()[:, 0]
        self.endings = torch.stack([~live, ~stepped, rewards / model.reward_unit], 1).float()
        seen, held_out = (np.flatnonzero(log.held_out[rows] == held) for held in (False, True))
        self.own = to_device(np.array_split(seen, ranks.count())[ranks.rank()], device)
        self.held_out = to_device(thinned(held_out, _PROBE_ROWS).copy(), device)
        self.batch = max(min(len(log) // 32, 512) // ranks.count(), 128)
