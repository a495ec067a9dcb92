"""One column for each state and action, which makes the estimator exact on the empirical model."""

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Observations
from torch_ope.spaces import Spaces, describe

_MOST_PAIRS = 16_384


class OneHot:
    """Only the logged pairs get a column each. All others share the first, which the log never sets.

    It is in float64, since float32 sums of many equal probabilities drift.
    """

    def __init__(self, log: Transitions, spaces: Spaces, device: torch.device) -> None:
        if not isinstance(spaces.observation, Discrete) or not isinstance(spaces.action, Discrete):
            found = f"{describe(spaces.observation)} and {describe(spaces.action)}"
            cause = f"onehot needs discrete observations and actions, but the log has {found}"
            raise InputError("--features", cause, "Use learned")
        self._actions = int(spaces.action.n)
        self._pairs = torch.as_tensor(log.observations * self._actions + log.actions, device=device).unique()
        if len(self._pairs) > _MOST_PAIRS:
            cause = f"onehot takes at most {_MOST_PAIRS} state-action pairs; the log has {len(self._pairs)}"
            raise InputError("--features", cause, "Use learned")
        self.dim = self.indicators = len(self._pairs) + 1

    def _columns(self, observations: Tensor, actions: Tensor) -> Tensor:
        pairs = observations * self._actions + actions
        place = torch.searchsorted(self._pairs, pairs).clamp(max=len(self._pairs) - 1)
        return torch.where(self._pairs[place] == pairs, place + 1, 0)

    def logged(self, observations: Observations, actions: Tensor) -> Tensor:
        assert isinstance(observations, Tensor)
        rows = torch.arange(len(actions), device=actions.device)
        indices = torch.stack([rows, self._columns(observations, actions)])
        ones = torch.ones(len(rows), dtype=torch.float64, device=rows.device)
        return torch.sparse_coo_tensor(indices, ones, (len(rows), self.dim), check_invariants=False)

    def expected(self, observations: Observations, choices: list[Tensor]) -> Tensor:
        assert isinstance(observations, Tensor)
        probabilities = torch.stack(choices).double()
        columns = self._columns(
            observations[:, None], torch.arange(self._actions, device=observations.device)
        )
        features = probabilities.new_zeros(len(choices), len(observations), self.dim)
        return features.scatter_add_(-1, columns.expand_as(probabilities), probabilities)
