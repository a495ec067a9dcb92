"""The base class of the policies that this package rebuilds from their files."""

from typing import Any

from torch import Tensor, nn

from torch_ope.data.frame_history import FrameHistory
from torch_ope.data.transitions import Transitions
from torch_ope.spaces import is_turned

# These differ along a run, and play no part in a forward pass.
_UNUSED = ("exploration_rate", "count")


class Agent(nn.Module):
    """A policy that takes raw observations, with channels first or last, and acts in the environment's units.

    Asked to sample, one that is no distribution explores at `exploration_rate`. `sampling_notes` say how its
    samples differ from its library's. `history` is what it must be shown beside each observation.
    """

    observation_space: Any
    normalizer: nn.Module
    is_distribution = False
    exploration_rate = 0.0
    sampling_notes: tuple[str, ...] = ()
    history = FrameHistory()

    @property
    def sees_history(self) -> bool:
        return bool(self.history)

    def takes(self, shape: tuple[int, ...], part: Any) -> bool:
        """Whether it also takes arrays of `shape` for this `part` of its observation space."""
        return is_turned(shape, part)

    def check_log(self, log: Transitions, source: str) -> None:
        """Raise an `InputError` if the log shows that this agent would not get the inputs that it needs."""

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def architecture(self) -> str:
        """A text that is the same for agents whose forward passes differ in their `tensors` alone."""
        settings = [
            (name, key, value)
            for name, module in self.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, int | float | str) and key not in _UNUSED
        ]
        shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors().items()]
        spaces = self.observation_space, getattr(self, "action_space", None)
        return repr((self, self.history, spaces, settings, shapes))
