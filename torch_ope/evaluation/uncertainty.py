"""The interval and the paper's bound, in the units of the log's rewards."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from torch_ope.evaluation.repair import Quantity
from torch_ope.evaluation.results import Bound
from torch_ope.evaluation.rows import FeatureRows
from torch_ope.linear.bounds import omega_bound
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.influence import Influence
from torch_ope.linear.moments import Moments
from torch_ope.linear.ridge import RidgeEmbedding

_FEWEST_CLUSTERS = 30


def _unbiased(terms: Tensor) -> Tensor:
    """Independent terms [K, n], centred and scaled so that their squares sum to the variance of their sum."""
    count = terms.shape[1]
    return (terms - terms.mean(1, keepdim=True)) * math.sqrt(count / max(count - 1, 1))


def half_widths(
    rows: FeatureRows, fits: dict[int, RidgeFit], nu0: Tensor, span: Horizon, delta: float
) -> dict[int, float]:
    """The normal half-width of each fitted policy's sampling error, from the rows and the start states."""
    log, device = rows.log, rows.device
    # The rows' influences sum to 0, so a few long episodes would show no noise at all. Cut those up.
    by_episode = len(log.first_rows) >= _FEWEST_CLUSTERS
    if by_episode:
        clusters = torch.as_tensor(log.episodes, device=device)
    else:
        clusters = torch.arange(len(log), device=device) * _FEWEST_CLUSTERS // len(log)

    influences = {policy: Influence.of(fit, nu0[policy], span) for policy, fit in fits.items()}
    sums = nu0.new_zeros(len(nu0), int(clusters[-1]) + 1)
    for chunk in rows:
        for policy, influence in influences.items():
            each = influence(chunk.phi, chunk.next_phi[policy], chunk.reward)
            sums[policy].index_add_(0, clusters[chunk.rows], each)

    weights = torch.zeros_like(nu0)
    for policy, fit in fits.items():
        weights[policy] = fit.q_weights(horizon=span.steps, gamma=span.gamma)
    start_values = torch.cat([(phi.double() @ weights[..., None])[..., 0] for phi in rows.starts()], 1)
    sums, starts = _unbiased(sums), _unbiased(start_values) / start_values.shape[1]
    paired = by_episode and log.start_observations is None
    errors = (sums + starts if paired else torch.cat([sums, starts], 1)).norm(dim=1).tolist()
    return {policy: -NormalDist().inv_cdf(delta / 2) * errors[policy] for policy in fits}


def paper_bounds(
    moments: Moments, nu0: Tensor, longest: Tensor, quantity: Quantity, delta: float
) -> list[Bound | None]:
    """Theorem 4 or 5.3 around the paper's own estimator, at λ = 1; None where that estimator diverges.

    Features are divided by `longest`, the largest ‖φ‖. The theorems' rewards lie in [0, 1], but their proof
    uses only the range, so the half-width scales with it and rewards need no shift.
    """
    moments, nu0 = moments.scaled(1 / longest), nu0 / longest
    fit = RidgeEmbedding(1.0).solve(moments)
    span, scale = quantity.span, quantity.highest_reward - quantity.lowest_reward
    widths = scale * fit.paper_bound(
        nu0, horizon=span.steps, gamma=span.gamma, delta=delta, omega=omega_bound(moments)
    )
    return [
        Bound(center, width) if center is not None and math.isfinite(width) else None
        for center, width in zip(quantity.values(fit, nu0), widths.tolist(), strict=True)
    ]
