"""Whether the powers of M̂ stay bounded."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ope.linear.kernels import product

_SQUARINGS = 22
_NARROW, _WELL_SCALED = 256, 100


def _squared(matrices: Tensor) -> Tensor:
    if matrices.dtype == torch.float64:
        return matrices @ matrices
    with torch.autocast(matrices.device.type, enabled=False):
        squares = [product(matrix, matrix) for matrix in matrices.reshape(-1, *matrices.shape[-2:])]
    return torch.stack(squares).view_as(matrices)


@dataclass(eq=False)
class Radius:
    """An `upper` bound on ρ of [..., d, d], which tightens on demand by Gelfand's formula ‖Mⁿ‖^(1/n).

    At n = 2²² it is ρ to about 1e-6. Squaring is faster than `eigvals`, and unlike it never leaves a GPU.
    The `lower` bound is (|tr Mⁿ| / d)^(1/n).
    """

    upper: Tensor
    lower: Tensor
    power: Tensor
    log_scale: Tensor
    squarings: int = 0

    @classmethod
    def of(cls, matrix: Tensor, precision: float = 0.0) -> Radius:
        """The first bound is the largest absolute row sum. For one-hot features it is at most 1.

        A wide matrix that came from float32 products, and is well scaled, is squared in float32.
        """
        matrix, dim = matrix.detach(), matrix.shape[-1]
        upper = torch.linalg.matrix_norm(matrix, torch.inf)
        single = dim > _NARROW and precision >= torch.finfo(torch.float32).eps
        if single and (torch.linalg.matrix_norm(matrix) ** 2 < _WELL_SCALED * dim).all():
            matrix = matrix.float()
        return cls(upper, torch.zeros_like(upper), matrix, torch.zeros_like(upper))

    def __getitem__(self, policy: int) -> Radius:
        upper, lower, power, log_scale = (
            x[policy] for x in (self.upper, self.lower, self.power, self.log_scale)
        )
        return Radius(upper, lower, power, log_scale, self.squarings)

    def settle(self, limit: float = math.nan) -> Tensor:
        """The upper bound, once it has reached ρ, or each ρ is known to be on one side of `limit`."""
        while self.squarings <= _SQUARINGS and not ((self.upper < limit) | (self.lower > limit)).all():
            if self.squarings:
                self.power = _squared(self.power)
            norm, tiny = torch.linalg.matrix_norm(self.power), torch.finfo(self.power.dtype).tiny
            self.log_scale = self.log_scale + norm.double().log() / 2**self.squarings
            self.upper = self.upper.minimum(self.log_scale.exp())
            # Entries that have decayed would become subnormal, which many processors handle slowly.
            unit = self.power / norm.clamp(min=tiny)[..., None, None]
            mean = unit.diagonal(dim1=-2, dim2=-1).double().mean(-1).abs()
            self.lower = self.lower.maximum(self.log_scale.exp() * mean**0.5**self.squarings)
            self.power = torch.nn.functional.hardshrink(unit, tiny ** (1 / 3))
            self.squarings += 1
        return self.upper
