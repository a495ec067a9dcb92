"""DualDICE (Nachum et al., 2019) over linear functions, where its saddle point has a closed form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments


@dataclass(frozen=True, eq=False)
class DualDice:
    """The saddle point f = φᵀ`primal`, g = φᵀ`dual`, both [..., d]. `weights` [..., N] is each row's g."""

    value: Tensor
    weights: Tensor
    primal: Tensor
    dual: Tensor


def dual_dice(phi: Tensor, next_phi: Tensor, reward: Tensor, nu0: Tensor, *, gamma: float) -> DualDice:
    """Solve (A.2), min_f max_g mean[(f − γf′)g − g²/2] − E f(s₀, a₀), and return mean(g·r).

    With A = mean φ(φ − γφ′)ᵀ, the gradients vanish at Aᵀy = ν₀ and Ax = mean(φφᵀ)y. By Theorem 6 the value is
    that of `RidgeEmbedding` at λ = 0. It is NaN for a policy that leaves the rows' span.
    """
    discount = Horizon.of(None, gamma).gamma
    moments = Moments.of(phi.double(), next_phi.double(), reward).with_weight(1.0)
    system, start = moments.gram - discount * moments.cross, nu0.double()[..., None, :]
    inverse = torch.linalg.pinv(system, rtol=1e-12)
    dual = start @ inverse
    exists = (dual @ system - start).norm(dim=-1, keepdim=True) <= 1e-6 * start.norm(dim=-1, keepdim=True)
    dual = torch.where(exists, dual, torch.nan)
    primal = dual @ moments.gram @ inverse.mT
    dual, primal = dual[..., 0, :], primal[..., 0, :]
    return DualDice(dual @ moments.reward, dual @ phi.double().T, primal, dual)
