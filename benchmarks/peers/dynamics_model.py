"""Rollouts in a learned model of the next state, reward and termination, kept within the log's ranges."""

import math

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from peers.tensors import LogTensors, forward, mlp
from torch_ope import Transitions
from torch_ope.policies.target import Target

_ROLLOUTS = 256


def model_rollouts(log: Transitions, targets: list[Target], gamma: float, steps: int = 20_000) -> list[float]:
    data = LogTensors(log)
    inputs = data.inputs(data.observations, data.actions)
    outcomes = torch.cat([data.following - data.observations, data.rewards[:, None]], 1)
    mean, std = outcomes.mean(0), outcomes.std(0) + 1e-6
    outcomes = (outcomes - mean) / std

    model = mlp(inputs.shape[1], 256, 256, 256, outcomes.shape[1] + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-5, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (256,))
        output = forward(model, inputs[rows])
        loss = mse_loss(output[:, :-1], outcomes[rows])
        loss += binary_cross_entropy_with_logits(output[:, -1], data.terminated[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    model.requires_grad_(False)
    lowest, highest = data.following.aminmax(dim=0)
    values = []
    for target in targets:
        states = data.starts[torch.arange(_ROLLOUTS) * len(data.starts) // _ROLLOUTS]
        returns, weight = torch.zeros(_ROLLOUTS), torch.ones(_ROLLOUTS)
        for _ in range(math.ceil(math.log(1e-3) / math.log(gamma))):
            output = model(data.acted(states, target))
            outcome = mean + std * output[:, :-1]
            returns += weight * outcome[:, -1].clamp(*data.rewards.aminmax())
            weight *= gamma * (1 - output[:, -1].sigmoid())
            states = (states + outcome[:, :-1]).clamp(lowest, highest)
        values.append(returns.mean().item())
    return values
