"""How much each transition moves the estimate, from which its sampling error follows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.kernels import product
from torch_ope.linear.moments import Moments


@dataclass(frozen=True, eq=False)
class Influence:
    """u = Σ_h γʰ (ν̂_hᵀΣ̂⁻¹φ)(r + γφ′ᵀw_{h+1} − φᵀw_h), for one policy.

    `ratios`, `weights` and `next_weights` are [terms, d], and `reward` [terms]: u is the sum over terms of
    (φᵀratio)(reward·r + φ′ᵀnext_weight − φᵀweight).
    """

    ratios: Tensor
    reward: Tensor
    weights: Tensor
    next_weights: Tensor

    @classmethod
    def of(cls, fit: RidgeFit, nu0: Tensor, span: Horizon) -> Influence:
        if span.steps is None:
            visits = fit.occupancy(nu0, gamma=span.gamma)[None]
            weights = following = fit.q_weights(gamma=span.gamma)[None]
        else:
            visits = span.discounts(fit.M.device)[:, None] * fit.nu(nu0, horizon=span.steps)
            weights = fit.step_weights(horizon=span.steps, gamma=span.gamma)
            following = torch.cat([weights[1:], torch.zeros_like(weights[:1])])
        ratios, ones = fit.covariance.apply(visits), visits.new_ones(len(visits))
        if len(ratios) > ratios.shape[1]:
            # Only d of the steps' ratios are independent, so a long horizon costs no more than d steps.
            basis, ratios = torch.linalg.qr(ratios)
            ones, weights, following = basis.T @ ones, basis.T @ weights, basis.T @ following
        return cls(ratios, ones, weights, span.gamma * following)

    def __call__(self, phi: Tensor, next_phi: Tensor, reward: Tensor) -> Tensor:
        """Each row's influence, [N]."""
        ratios, weights, next_weights = (
            x.T.to(phi.dtype) for x in (self.ratios, self.weights, self.next_weights)
        )
        residuals = product(next_phi, next_weights) - product(phi, weights)
        residuals += reward[:, None].to(phi.dtype) * self.reward.to(phi.dtype)
        return (product(phi, ratios) * residuals).sum(-1).double()

    def total(self, moments: Moments) -> Tensor:
        """The sum of the rows' influences, from their moments for the one policy."""
        residuals = self.next_weights @ moments.cross[0].T - self.weights @ moments.gram
        return (self.ratios * residuals.addr_(self.reward, moments.reward)).sum()
