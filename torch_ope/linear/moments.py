"""The sums that equation (8) needs. They add across batches, so no N×d matrix need be held."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_ope.linear.kernels import product, repeats, symmetric_product

# Long enough to run a GEMM at full rate, short enough to keep its float32 rounding near 1e-6.
CHUNK_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted sums over transitions, in float64.

    gram = Σ φφᵀ [d, d], cross = Σ φφ′ᵀ [d, d] or [K, d, d], reward = Σ rφ [d], features = Σ φ [d], and
    weight = Σ 1. `rows` is N, and `precision` the machine epsilon of the products that were summed.
    `extremes` [3] are the largest ‖φ‖, r and −r of unweighted rows, by which the bounds check their premises.
    """

    gram: Tensor
    cross: Tensor
    reward: Tensor
    features: Tensor
    weight: Tensor
    rows: int
    weighted: bool
    precision: float
    extremes: Tensor | None = None

    @classmethod
    def of(cls, phi: Tensor, next_phi: Tensor, reward: Tensor, weights: Tensor | None = None) -> Moments:
        """The moments of phi [N, d], next_phi [N, d] or [K, N, d], reward [N] and optional weights [N].

        Products run in the features' precision, but at least float32. `phi` may be a sparse COO tensor.
        """
        check_shapes(phi, next_phi, reward, weights)
        sums = cls._summed(phi, next_phi, reward, weights)
        return replace(sums, extremes=_extremes(phi, reward)) if weights is None and len(phi) else sums

    @staticmethod
    def _summed(phi: Tensor, next_phi: Tensor, reward: Tensor, weights: Tensor | None) -> Moments:
        dtype = product_dtype(phi, next_phi)
        if phi.is_sparse or len(phi) <= CHUNK_ROWS:
            return Design(phi, dtype).moments(next_phi, reward, weights)
        rewards = reward.split(CHUNK_ROWS)
        chunks = zip(
            phi.split(CHUNK_ROWS),
            next_phi.split(CHUNK_ROWS, -2),
            rewards,
            [None] * len(rewards) if weights is None else weights.split(CHUNK_ROWS),
            strict=True,
        )
        parts = (Design(chunk[0], dtype).moments(*chunk[1:]) for chunk in chunks)
        return sum(parts, next(parts))

    @classmethod
    def of_blocks(cls, blocks: list[tuple[Moments, Tensor]]) -> Moments:
        """The moments of all d features, from those of rows that each fill only their block's columns."""
        parts = [moments for moments, _ in blocks]
        like, dim = parts[0], parts[0].cross.shape[-1]
        gram, cross = like.gram.new_zeros(dim, dim), like.cross.new_zeros(*like.cross.shape[:-2], dim, dim)
        reward, features = like.gram.new_zeros(2, dim)
        for moments, columns in blocks:
            gram[columns[:, None], columns] = moments.gram
            cross.index_copy_(-2, columns, moments.cross)
            reward[columns], features[columns] = moments.reward, moments.features
        weight, rows = torch.stack([m.weight for m in parts]).sum(), sum(m.rows for m in parts)
        return cls(gram, cross, reward, features, weight, rows, like.weighted, like.precision)

    @property
    def sums(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.gram, self.cross, self.reward, self.features, self.weight

    def __add__(self, other: Moments) -> Moments:
        if self.cross.shape != other.cross.shape:
            shapes = f"{list(self.cross.shape)} and {list(other.cross.shape)}"
            raise ValueError(f"Moments of shapes {shapes} cannot be merged: K and d must be the same.")
        known = [moments.extremes for moments in (self, other) if moments.extremes is not None]
        return Moments(
            self.gram + other.gram,
            self.cross + other.cross,
            self.reward + other.reward,
            self.features + other.features,
            self.weight + other.weight,
            self.rows + other.rows,
            self.weighted or other.weighted,
            max(self.precision, other.precision),
            torch.stack(known).amax(0) if known else None,
        )

    def __getitem__(self, policies: int | list[int] | None) -> Moments:
        """The moments of some of the K policies. As with a tensor, None makes one policy a batch."""
        return replace(self, cross=self.cross[policies])

    def columns(self, kept: Tensor) -> Moments:
        """The moments of the features at the indices `kept`."""
        gram, cross = (matrix[..., kept[:, None], kept] for matrix in (self.gram, self.cross))
        return replace(self, gram=gram, cross=cross, reward=self.reward[kept], features=self.features[kept])

    def scaled(self, factor: float | Tensor) -> Moments:
        """The moments of factor · φ."""
        known = self.extremes
        return replace(
            self,
            extremes=None if known is None else torch.cat([(known[:1] * factor).abs(), known[1:]]),
            gram=self.gram * factor**2,
            cross=self.cross * factor**2,
            reward=self.reward * factor,
            features=self.features * factor,
        )

    def with_weight(self, weight: float | Tensor) -> Moments:
        """The moments with all rows' weights scaled to sum to `weight`."""
        factor = weight / self.weight
        gram, cross, reward, features, total = (factor * part for part in self.sums)
        return Moments(gram, cross, reward, features, total, self.rows, True, self.precision)

    @property
    def variance(self) -> Tensor:
        """Each feature's variance, [d]."""
        return (self.gram.diagonal() / self.weight - (self.features / self.weight) ** 2).clamp(min=0)


class Design:
    """Rows of φ [N, p], laid out once for all the sums that they enter.

    They may be only the p columns that they fill, which `Moments.of_blocks` then puts back.
    """

    def __init__(self, phi: Tensor, dtype: torch.dtype) -> None:
        self._precision = torch.finfo(dtype).eps
        with torch.autocast(phi.device.type, enabled=False):
            columns = phi.to(dtype).t() if phi.is_sparse else phi.to(dtype).t().contiguous()
            self.columns = columns.double() if repeats(columns) else columns

    def cross(self, next_phi: Tensor) -> Tensor:
        return each_product(self.columns, next_phi)

    def moments(self, next_phi: Tensor, reward: Tensor, weights: Tensor | None) -> Moments:
        columns = self.columns
        dtype, rows = columns.dtype, columns.shape[1]
        with torch.autocast(columns.device.type, enabled=False):
            left = columns if weights is None else columns * weights.to(dtype)
            gram, cross = symmetric_product(left, columns).double(), each_product(left, next_phi)
            rewards, features = (left @ reward.to(dtype)).double(), left.sum(1).to_dense().double()
        weight = gram.new_full((), rows) if weights is None else weights.to(dtype).double().sum()
        return Moments(gram, cross, rewards, features, weight, rows, weights is not None, self._precision)


def _extremes(phi: Tensor, reward: Tensor) -> Tensor:
    phi, reward = phi.detach().to(product_dtype(phi, phi)), reward.detach().double()
    norms = phi.square().sum(1).to_dense().sqrt() if phi.is_sparse else torch.linalg.vector_norm(phi, dim=1)
    return torch.stack([norms.max().double(), reward.max(), -reward.min()])


def product_dtype(phi: Tensor, next_phi: Tensor) -> torch.dtype:
    dtype = torch.promote_types(phi.dtype, next_phi.dtype)
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64


def each_product(left: Tensor, next_phi: Tensor) -> Tensor:
    """left [p, N] times next_phi [N, d] or each of [K, N, d], in float64."""
    next_phi = next_phi.to(left.dtype)
    if next_phi.ndim == 2:
        return product(left, next_phi).double()
    if not len(next_phi):
        return next_phi.new_zeros(0, len(left), next_phi.shape[-1], dtype=torch.float64)
    return torch.stack([product(left, one) for one in next_phi]).double()


def check_shapes(phi: Tensor, next_phi: Tensor, reward: Tensor, weights: Tensor | None) -> None:
    if phi.ndim != 2 or next_phi.ndim > 3 or next_phi.shape[-2:] != phi.shape:
        shapes = f"{list(phi.shape)} and {list(next_phi.shape)}"
        raise ValueError(f"phi must be [N, d] and next_phi [N, d] or [K, N, d], but they are {shapes}.")
    for name, column in (("reward", reward), ("weights", weights)):
        if column is not None and column.shape != phi.shape[:1]:
            raise ValueError(f"{name} must be [N] = [{len(phi)}], but it is {list(column.shape)}.")
