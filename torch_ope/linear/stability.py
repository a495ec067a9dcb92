"""Whether the powers of M̂ stay bounded."""

import torch
from torch import Tensor

_SQUARINGS = 22


@torch.no_grad()
def spectral_radius(matrix: Tensor) -> Tensor:
    """ρ of [..., d, d], to about 1e-6, by Gelfand's formula ‖Mⁿ‖^(1/n) with n = 2²².

    Squaring is faster than `eigvals`, and unlike it never leaves a GPU.
    """
    log_radius = torch.zeros_like(matrix[..., 0, 0])
    for squaring in range(_SQUARINGS + 1):
        norm = torch.linalg.matrix_norm(matrix)
        log_radius += norm.log() / 2**squaring
        if squaring < _SQUARINGS:
            # Entries that have decayed would become subnormal, which many processors handle slowly.
            matrix = torch.nn.functional.hardshrink(matrix / norm.clamp(min=1e-300)[..., None, None], 1e-100)
            matrix = matrix @ matrix
    return log_radius.exp()


@torch.no_grad()
def radius_bound(matrix: Tensor) -> Tensor:
    """The largest absolute row sum, which is at least ρ. For one-hot features it is at most 1."""
    return matrix.abs().sum(-1).amax(-1)
