"""What a policy is."""

from typing import Any, Protocol

from torch import Tensor
from torch.distributions import Distribution


class Policy(Protocol):
    """Anything that maps a batch of raw observations to actions, such as an `nn.Module`.

    Observations are floats [N, *shape] from a Box (uint8 stays uint8), int64 [N] from a Discrete space, or a
    dict of those. It returns one of:

    - actions: floats [N, *shape] for a Box, which are clipped to its bounds, or integers [N];
    - scores [N, A] for discrete actions (Q-values, logits or probabilities), of which the highest is taken;
    - a `Distribution` over actions, whose mode is taken unless the policy is marked `stochastic`.

    A recurrent one takes `(observations, state)`, and returns one of those with its next state.

    It may carry `observation_space` and `action_space` attributes, which are then checked against the log.
    """

    def __call__(self, observations: Any, /) -> Tensor | Distribution: ...
