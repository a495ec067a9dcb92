"""What the transition model learns from."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from torch_ope import ranks
from torch_ope.data.blocks import BLOCK_ROWS, rows_of, sampled_blocks
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.model import TransitionModel
from torch_ope.observations import flat, thinned, to_device, to_tensors

_PROBE_ROWS = 8192
# Training draws about a million rows in all, and holds their states in float64.
_MOST_BLOCKS, _FEWEST_BLOCKS, _RESIDENT_BYTES = 128, 25, 2**28


class Columns(NamedTuple):
    """Standardised `outcomes` (s′ − s, r), where they are `known`. Uncensored, they are `targets` ± `slack`.

    `endings` are whether the episode ended, whether the limits do not explain that, and the reward.
    """

    inputs: Tensor
    outcomes: Tensor
    known: Tensor
    targets: Tensor
    slack: Tensor
    endings: Tensor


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

        # An ending's reward is often unlike the others, so it has an output of its own.
        known = torch.cat([stepped[:, None].expand_as(states), live[:, None]], 1).float()
        outcomes = model.outcomes(torch.cat([following - states, rewards[:, None]], 1))
        outcomes = torch.where(known > 0, outcomes, 0.0)
        offsets, slack = (known * part for part in model.censoring(following))
        endings = torch.stack([~live, ~stepped, rewards / model.reward_unit], 1).float()
        columns = Columns(model.inputs(states, actions), outcomes, known, outcomes + offsets, slack, endings)
        # A batch's rows are scattered, and so are quickest to fetch whole.
        self.table, self._widths = torch.cat(columns, 1), [column.shape[1] for column in columns]
        self.censored = slack.any(0).nonzero()[:, 0]
        seen, held_out = (np.flatnonzero(log.held_out[rows] == held) for held in (False, True))
        self.own = to_device(np.array_split(seen, ranks.count())[ranks.rank()], device)
        self.held_out = to_device(thinned(held_out, _PROBE_ROWS).copy(), device)
        self.batch = max(min(len(log) // 32, 512) // ranks.count(), 128)

    def at(self, rows: Tensor) -> Columns:
        return Columns(*embedding(rows, self.table).split(self._widths, -1))
