"""The differentiable closed-form ridge layer."""

import torch
from torch import Tensor, nn

from torch_ope.linear.covariance import Covariance
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.moments import Moments


class RidgeEmbedding(nn.Module):
    """Equation (8): Σ̂ = λI + Σ φφᵀ, R̂ = Σ̂⁻¹ Σ rφ, and M̂ = Σ̂⁻¹ Σ φφ′ᵀ for each of K policies.

    `ridge` is λ: a number, or a tensor [] or [d] (one for each feature). An `nn.Parameter` is trained.
    Call the layer on a whole data set, or stream batches through `update` and `merge`, then `solve`.
    """

    ridge: Tensor

    def __init__(self, ridge: float | Tensor = 1.0) -> None:
        super().__init__()
        if isinstance(ridge, nn.Parameter):
            self.ridge = ridge
        else:
            self.register_buffer("ridge", torch.as_tensor(ridge, dtype=torch.float64))
        if self.ridge.ndim > 1 or not ((self.ridge >= 0) & self.ridge.isfinite()).all():
            raise ValueError(f"ridge must be finite, at least 0, and a number or a vector; it is {ridge}.")
        self.moments: Moments | None = None

    def forward(
        self, phi: Tensor, next_phi: Tensor, reward: Tensor, weights: Tensor | None = None
    ) -> RidgeFit:
        """Fit phi [N, d], next_phi [N, d] or [K, N, d], reward [N] and optional row weights [N].

        next_phi is the policy's expected feature at s′, and 0 after a termination.
        """
        return self.solve(Moments.of(phi, next_phi, reward, weights))

    def update(
        self, phi: Tensor, next_phi: Tensor, reward: Tensor, weights: Tensor | None = None
    ) -> "RidgeEmbedding":
        """Add a batch to the streamed moments."""
        return self.merge(Moments.of(phi, next_phi, reward, weights))

    def merge(self, other: "RidgeEmbedding | Moments") -> "RidgeEmbedding":
        """Add moments that were gathered elsewhere."""
        moments = other if isinstance(other, Moments) else other.moments
        if moments is not None:
            self.moments = moments if self.moments is None else self.moments + moments
        return self

    def reset(self) -> None:
        """Forget the streamed moments."""
        self.moments = None

    def solve(self, moments: Moments | None = None) -> RidgeFit:
        """Fit `moments`, by default the streamed ones."""
        moments = self.moments if moments is None else moments
        if moments is None or not moments.rows:
            raise ValueError("There are no transitions to fit: pass some, or call update first.")
        ridge = self.ridge.to(moments.gram)
        if ridge.shape not in ((), (1,), moments.reward.shape):
            raise ValueError(f"ridge has {len(ridge)} entries, but there are {len(moments.reward)} features.")
        sigma = moments.gram + torch.diag(ridge.expand_as(moments.reward))
        if not (sigma.sum() + moments.cross.sum() + moments.reward.sum()).isfinite():
            raise ValueError("The features, rewards or weights hold NaN or infinite values, or overflow.")
        if ((ridge < 0).any() | (moments.gram.diagonal() < 0).any()).item():
            raise ValueError("The ridge and the row weights must not be negative.")
        covariance = Covariance.factorise(sigma, moments.precision)
        return RidgeFit(
            Sigma=sigma,
            R=covariance.apply(moments.reward),
            M=covariance.solve(moments.cross),
            ridge=ridge.squeeze(),
            moments=moments,
            covariance=covariance,
        )
