"""What follows from Σ̂, R̂ and M̂: values, Q-functions, occupancies and bounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from torch_ope.linear import bounds
from torch_ope.linear.covariance import Covariance
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.stability import Radius


def _powers(matrix: Tensor, vector: Tensor, steps: int) -> Tensor:
    """[v, Av, A²v, …] for A [..., d, d] and v [..., d], as [..., steps, d]."""
    block = torch.broadcast_tensors(vector, matrix[..., 0])[0][..., None, :]
    power = matrix.mT
    # A squaring halves the products that remain. At a GEMM's rate, it costs about d / 8 of them.
    while steps / block.shape[-2] > max(matrix.shape[-1] / 4, 16):
        block, power = torch.cat([block, block @ power], -2), power @ power
    blocks = [block]
    for _ in range((steps - 1) // block.shape[-2]):
        blocks.append(blocks[-1] @ power)
    return torch.cat(blocks, -2)[..., :steps, :]


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """Sigma [d, d], R [d] and M [d, d] or [K, d, d] of equation (8), in float64.

    In every method `nu0` is the mean start feature, [d] or [K, d], and results have M's leading K if it has
    one. `horizon` counts rewards (the paper's H + 1), `gamma` discounts them, and either or both may be
    given. With `gamma` alone, results are NaN for a policy whose discounted series diverges.
    """

    Sigma: Tensor
    R: Tensor
    M: Tensor
    ridge: Tensor
    covariance: Covariance
    precision: float
    summed: Callable[[], Moments]

    @cached_property
    def moments(self) -> Moments:
        return self.summed()

    def _moments_of(self, policy: int) -> Moments:
        return self.moments[policy]

    def __getitem__(self, policy: int) -> RidgeFit:
        """The fit of one of the K policies."""
        fit = replace(self, M=self.M[policy], summed=partial(self._moments_of, policy))
        vars(fit)["_radius"] = self._radius[policy]
        return fit

    @cached_property
    def _radius(self) -> Radius:
        return Radius.of(self.M, self.precision)

    @property
    def spectral_radius(self) -> Tensor:
        """ρ(M̂). The true M has at most 1."""
        return self._radius.settle()

    def radius_below(self, limit: float) -> Tensor:
        """Whether ρ(M̂) < limit, without computing ρ where a cheap bound settles it."""
        return self._radius.settle(limit) < limit

    def _resolvent(self, matrix: Tensor, vector: Tensor, gamma: float) -> Tensor:
        """Σ γʰ Aʰ v = (I − γA)⁻¹ v, where that series converges."""
        converges = self.radius_below(1 / gamma if gamma else torch.inf)[..., None]
        identity = torch.eye(len(self.R), dtype=matrix.dtype, device=matrix.device)
        vector = torch.broadcast_tensors(vector, matrix[..., 0])[0]
        matrices = matrix.reshape(-1, *identity.shape)
        # Masking the matrix too keeps one singular policy from spoiling the others' gradients.
        factors = -gamma * converges.to(matrix).flatten()
        cases = zip(matrices, factors, vector.reshape(len(matrices), -1, len(identity)), strict=True)
        # One at a time: torch's batched LU fails on the CPU after `torch.set_num_threads`.
        solutions = [torch.linalg.solve_ex(identity.addcmul(a, c), b.T).result.T for a, c, b in cases]
        solved = torch.stack(solutions).reshape(vector.shape)
        return torch.where(converges, solved, torch.nan)

    def _start(self, nu0: Tensor) -> Tensor:
        batch = self.M.shape[:-2]
        if (
            nu0.shape[-1:] != self.R.shape
            or nu0.ndim > 2
            or (batch and nu0.shape[:-1] not in ((), (1,), batch))
        ):
            raise ValueError(f"nu0 must be [d] or [K, d] for M {list(self.M.shape)}, not {list(nu0.shape)}.")
        return nu0.to(self.M)

    def step_weights(self, *, horizon: int, gamma: float | None = None) -> Tensor:
        """Algorithm 2: w_h = R̂ + γM̂ w_{h+1} from w_{H+1} = 0, for h = 0…H, as [..., horizon, d]."""
        discount = Horizon.of(horizon, gamma).gamma
        return _powers(discount * self.M, self.R, horizon).cumsum(-2).flip(-2)

    def q_weights(self, *, horizon: int | None = None, gamma: float | None = None) -> Tensor:
        """w₀ of Algorithm 2, or section 7's w = (I − γM̂)⁻¹R̂, as [..., d]."""
        if horizon is not None:
            return self.step_weights(horizon=horizon, gamma=gamma)[..., 0, :]
        return self._resolvent(self.M, self.R, Horizon.of(horizon, gamma).gamma)

    def q(self, phi: Tensor, *, horizon: int | None = None, gamma: float | None = None) -> Tensor:
        """Q̂(s, a) = φᵀw with `horizon` rewards to go, for phi [d], [N, d] or [K, N, d]."""
        return (phi.to(self.M) @ self.q_weights(horizon=horizon, gamma=gamma)[..., None])[..., 0]

    def value(self, nu0: Tensor, *, horizon: int | None = None, gamma: float | None = None) -> Tensor:
        """v̂ = ν₀ᵀw₀."""
        return (self._start(nu0) * self.q_weights(horizon=horizon, gamma=gamma)).sum(-1)

    def nu(self, nu0: Tensor, *, horizon: int) -> Tensor:
        """ν̂_h = (M̂ᵀ)ʰ ν₀, the expected features at each step, as [..., horizon, d]."""
        Horizon.of(horizon, None)
        return _powers(self.M.mT, self._start(nu0), horizon)

    def occupancy(self, nu0: Tensor, *, horizon: int | None = None, gamma: float | None = None) -> Tensor:
        """Σ γʰ ν̂_h, as [..., d]."""
        span = Horizon.of(horizon, gamma)
        if horizon is None:
            return self._resolvent(self.M.mT, self._start(nu0), span.gamma)
        return span.discounts(self.M.device) @ self.nu(nu0, horizon=horizon)

    def importance_weights(
        self, phi: Tensor, nu0: Tensor, *, horizon: int | None = None, gamma: float | None = None
    ) -> Tensor:
        """Section 3.3's weights N Σ γʰ ν̂_hᵀΣ̂⁻¹φ for phi [n, d], as [..., n].

        Over the fitted rows, the mean of weight × reward is v̂.
        """
        ratio = self.covariance.apply(self.occupancy(nu0, horizon=horizon, gamma=gamma))
        return self.moments.weight * ratio @ phi.to(self.M).T

    def staked_visits(self, nu0: Tensor, span: Horizon) -> tuple[Tensor, Tensor]:
        """Where each regression's error reaches v̂, [..., T, d], and the range of its targets, [T].

        They are ν̂_h and H − h + 1 with a horizon, or else Σ γʰ ν̂_h and 1 / (1 − γ), with T = 1.
        """
        if span.steps is None:
            return self.occupancy(nu0, gamma=span.gamma)[..., None, :], self.M.new_tensor([span.length])
        return self.nu(nu0, horizon=span.steps), span.stakes(self.M.device)

    def chi2(
        self,
        nu0: Tensor,
        *,
        horizon: int | None = None,
        gamma: float | None = None,
        data: RidgeFit | None = None,
    ) -> Tensor:
        """The restricted χ² between the policy's occupancy μ and the data: N·μᵀΣ̂⁻¹μ − 1.

        Step h counts γʰ, or H − h + 1 with a horizon, as in the paper. μ is scaled by its estimated mass, so
        that it stays a distribution when episodes terminate. `data` is another fit, whose rows stand as the
        data in place of this one's.
        """
        visits, stakes = self.staked_visits(nu0, Horizon.of(horizon, gamma))
        mean, data = stakes @ visits, data or self
        mass = mean @ data.covariance.apply(data.moments.features)
        return (data.moments.weight * (data.covariance.norm(mean) / mass) ** 2 - 1).clamp(min=0)

    def _omega(self, nu0: Tensor, omega: float | Tensor | None, delta: float) -> float | Tensor:
        """Refuse what the bounds do not cover, and supply ω if it is not given."""
        if self.moments.weighted or self.ridge.ndim or self.ridge <= 0:
            raise ValueError("The bounds need unweighted rows and one ridge above 0 for all features.")
        bounds.check_delta(delta)
        bounds.check_units(self.moments)
        if omega is None:
            return bounds.omega_bound(self.moments, self._start(nu0))
        if not (torch.as_tensor(omega) >= 0).all():
            raise ValueError(f"omega bounds a norm, so it must be at least 0, not {omega}.")
        return omega

    def paper_bound(
        self,
        nu0: Tensor,
        *,
        horizon: int | None = None,
        gamma: float | None = None,
        delta: float = 0.05,
        omega: float | Tensor | None = None,
    ) -> Tensor:
        """The half-width of Theorem 4, or with `gamma` alone of Theorem 5.3.

            Σ_h (H − h + 1) ‖ν̂_h‖ · radius        ‖Σ_h γʰ ν̂_h‖ / (1 − γ) · radius

        The norm is that of Σ̂⁻¹. They assume Bellman completeness, and refuse rewards outside [0, 1] and
        ‖φ‖ above 1. With no `omega`, a valid one is taken from the data.
        """
        omega, rows = self._omega(nu0, omega, delta), self.moments.rows
        visits, stakes = self.staked_visits(nu0, Horizon.of(horizon, gamma))
        events = bounds.log_events(rows, horizon, delta)
        radius = bounds.paper_radius(rows, len(self.R), self.ridge, omega, events)
        return self.covariance.norm(visits) @ stakes * radius

    def bound(
        self,
        nu0: Tensor,
        *,
        horizon: int | None = None,
        gamma: float | None = None,
        delta: float = 0.05,
        omega: float | Tensor | None = None,
        bellman_error: float = 0.0,
    ) -> Tensor:
        """A tighter half-width under the assumptions of `paper_bound`, by self-normalised concentration.

            Σ_h (H − h + 1) (‖ν̂_h‖ · ½√(ln det(Σ̂/λ) + 2 ln((H + 1)/δ)) + λω‖Σ̂⁻¹ν̂_h‖₂)

        With `gamma` alone there is one term, as in Theorem 5.3. Features that are complete only to within
        `bellman_error` add that times Σ_h γʰ (1 + √N ‖ν̂_h‖). docs/bounds.md has the proof.
        """
        omega, span = self._omega(nu0, omega, delta), Horizon.of(horizon, gamma)
        bounds.check_bellman_error(bellman_error)
        visits, stakes = self.staked_visits(nu0, span)
        norms = self.covariance.norm(visits)
        information = self.covariance.log_determinant - len(self.R) * self.ridge.log()
        noise = norms @ stakes * bounds.noise_radius(information, len(stakes), delta)
        shrinkage = self.ridge * omega * (self.covariance.apply(visits).norm(dim=-1) @ stakes)
        return noise + shrinkage + bellman_error * bounds.approximation_term(self.moments.rows, norms, span)
