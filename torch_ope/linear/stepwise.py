"""Q̂ at each row's own step of the horizon."""

import torch
from torch import Tensor

from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon


def step_weights(fit: RidgeFit, span: Horizon) -> Tensor:
    """Q̂'s at each step, [T, d]. The last serve all later steps."""
    if span.steps is None:
        return fit.q_weights(gamma=span.gamma)[None]
    return torch.cat([fit.step_weights(horizon=span.steps, gamma=span.gamma), 0 * fit.R[None]])


def row_products(phi: Tensor, weights: Tensor, steps: Tensor) -> Tensor:
    """Each row of `phi` times the `weights` of its own step."""
    steps, weights = steps.clamp(max=len(weights) - 1), weights.to(phi.dtype)
    if not phi.is_sparse:
        return phi @ weights[0] if len(weights) == 1 else (phi * weights.index_select(0, steps)).sum(1)
    phi = phi.coalesce()
    row, column = phi.indices()
    return weights.new_zeros(len(phi)).index_add_(0, row, phi.values() * weights[steps[row], column])
