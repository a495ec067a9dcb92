"""Showing an agent of an old MuJoCo task what its version would have, given a newer version's observations.

Version 5 of Ant and Humanoid leaves out numbers that were always 0. Version 4 of Ant leaves out the contact
forces, which mujoco-py gave as 0 from MuJoCo 2.0 on.
"""

import numpy as np
import torch
from torch import Tensor, nn

from torch_ope.observations import Array
from torch_ope.spaces import task

_HUMANOID = 376, np.r_[45:55, 185:191, 269:275, 292:298], 292
# Each task's old size, the places that version 5 leaves out, and where the contact forces begin.
_TASKS = {"Ant": (111, np.r_[27:33], 27), "Humanoid": _HUMANOID, "HumanoidStandup": _HUMANOID}


class OldLayout(nn.Module):
    """Spreads observations of any of the `sizes` over the old places. Contact forces are 0 if `blind`."""

    def __init__(self, size: int, left_out: Array, contacts: int, blind: bool) -> None:
        super().__init__()
        self._size, self._contacts = size, contacts if blind else size
        self.places = nn.Buffer(torch.as_tensor(np.delete(np.arange(size), left_out)))
        self.sizes = (size, len(self.places), self._contacts)

    def forward(self, observations: Tensor) -> Tensor:
        if observations.shape[1:] == self.places.shape:
            whole = observations.new_zeros(len(observations), self._size)
            observations = whole.index_copy(1, self.places, observations)
        return nn.functional.pad(observations[:, : self._contacts], (0, self._size - self._contacts))


def old_layout(env: str, shape: tuple[int, ...] | None, trained_on: Array | None) -> OldLayout | None:
    """The layout of an agent that takes observations of `shape` in `env`; None if it is today's.

    `trained_on` are rows that are 0 where its training showed only 0: their mean, or else the last ones.
    """
    size, left_out, contacts = _TASKS.get(task(env), (0, np.r_[:0], 0))
    if shape != (size,):
        return None
    return OldLayout(
        size, left_out, contacts, trained_on is not None and not trained_on[:, contacts:size].any()
    )
