"""Following the log for as long as it acts as the policy would, so that fewer steps lean on the features.

The true Q's TD residual has mean 0 at every row, whatever came before. So does any sum of later residuals
whose coefficients are known by then, and no behaviour probabilities are needed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ope.linear.horizon import Horizon


def kernel_variance(draws: Tensor, reach: Tensor) -> Tensor:
    """From a policy's draws [m, N, *shape] of actions that count as its own within `reach` [*shape]."""
    return reach**2 + (draws[0] - draws[-1]).square().mean(0) / 2


def agreement(choice: Tensor, actions: Tensor, variance: Tensor | None) -> Tensor:
    """How near each of `actions` is to the policy's choice, from 0 to 1, as [N].

    `choice` is probabilities [N, A], or draws [m, N, *shape] with their `kernel_variance`.
    """
    if variance is None:
        return choice.gather(1, actions[:, None])[:, 0] / choice.amax(1)
    distances = (choice.mean(0) - actions).square() / variance
    return (-distances.reshape(len(actions), -1).mean(1) / 2).exp().float()


class Links(NamedTuple):
    """For each row, as [..., N]: how far a trace carries on to the next row, and the row's own weight."""

    carry: Tensor
    weight: Tensor


def accumulate_(values: Tensor, carry: Tensor, length: int) -> Tensor:
    """x_t += carry_t · x_{t+1} from the end of each run of `length` rows, in place, for values [N, ...]."""
    whole = len(values) - len(values) % length
    steps, carries = (x[:whole].unflatten(0, (whole // length, length)).unbind(1) for x in (values, carry))
    for step in reversed(range(length - 1)):
        steps[step].addcmul_(carries[step], steps[step + 1])
    if whole < len(values):
        accumulate_(values[whole:], carry[whole:], len(values) - whole)
    return values


def averaged_(
    phi: Tensor, next_phi: Tensor, reward: Tensor, carry: Tensor, span: Horizon, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """next_phi [N, d] and reward [N] such that each row's TD residual is the mean along its trace.

    Also the traces' discounted lengths [N], by which the rows must be weighted to stay unbiased. With a
    finite horizon Q changes from step to step, so there are no traces. `next_phi` is changed in place.
    """
    if span.steps is not None or span.gamma == 0:
        return next_phi, reward, torch.ones_like(carry)
    carry = span.gamma * carry[:, None].to(phi.dtype)
    rewards, lengths = accumulate_(torch.stack([reward, torch.ones_like(reward)], 1), carry, steps).T
    change = accumulate_(next_phi.sub_(phi, alpha=1 / span.gamma), carry, steps)
    mean = change.div_(lengths[:, None].to(phi.dtype)).add_(phi, alpha=1 / span.gamma)
    return mean, rewards / lengths, lengths.to(phi.dtype)
