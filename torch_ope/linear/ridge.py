"""The differentiable closed-form ridge layer."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from torch_ope.linear.covariance import Covariance
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.moments import Moments, check_shapes, each_product, product_dtype


def _check_finite(*tensors: Tensor) -> None:
    if not torch.stack([tensor.sum() for tensor in tensors]).isfinite().all():
        raise ValueError("The features, rewards or weights hold NaN or infinite values, or overflow.")


def _with_cross(shared: RidgeFit, transition: Tensor) -> Moments:
    return replace(shared.moments, cross=shared.Sigma @ transition)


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
        check_shapes(phi, next_phi, reward, weights)
        if phi.is_sparse or next_phi.numel() <= 2 * len(phi) ** 2:
            return self.solve(Moments.of(phi, next_phi, reward, weights))
        # With far fewer rows than targets, M̂ = (Σ̂⁻¹Φᵀ)Φ′ has fewer systems to solve.
        dtype, phi = product_dtype(phi, next_phi), phi.double()
        moments = Moments.of(phi, phi.new_empty(0, *phi.shape), reward, weights)
        shared = self.solve(replace(moments, precision=torch.finfo(dtype).eps))
        regression = shared.covariance.solve(phi.T if weights is None else phi.T * weights)
        with torch.autocast(phi.device.type, enabled=False):
            left = regression.to(dtype, memory_format=torch.contiguous_format)
            transition = each_product(left, next_phi)
        _check_finite(transition)
        return replace(shared, M=transition, summed=partial(_with_cross, shared, transition))

    def update(
        self, phi: Tensor, next_phi: Tensor, reward: Tensor, weights: Tensor | None = None
    ) -> RidgeEmbedding:
        """Add a batch to the streamed moments."""
        return self.merge(Moments.of(phi, next_phi, reward, weights))

    def merge(self, other: RidgeEmbedding | Moments) -> RidgeEmbedding:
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
        _check_finite(sigma, moments.cross, moments.reward)
        if ((ridge < 0).any() | (moments.gram.diagonal() < 0).any()).item():
            raise ValueError("The ridge and the row weights must not be negative.")
        covariance = Covariance.factorise(sigma, moments.precision)
        return RidgeFit(
            Sigma=sigma,
            R=covariance.apply(moments.reward),
            M=covariance.solve(moments.cross),
            ridge=ridge.squeeze(),
            covariance=covariance,
            precision=moments.precision,
            summed=partial(replace, moments),
        )
