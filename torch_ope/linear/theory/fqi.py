"""Algorithm 1 as the paper states it. `RidgeEmbedding` gives the same weights far faster (Theorem 1)."""

import torch
from torch import Tensor

from torch_ope.linear.horizon import Horizon


def fitted_q_iteration(
    phi: Tensor,
    next_phi: Tensor,
    reward: Tensor,
    *,
    horizon: int,
    gamma: float | None = None,
    ridge: float = 1.0,
) -> Tensor:
    """w_h = argmin Σ (φᵀw − r − γφ′ᵀw_{h+1})² + λ‖w‖², for h = H…0, as [..., horizon, d].

    phi is [N, d], next_phi [N, d] or [K, N, d], and reward [N]. The value is ν₀ᵀw₀.
    """
    discount = Horizon.of(horizon, gamma).gamma
    phi, next_phi, dim = phi.double(), next_phi.double(), phi.shape[1]
    # Ridge regression is least squares on d further rows, √λ·I, whose targets are 0.
    design = torch.cat([phi, ridge**0.5 * torch.eye(dim, dtype=phi.dtype, device=phi.device)])
    regress = torch.linalg.pinv(design)[:, : len(phi)]
    weights = [phi.new_zeros(*next_phi.shape[:-2], dim)]
    for _ in range(horizon):
        targets = reward + discount * (next_phi @ weights[-1][..., None])[..., 0]
        weights.append(targets @ regress.T)
    return torch.stack(weights[:0:-1], -2)
