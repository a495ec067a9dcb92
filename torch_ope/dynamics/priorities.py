"""Drawing most often the rows that are predicted worst: prioritised replay (Schaul et al., 2016).

Contacts, bounces and endings are a few rows of a log, and most of a model's error.
"""

import torch
from torch import Tensor, nn

from torch_ope import ranks
from torch_ope.observations import to_device

# Chances are whole multiples of one over this, since a GPU's running sum of floats does not repeat exactly.
_RESOLUTION = 1024
_LEAST, _MOST = 1e-6, 1e6


class Priorities(nn.Module):
    """Draws among `rows`, of `count` in all. That `share` of the draws follow each row's latest error."""

    def __init__(self, rows: Tensor, count: int, share: float) -> None:
        super().__init__()
        self._rows, self._share = rows, share
        self.generator = torch.Generator()
        self.errors = nn.Buffer(torch.ones(count, dtype=torch.float32, device=rows.device))

    def draw(self, *shape: int) -> tuple[Tensor, Tensor]:
        """Rows, and the weights under which their mean loss is still that of all the rows.

        Their errors are forgotten, so each must get an `update` before the next draw.
        """
        errors = self.errors.index_select(0, self._rows)
        chances = (_RESOLUTION * (self._share * errors / errors.mean() + 1 - self._share)).ceil()
        ends = chances.long().cumsum(0)
        points = to_device(torch.randint(2**62, shape, generator=self.generator).numpy(), ends.device)
        places = torch.searchsorted(ends, points % ends[-1], right=True)
        rows = self._rows.take(places)
        self.errors.index_fill_(0, rows.flatten(), _LEAST)
        return rows, chances.mean() / chances.take(places)

    def gather(self) -> None:
        """Give every rank the errors of the others' rows too."""
        own = self.errors[self._rows]
        ranks.add_([self.errors.zero_().index_copy_(0, self._rows, own)])

    def update(self, rows: Tensor, errors: Tensor) -> None:
        """A row keeps the largest since it was drawn."""
        errors = errors.detach().flatten().float().nan_to_num().clamp(_LEAST, _MOST)
        self.errors.scatter_reduce_(0, rows.flatten(), errors, "amax")
