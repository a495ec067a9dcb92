"""Choosing among Q-functions on held-out rows, with no true values.

The main rule is pairwise Bellman validation (van der Laan, Syrgkanis and Kallus). Unlike a squared TD error,
it does not favour a flat Q where transitions are noisy.
"""

import torch
from torch import Tensor


def bellman_regrets(products: Tensor) -> Tensor:
    """Each candidate's max_j mean[h·e_i] − ¼ max(0, mean[h·(e_i − e_j)]), with h = Q_i − Q_j, as [..., C].

    `products` [..., C, C] holds mean[Q_i·e_j], where e_j = Q_j − r − γQ_j′. Lower is better.
    """
    own = products.diagonal(dim1=-2, dim2=-1)[..., None] - products.mT
    return (own - (own + own.mT).clamp(min=0) / 4).amax(-1)


def tournament_losses(q: Tensor, errors: Tensor) -> Tensor:
    """The LSTD tournament (Liu et al., 2025), from each candidate's Q and TD error [C, n], as [C].

    It is the largest |mean[f·e_i]| over f = Q_i and each Q_j − Q_i, all scaled to unit deviation.
    """
    tests = q - q[:, None] + torch.eye(len(q)).to(q)[..., None] * q
    deviations = tests.std(-1, correction=0)
    moments = (tests * errors[:, None]).mean(-1).abs()
    return torch.where(deviations > 0, moments / deviations, 0.0).amax(-1)
