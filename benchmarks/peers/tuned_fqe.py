"""One neural FQE for one deterministic policy, with the settings of DOPE (Fu et al., 2021)."""

import copy

import torch

from peers.tensors import LogTensors, forward, mlp
from torch_ope import Transitions
from torch_ope.policies.target import Target


def tuned_fqe(log: Transitions, target: Target, gamma: float, steps: int = 100_000) -> float:
    data = LogTensors(log)
    logged, following = data.inputs(data.observations, data.actions), data.acted(data.following, target)
    # The network's output is a reward per step, in units of the rewards' root mean square.
    unit = data.rewards.square().mean().sqrt() / (1 - gamma)
    rewards, discounts = data.rewards / unit, gamma * (1 - data.terminated)
    lowest, highest = min(rewards.min().item(), 0) / (1 - gamma), max(rewards.max().item(), 0) / (1 - gamma)

    critic = mlp(logged.shape[1], 256, 256, 1)
    slow = copy.deepcopy(critic).requires_grad_(False)
    weights, slow_weights = tuple(critic.parameters()), tuple(slow.parameters())
    optimizer = torch.optim.AdamW(weights, lr=3e-4, weight_decay=1e-5, fused=True)
    for _ in range(steps):
        rows = torch.randint(len(logged), (256,))
        goal = (rewards[rows] + discounts[rows] * forward(slow, following[rows])[:, 0]).clamp(lowest, highest)
        loss = ((forward(critic, logged[rows])[:, 0] - goal) / (1 - gamma)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            torch.foreach.lerp_(slow_weights, weights, 0.005)
    return (unit * slow(data.acted(data.starts, target)).mean()).item()
