"""A log as the float32 tensors that the neural baselines train on."""

from itertools import pairwise

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from torch_ope import Transitions
from torch_ope.modules import mixed_precision
from torch_ope.policies.target import Target


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class LogTensors:
    """Observations stay raw, as the policies take them. `inputs` standardises them for a network."""

    def __init__(self, log: Transitions) -> None:
        assert log.spaces is not None
        self.space = log.spaces.action
        self.observations, self.following, self.starts, self.rewards, self.terminated = (
            torch.as_tensor(array).float()
            for array in (log.observations, log.next_observations, log.starts, log.rewards, log.terminated)
        )
        self.actions = torch.as_tensor(log.actions)
        self.mean, self.std = self.observations.mean(0), self.observations.std(0) + 1e-5

    def inputs(self, observations: Tensor, actions: Tensor) -> Tensor:
        if isinstance(self.space, Discrete):
            actions = nn.functional.one_hot(actions, int(self.space.n))
        return torch.cat([(observations - self.mean) / self.std, actions.float()], 1)

    def acted(self, observations: Tensor, target: Target) -> Tensor:
        """The inputs with the policy's own action."""
        return self.inputs(observations, target.sample(observations, self.space))


def forward(network: nn.Sequential, inputs: Tensor) -> Tensor:
    """In torch_ope's precision: bfloat16 between the first and last layers, where the processor has it."""
    first, *middle, last = network
    hidden = first(inputs)
    with mixed_precision(inputs.device):
        for layer in middle:
            hidden = layer(hidden)
    return last(hidden.float())
