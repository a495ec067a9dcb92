"""Which sum of rewards is being valued."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Horizon:
    """Σ γʰ r_h over `steps` rewards (the paper's H + 1), or over all of them if `steps` is None.

    `ends_by` is a number of steps within which every episode is known to end.
    """

    steps: int | None
    gamma: float
    ends_by: int | None = None

    @classmethod
    def of(cls, horizon: int | None, gamma: float | None) -> Horizon:
        if horizon is None and (gamma is None or not 0 <= gamma < 1):
            raise ValueError(f"Give a horizon, or a gamma in [0, 1); gamma is {gamma}.")
        if horizon is not None and operator.index(horizon) < 1:
            raise ValueError(f"horizon counts rewards and must be at least 1, not {horizon}.")
        if gamma is not None and not 0 <= gamma <= 1:
            raise ValueError(f"gamma must lie in [0, 1], not {gamma}.")
        return cls(horizon, 1.0 if gamma is None else gamma)

    @property
    def length(self) -> float:
        """Σ γʰ: the value of earning 1 at every step."""
        if self.steps is None:
            return 1 / (1 - self.gamma)
        steps = self.ends_by or self.steps
        return steps if self.gamma == 1 else (1 - self.gamma**steps) / (1 - self.gamma)

    @property
    def matching_gamma(self) -> float:
        """The discount of the endless sum that has the same length."""
        return self.gamma if self.steps is None else 1 - 1 / self.length

    def discounts(self, device: torch.device) -> Tensor:
        """γʰ for each step of a finite horizon."""
        assert self.steps is not None
        return self.gamma ** torch.arange(self.steps, dtype=torch.float64, device=device)

    def stakes(self, device: torch.device) -> Tensor:
        """What is still to be earned at each step, seen from step 0. Undiscounted, this is H − h + 1."""
        return self.discounts(device).flip(0).cumsum(0).flip(0)
