"""One factorisation of Σ̂, which serves every policy."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Covariance:
    """Solves with Σ̂, or with its pseudo-inverse where neither the data nor the ridge fills a direction.

    `null` [d, k] is an orthonormal basis of those directions; usually k is 0.
    """

    cholesky: Tensor
    null: Tensor

    @classmethod
    def factorise(cls, sigma: Tensor, precision: float) -> Covariance:
        """Factorise `sigma`, whose entries carry a relative rounding error of about `precision`."""
        tolerance = 4 * precision + len(sigma) * torch.finfo(torch.float64).eps
        cholesky, failed = torch.linalg.cholesky_ex(sigma)
        # A squared pivot is what the earlier features leave unexplained of a feature's square.
        if ((failed == 0) & (cholesky.diagonal() ** 2 > tolerance * sigma.diagonal()).all()).item():
            return cls(cholesky, sigma.new_zeros(len(sigma), 0))

        # Rank is judged on the correlation matrix, so that a feature's units do not decide it.
        scale = sigma.detach().diagonal().sqrt()
        scale = torch.where(scale > 0, scale, 1.0)
        values, vectors = torch.linalg.eigh(sigma.detach() / scale / scale[:, None])
        empty = vectors[:, values <= tolerance * values[-1].clamp(min=1)]
        filler = empty * scale[:, None]
        return cls(
            torch.linalg.cholesky(sigma + filler @ filler.T), torch.linalg.qr(empty / scale[:, None]).Q
        )

    @property
    def log_determinant(self) -> Tensor:
        return 2 * self.cholesky.diagonal().log().sum()

    def _project(self, columns: Tensor) -> Tensor:
        return columns - self.null @ (self.null.T @ columns) if self.null.shape[1] else columns

    def solve(self, columns: Tensor) -> Tensor:
        """Σ̂⁻¹ applied to [..., d, m], in one call for the whole batch."""
        flat = columns.movedim(-2, 0)
        solved = torch.cholesky_solve(self._project(flat.flatten(1)), self.cholesky)
        return self._project(solved).reshape(flat.shape).movedim(0, -2)

    def apply(self, vectors: Tensor) -> Tensor:
        """Σ̂⁻¹ applied to each vector of [..., d]."""
        return self.solve(vectors[..., None])[..., 0]

    def norm(self, vectors: Tensor) -> Tensor:
        """√(vᵀΣ̂⁻¹v) for each vector of [..., d]; infinite for one that leaves the span of Σ̂."""
        columns = self._project(vectors.reshape(-1, vectors.shape[-1]).T)
        inside = torch.linalg.solve_triangular(self.cholesky, columns, upper=False).norm(dim=0)
        leaves = (vectors @ self.null).norm(dim=-1) > 1e-5 * vectors.norm(dim=-1)
        return torch.where(leaves, torch.inf, inside.reshape(vectors.shape[:-1]))
