"""Limits on the state's coordinates that a log shows: where episodes end, and walls that no state passes.

Each is a tensor [2, size] of lowest and highest values, which are infinite where there is no limit.
"""

import torch
from torch import Tensor

# One ending beyond the states that went on is as likely chance as a rule.
_FEWEST_ENDINGS = 2
# A continuous coordinate reaches exactly the same extreme this often only if it is clipped there.
_FEWEST_AT_A_WALL = 5


def unlimited(size: int) -> Tensor:
    return torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).repeat(1, size)


def outside(states: Tensor, limits: Tensor) -> Tensor:
    """Whether any coordinate of each state is beyond its limits."""
    return ((states < limits[0]) | (states > limits[1])).any(-1)


def ending_limits(live: Tensor, ended: Tensor) -> Tensor:
    """The fewest faces of the box around the `live` states that put the `ended` states outside it.

    Many tasks end when a coordinate passes a threshold. As a rule on the predicted state, that holds off the
    log, where a classifier would not.
    """
    size = live.shape[1]
    # With the low faces mirrored, every face is an upper one.
    edges, ended = torch.cat([-live, live], 1).amax(0), torch.cat([-ended, ended], 1)
    faces, waiting = torch.full_like(edges, torch.inf), ended > edges
    while (counts := waiting.sum(0)).max() >= _FEWEST_ENDINGS:
        face = counts.argmax()
        beyond = ended[:, face] > edges[face]
        faces[face] = (edges[face] + ended[beyond, face].min()) / 2
        waiting &= ~beyond[:, None]
    return torch.stack([-faces[:size], faces[size:]])


def walls(states: Tensor, declared: Tensor) -> Tensor:
    """The extremes that `states` keep reaching, or else the `declared` bounds, which some tasks overstep."""
    extremes = torch.stack(states.aminmax(dim=0))
    reached = (states == extremes[:, None]).sum(1) >= _FEWEST_AT_A_WALL
    widened = torch.stack([declared[0].minimum(extremes[0]), declared[1].maximum(extremes[1])])
    return torch.where(reached, extremes, widened)
