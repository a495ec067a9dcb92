"""The estimator for an MDP whose rewards and transitions change with the step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ope.linear.bounds import check_delta
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.ridge import RidgeEmbedding


@dataclass(frozen=True, eq=False)
class InhomogeneousFit:
    """One `RidgeFit` for each step, with that step's phi, next_phi and reward. Shapes are as there."""

    fits: tuple[RidgeFit, ...]
    rows: tuple[tuple[Tensor, Tensor, Tensor], ...]
    gamma: float

    def step_weights(self) -> Tensor:
        """w_h = R̂_h + γM̂_h w_{h+1}, as [..., horizon, d]."""
        weights = [self.fits[0].M.new_zeros(self.fits[0].M.shape[:-1])]
        for fit in reversed(self.fits):
            weights.append(fit.R + self.gamma * (fit.M @ weights[-1][..., None])[..., 0])
        return torch.stack(weights[:0:-1], -2)

    def nu(self, nu0: Tensor) -> Tensor:
        """ν̂_{h+1} = M̂_hᵀ ν̂_h, as [..., horizon, d]."""
        visits = [self.fits[0].nu(nu0, horizon=1)]
        for fit in self.fits[:-1]:
            visits.append(visits[-1] @ fit.M)
        return torch.cat(visits, -2)

    def value(self, nu0: Tensor) -> Tensor:
        """v̂ = ν₀ᵀw₀."""
        return (self.fits[0].nu(nu0, horizon=1)[..., 0, :] * self.step_weights()[..., 0, :]).sum(-1)

    def rate(self, nu0: Tensor, *, delta: float = 0.05) -> Tensor:
        """Corollary 1's (13), √(2 ln(12/δ) Σ_h Σ_n (γʰ ν̂_hᵀΣ̂_h⁻¹φ_n)² e_n²), where e is the TD residual."""
        check_delta(delta)
        weights = torch.nn.functional.pad(self.step_weights(), (0, 0, 0, 1))[..., None]
        visits, terms = self.nu(nu0), []
        for h, (fit, (phi, next_phi, reward)) in enumerate(zip(self.fits, self.rows, strict=True)):
            change = self.gamma * next_phi @ weights[..., h + 1, :, :] - phi @ weights[..., h, :, :]
            ratios = self.gamma**h * fit.covariance.apply(visits[..., h, :]) @ phi.T
            terms.append(ratios * (reward + change[..., 0]))
        return torch.cat(terms, -1).norm(dim=-1) * math.sqrt(2 * math.log(12 / delta))


def inhomogeneous_fit(
    phi: Tensor,
    next_phi: Tensor,
    reward: Tensor,
    steps: Tensor,
    *,
    horizon: int | None = None,
    gamma: float | None = None,
    ridge: float | Tensor = 1.0,
) -> InhomogeneousFit:
    """Equation (8) on each step's own rows. `steps` [N] is each row's step in its episode, from 0.

    `horizon` counts rewards, and is by default one more than the last logged step.
    """
    if steps.shape != reward.shape or steps.is_floating_point() or not len(steps) or steps.min() < 0:
        raise ValueError("steps must hold one integer of at least 0 for each reward.")
    horizon = int(steps.max()) + 1 if horizon is None else horizon
    discount = Horizon.of(horizon, gamma).gamma
    counts = steps.bincount(minlength=horizon).tolist()
    if 0 in counts[:horizon]:
        raise ValueError(f"No row is at step {counts.index(0)}: log longer episodes, or lower the horizon.")
    layer, groups = RidgeEmbedding(ridge), steps.argsort(stable=True).split(counts)[:horizon]
    rows = tuple((phi[at].double(), next_phi[..., at, :].double(), reward[at].double()) for at in groups)
    return InhomogeneousFit(tuple(layer(*columns) for columns in rows), rows, discount)
