"""The episode bootstrap. A resample only reweights the episodes' moments, so the log is read once."""

import math

import torch
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import stable_fits
from torch_ope.linear.ridge import RidgeEmbedding
from torch_ope.uncertainty.fit_statistics import FitStatistics

# At most this many groups of episodes are kept, each with two d × d matrices.
GROUPS = 64
_WIDEST = 1025


def _grouped(statistics: FitStatistics) -> list[Moments]:
    rows, layers = statistics.problem.rows, [RidgeEmbedding() for _ in range(GROUPS)]
    for chunk in rows.every_chunk():
        entered = statistics.fitted.weighting.rows(chunk.plain(statistics.policy), chunk)
        among = rows.tensor(rows.log.clusters[chunk.rows] % GROUPS)
        for group in among.unique().tolist():
            layers[group].merge(entered.only((among == group).nonzero()[:, 0]).moments())
    return [layer.moments for layer in layers if layer.moments]


def resampled(statistics: FitStatistics, count: int, starts: Tensor | None) -> Tensor:
    """How far each resample moves the value, scaled so that the squares sum to its variance.

    `starts` are the terms of the episodes' own start states, which move with them. Weights are exponential
    (the Bayesian bootstrap), since dropping an episode could leave a logged case without any rows.
    """
    if (dim := len(statistics.nu0)) > _WIDEST:
        cause = f"the features make {dim} columns, and it takes at most {_WIDEST}"
        raise InputError("--bootstrap", cause, "Leave it out, for the closed-form interval")
    rows, fitted, nu0, parts = (
        statistics.problem.rows,
        statistics.fitted,
        statistics.nu0,
        _grouped(statistics),
    )
    quantity = statistics.problem.quantity
    # A resample that diverges says that the value could be anywhere.
    furthest = max(quantity.range, key=lambda end: abs(end - fitted.found.value))
    generator = torch.Generator().manual_seed(int(rows.actions.seed))
    weights = torch.empty(count, len(parts), dtype=torch.float64).exponential_(generator=generator)
    weights /= weights.mean(1, keepdim=True)

    values = []
    for draw in weights.tolist():
        scaled = (part.with_weight(factor * part.weight) for factor, part in zip(draw, parts, strict=True))
        moments = fitted.mixed(sum(scaled, next(scaled)))
        [found] = stable_fits(moments, nu0[None], rows.basis.indicators, fitted.found.ridge, quantity)
        values.append(found.value if found else furthest)
    moved = nu0.new_tensor(values) - fitted.found.value
    if starts is not None:
        moved += (weights.to(starts)[:, torch.arange(len(starts)) % GROUPS] - 1) @ starts
    # These weights have a variance of (n − 1) / (n + 1), and centred terms lose another degree of freedom.
    return moved * math.sqrt((len(parts) + 1) / max(len(parts) - 1, 1) / count)
