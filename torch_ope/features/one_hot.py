"""One column for each state and action, which makes the estimator exact on the empirical model."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.features.basis import Basis
from torch_ope.features.target_actions import inverse_propensities
from torch_ope.observations import Array, Observations, flat, to_tensors
from torch_ope.spaces import Spaces, cases, describe, numbered, subspaces

_MOST_PAIRS = 16_384


def _digits(spaces: Spaces) -> tuple[Array, Array] | None:
    """The `cases` of all the observation's coordinates, if every state and action can be numbered."""
    parts = subspaces(spaces.observation).values()
    if not isinstance(spaces.action, Discrete) or any(isinstance(part, Box) for part in parts):
        return None
    starts, counts = map(np.concatenate, zip(*map(cases, parts), strict=True))
    return (starts, counts) if math.prod([*counts.tolist(), int(spaces.action.n)]) < 2**63 else None


def logged_pairs(log: Transitions, spaces: Spaces, device: torch.device) -> Tensor | None:
    """The numbers of the log's distinct states and actions, in order; None unless the task is a table."""
    if (digits := _digits(spaces)) is None:
        return None
    assert isinstance(spaces.action, Discrete)
    states = numbered(flat(to_tensors(np.asarray(log.observations), device)), *digits)
    return (states * int(spaces.action.n) + torch.as_tensor(log.actions, device=device)).unique()


class OneHot(Basis):
    """Only the logged pairs get a column each. All others share the first, which the log never sets.

    It is sparse, and in float64, since float32 sums of many equal probabilities drift.
    """

    def __init__(self, log: Transitions, spaces: Spaces, device: torch.device) -> None:
        digits, pairs = _digits(spaces), logged_pairs(log, spaces, device)
        if digits is None or pairs is None:
            found = f"{describe(spaces.observation)} and {describe(spaces.action)}"
            cause = f"onehot needs discrete observations and actions, but the log has {found}"
            raise InputError("--features", cause, "Use learned")
        assert isinstance(spaces.action, Discrete)
        self._actions, self._digits = int(spaces.action.n), digits
        self._cases = self._case(pairs).unique()
        if len(self._cases) > _MOST_PAIRS:
            cause = f"onehot takes at most {_MOST_PAIRS} state-action pairs; the log has {len(pairs)}"
            raise InputError("--features", cause, "Use learned")
        self.dim = self.indicators = len(self._cases) + 1

    def _case(self, pairs: Tensor) -> Tensor:
        """Pairs of the same case share a column."""
        return pairs

    def _columns(self, observations: Observations, actions: Tensor) -> Tensor:
        """For actions [N, m] or [m], as [N, m]."""
        wanted = self._case(numbered(flat(observations), *self._digits)[:, None] * self._actions + actions)
        place = torch.searchsorted(self._cases, wanted).clamp(max=len(self._cases) - 1)
        return torch.where(self._cases[place] == wanted, place + 1, 0)

    def _sparse(self, columns: Tensor, values: Tensor) -> Tensor:
        """[..., dim], from the `columns` and `values` [..., m] of each row."""
        places = values.nonzero().T
        indices = torch.cat([places[:-1], columns.expand_as(values)[tuple(places)][None]])
        shape = (*values.shape[:-1], self.dim)
        return torch.sparse_coo_tensor(
            indices, values[tuple(places)], shape, check_invariants=False
        ).coalesce()

    def at(self, states: Observations, actions: Tensor) -> Tensor:
        columns = self._columns(states, actions[:, None])
        return self._sparse(columns, torch.ones_like(columns, dtype=torch.float64))

    def mean(self, states: Observations, choices: list[Tensor]) -> Tensor:
        columns = self._columns(states, torch.arange(self._actions, device=choices[0].device))
        return self._sparse(columns, torch.stack(choices).double())


class StateTable(OneHot):
    """One column for each logged state. Rows weighted by π(a | s) / n(s, a) make the fit that of `OneHot`.

    It has far fewer columns, and an unlogged action counts as the policy's others, or failing those as the
    log's. `states` are an observation for each column but the first, and `counts` [dim, A] are n(s, a).
    """

    def __init__(self, log: Transitions, spaces: Spaces, device: torch.device) -> None:
        super().__init__(log, spaces, device)
        observations = np.asarray(log.observations)
        columns = self._own_column(to_tensors(observations, device))[:, 0].cpu().numpy()
        self.states = to_tensors(observations[np.unique(columns, return_index=True)[1]], device)
        pairs, own = columns * self._actions + log.actions, inverse_propensities(log)
        counts = np.bincount(pairs, minlength=self.dim * self._actions).reshape(self.dim, -1)
        own = np.ones(len(log)) if own is None else own
        self.row_weights = own / np.bincount(pairs, own)[pairs] * counts.sum(1)[columns]
        self.counts = torch.as_tensor(counts, dtype=torch.float64, device=device)

    def _case(self, pairs: Tensor) -> Tensor:
        return pairs // self._actions

    def _own_column(self, states: Observations) -> Tensor:
        return self._columns(states, self._cases.new_zeros(1))

    def mean(self, states: Observations, choices: list[Tensor]) -> Tensor:
        columns = self._own_column(states)
        return self._sparse(
            columns, torch.ones_like(columns, dtype=torch.float64).expand(len(choices), -1, -1)
        )

    def by_pair(self, visits: Tensor, choice: Tensor) -> Tensor:
        """[dim, A], from a policy's `visits` to each column and its `choice` at `states`."""
        return visits[:, None] * torch.cat([choice[:1], choice])
