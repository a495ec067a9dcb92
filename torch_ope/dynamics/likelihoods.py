"""Negative log-likelihoods, weighted by the noise (Seitzer et al., 2022) to keep hard rows in play."""

import torch
from torch import Tensor
from torch.special import log_ndtr

_LEAST_MASS = 1e-6


def gaussian(errors: Tensor, log_noise: Tensor) -> Tensor:
    noise = log_noise.exp()
    return noise.detach() * ((errors / noise).square() / 2 + log_noise)


def censored(errors: Tensor, log_noise: Tensor, slack: Tensor) -> Tensor:
    """For targets that are known only to within `slack`, as in a Tobit model. It is 0 for exact ones."""
    noise = log_noise.exp()
    # In float32, its gradient overflows far out in the tail.
    near, far = log_ndtr(((torch.stack([slack, -slack]) - errors.abs()) / noise).double())
    return -noise.detach() * (near + (_LEAST_MASS - (far - near).expm1()).log()).float() * (slack > 0)
