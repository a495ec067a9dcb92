"""Nearness between states and actions in the log's own coordinates, which no choice of features can hide."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import rows_of, sampled_blocks
from torch_ope.data.transitions import Transitions
from torch_ope.encoders import Part, Standardize, action_encoder
from torch_ope.observations import Array, Observations, each, fields, flat, thinned, to_tensors
from torch_ope.spaces import Spaces

QUERIES = 256
# An episode counts as stray by this many of its first steps, at most.
EARLY_STEPS = 64
# A larger log is read whole once. Its weights and its checks come from this many of its blocks.
SAMPLE_BLOCKS = 25
_VALIDATION_ROWS, _REFERENCE_ROWS, _NEAREST = 4096, 20_000, 8
_AT_ONCE = 64
_USUAL = 0.99
# A step this many times further from the log than is usual is no longer a matter of chance.
ASTRAY = 2.0
# Wider observations, such as images, are projected at random, and then count as this many coordinates.
_WIDEST, _PROJECTED, _PROJECTED_WEIGHT = 512, 64, 8
# How many standard errors of the neighbours' agreement are put down to chance.
_CHANCE = 3.0


Pairs = tuple[Observations, Tensor]
"""A batch of observations, and the actions taken there."""


class Coverage(NamedTuple):
    """The shares of a policy's steps that are unlike the log, and of its episodes that soon go far from it.

    All that follows a stray step is a guess, even where it is guessed to lie in the log. `missing` says in
    words which rows the log lacks. `sparse_steps` are further from the log than half of its own rows are.
    """

    unseen_steps: float = 0.0
    stray_episodes: float = 0.0
    missing: str = ""
    sparse_steps: float = 0.0


class Neighbours:
    """Held-out `validation` rows are set against a reference sample of the others.

    `rows` is both, in order.
    """

    def __init__(self, log: Transitions, spaces: Spaces, device: torch.device) -> None:
        self._log, self._spaces, self._device = log, spaces, device
        sample = rows_of(sampled_blocks(log, SAMPLE_BLOCKS), log)
        self.validation = thinned(sample[log.held_out[sample]], _VALIDATION_ROWS)
        self._reference = thinned(sample[~log.held_out[sample]], _REFERENCE_ROWS)
        self.rows = np.union1d(self.validation, self._reference)

    @cached_property
    def _projection(self) -> Tensor | None:
        size = sum(part.size for part in fields(self._log.observations[:1]).values())
        if size <= _WIDEST:
            return None
        return torch.randn(size, _PROJECTED, generator=torch.Generator().manual_seed(0)).to(self._device)

    def _coordinates(self, observations: Observations) -> Tensor:
        states = flat(observations)
        return states if self._projection is None else states.float() @ self._projection

    def _logged(self, rows: Array) -> tuple[Tensor, Tensor]:
        batches = (self._log.observations[part] for part in np.array_split(rows, len(rows) // 1024 + 1))
        states = torch.cat([self._coordinates(to_tensors(batch, self._device)) for batch in batches])
        return states, torch.as_tensor(self._log.actions[rows], device=self._device)

    @cached_property
    def _scales(self) -> tuple[Standardize, Part, Tensor]:
        """For states and for actions, and the reference rows in those units."""
        states, actions = self._logged(self._reference)
        of_states = Standardize(states.shape[1]).to(self._device)
        of_actions = action_encoder(self._spaces.action).to(self._device)
        of_states.adapt(states)
        of_actions.adapt(actions)
        if self._projection is not None:
            of_states.scale.mul_(math.sqrt(_PROJECTED / _PROJECTED_WEIGHT))
        return of_states, of_actions, torch.cat([of_states(states), of_actions(actions)], 1)

    def _nearest(self, states: Tensor, actions: Tensor, places: int = 0) -> tuple[Tensor, Tensor]:
        """The distance to the nearest reference row [n], and where the nearest few are [n, places]."""
        of_states, of_actions, reference = self._scales
        pairs, lengths = torch.cat([of_states(states), of_actions(actions)], 1), reference.square().sum(1)
        # Squared distances but for each pair's own length. One small table serves, and so stays in the cache.
        table = pairs.new_empty(_AT_ONCE if pairs.is_cpu else 4 * QUERIES, len(reference))
        tables = (
            torch.addmm(lengths, part, reference.T, alpha=-2, out=table[: len(part)])
            for part in pairs.split(len(table))
        )
        if not places:
            least, found = torch.cat([part.amin(1) for part in tables]), pairs.new_empty(0)
        else:
            nearest = (part.topk(min(places, len(reference)), largest=False) for part in tables)
            squares, found = map(torch.cat, zip(*nearest, strict=True))
            least = squares[:, 0]
        return (least + pairs.square().sum(1)).clamp(min=0).sqrt(), found

    @cached_property
    def _of_validation(self) -> tuple[Tensor, Tensor]:
        return self._nearest(*self._logged(self.validation), _NEAREST)

    @property
    def matches(self) -> tuple[Array, Array]:
        """The places among `rows` of the validation rows [n], and of each one's nearest [n, m]."""
        reference = np.searchsorted(self.rows, self._reference)
        return np.searchsorted(self.rows, self.validation), reference[self._of_validation[1].cpu().numpy()]

    @cached_property
    def _usual(self) -> tuple[Tensor, Tensor]:
        """The distances from the reference that half of the validation rows keep to, and that 99% do."""
        # Where states repeat exactly, they are 0 up to rounding.
        median, most = (self._of_validation[0].quantile(share).clamp(min=0.05) for share in (0.5, _USUAL))
        return median, most

    def remoteness(self, observations: Observations, actions: Tensor) -> Tensor:
        """Each pair's distance from the reference, over that which 99% of the validation rows keep to."""
        return self._nearest(self._coordinates(observations), actions)[0] / self._usual[1]

    def coverage(self, typical: Pairs, early: Pairs, episodes: Tensor, reached: Tensor) -> Coverage:
        """From a policy's `typical` steps, and the `early` ones of `episodes` that are numbered from 0.

        `reached` is each early step's chance to be taken.
        """
        usual, first = self.remoteness(*typical), self.remoteness(*early) if len(episodes) else reached
        worst = reached.new_zeros(int(episodes.max()) + 1 if len(episodes) else 1)
        stray = worst.scatter_reduce_(0, episodes, (first > ASTRAY) * reached, "amax").mean().item()
        unseen, sparse = ((usual > x).float().mean().item() for x in (1, self._usual[0] / self._usual[1]))
        pairs, remoteness = (early, first) if stray > unseen else (typical, usual)
        return Coverage(unseen, stray, self._missing(pairs, remoteness), sparse)

    def _missing(self, pairs: Pairs, remoteness: Tensor) -> str:
        """Names the two coordinates in which a typical one of the remote pairs is furthest from the log."""
        if not len(remote := (remoteness > 1).nonzero()[:, 0]):
            return ""
        place = remote[remoteness[remote].argsort()[len(remote) // 2], None]
        states, actions = self._coordinates(each(lambda part: part[place], pairs[0])), pairs[1][place]
        of_states, of_actions, reference = self._scales
        nearest = reference[self._nearest(states, actions, 1)[1][0, 0]]
        gaps = (torch.cat([of_states(states), of_actions(actions)], 1)[0] - nearest).abs()
        state_gaps, action_gaps = gaps.split([of_states.dim, of_actions.dim])
        coordinate, moved = (
            int(state_gaps.argmax()),
            int(action_gaps.argmax() if actions.is_floating_point() else actions),
        )
        continuous = actions.is_floating_point()
        action = f"action[{moved}] near {actions.flatten()[moved]:.3g}" if continuous else f"action {moved}"
        if self._projection is not None:
            return f"{action} in some of the states that it reaches"
        return f"{action} where observation[{coordinate}] is near {states[0, coordinate]:.3g}"

    def at_validation(self, values: Tensor) -> Tensor:
        """From values at `rows`."""
        return values[np.searchsorted(self.rows, self.validation)]

    def bellman_error(self, residuals: Tensor, weights: Tensor) -> float:
        """The root mean square of TQ̂ − Q̂, or 0 if noise could explain it, from TD `residuals` at `rows`.

        A TD error is that plus noise. Neighbours from different episodes share only the first, so their mean
        product estimates its square. `weights` are those of the validation rows, and sum to 1.
        """
        nearest = residuals[np.searchsorted(self.rows, self._reference)][self._of_validation[1]]
        products = (weights * self.at_validation(residuals))[:, None] * nearest / nearest.shape[1]
        return (products.sum() - _CHANCE * products.norm()).clamp(min=0).sqrt().item()
