"""Policies with a hidden state, each seen as a step from observations and memory to an output and memory."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from torch_ope.data.frame_history import FrameHistory
from torch_ope.errors import InputError
from torch_ope.observations import leaves, nested


class Recurrent(nn.Module):
    """A policy with a memory of its episode, as a matrix [N, M]. Called plainly, it is at a first step."""

    history = FrameHistory()

    @property
    def sees_history(self) -> bool:
        return bool(self.history)

    def first_memory(self, observations: Any) -> Tensor:
        """The memory before an episode's first observation, for a batch of that many rows."""
        raise NotImplementedError

    def step(self, observations: Any, memory: Tensor) -> tuple[Any, Tensor]:
        """What a `Policy` returns, and the memory after these observations."""
        raise NotImplementedError

    def forward(self, observations: Any) -> Any:
        return self.step(observations, self.first_memory(observations))[0]


def _tensors(state: Any) -> dict[str, Tensor]:
    return leaves(tuple(state) if isinstance(state, list) else state, "its state")


class UsersRecurrent(Recurrent):
    """A user's `policy(observations, state)`, which returns its output and its next state.

    The first state is `policy.initial_state(rows)`, or else None, which must mean zeros as in torch's layers.
    """

    def __init__(self, policy: Any, source: object) -> None:
        super().__init__()
        self.policy, self._source = policy, source
        # Each tensor of the state: its axis of rows, and its first value for one row, with that axis first.
        self._layout: dict[str, tuple[int, Tensor]] = {}

    def _call(self, observations: Any, state: Any) -> tuple[Any, Any]:
        found = self.policy(observations, state)
        if not (isinstance(found, tuple | list) and len(found) == 2):
            cause = f"it takes a state, but returned a {type(found).__name__}"
            raise InputError(self._source, cause, "Return a pair: the output, and the next state")
        return found[0], found[1]

    def _find_layout(self, observations: Any) -> None:
        """The axis of rows is the one that differs between batches of two sizes."""
        batches = [nested({key: x[[0] * n] for key, x in leaves(observations).items()}) for n in (2, 3)]
        start = getattr(self.policy, "initial_state", None)
        two, three = (
            _tensors(start(n) if start else self._call(batch, None)[1])
            for n, batch in zip((2, 3), batches, strict=True)
        )
        layout = {}
        for key, part in two.items():
            axes = [axis for axis in range(part.ndim) if part.shape[axis] != three[key].shape[axis]]
            if len(axes) != 1:
                cause = f"its state has a tensor {list(part.shape)} with no one axis for the batch's 2 rows"
                raise InputError(self._source, cause, "Keep a state for each row")
            first = part.movedim(axes[0], 0)[:1]
            layout[key] = axes[0], first if start else torch.zeros_like(first)
        self._layout = layout
        if not start:
            from_zeros = self.step(batches[0], self.first_memory(batches[0]))[1]
            if not torch.allclose(from_zeros, self._joined(nested(two)), atol=1e-5):
                self._layout, cause = {}, "a state of None does not act as one of zeros"
                raise InputError(self._source, cause, "Give it a method initial_state(rows)")

    def _joined(self, state: Any) -> Tensor:
        given = _tensors(state)
        rows = [given[key].movedim(axis, 0) for key, (axis, _) in self._layout.items()]
        return torch.cat([part.reshape(len(part), -1).float() for part in rows], 1)

    def first_memory(self, observations: Any) -> Tensor:
        if not self._layout:
            self._find_layout(observations)
        given = next(iter(leaves(observations).values()))
        first = torch.cat([first.flatten().float() for _, first in self._layout.values()])
        return first.to(given.device).expand(len(given), -1)

    def step(self, observations: Any, memory: Tensor) -> tuple[Any, Tensor]:
        columns = memory.split([first.numel() for _, first in self._layout.values()], 1)
        state = {
            key: part.reshape(-1, *first.shape[1:]).movedim(0, axis).to(first.dtype).contiguous()
            for (key, (axis, first)), part in zip(self._layout.items(), columns, strict=True)
        }
        output, following = self._call(observations, nested(state))
        return output, self._joined(following)


def with_its_state(policy: Any, source: object) -> Any:
    """`policy`, as a `Recurrent` if it takes a state. Refuses recurrent layers whose state is hidden."""
    if isinstance(policy, Recurrent):
        return policy
    is_module, others = isinstance(policy, nn.Module), []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(policy.forward if is_module else policy).parameters.values()
        others = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
    # torch's recurrent layers are known by their weights' names, also in an exported program.
    layers = is_module and any(
        name.rpartition(".")[2].startswith("weight_hh") for name in policy.state_dict()
    )
    if hasattr(policy, "initial_state") or (layers and others):
        return UsersRecurrent(policy, source)
    if layers:
        cause = "it has recurrent layers, but takes no state, so its memory cannot be followed"
        remedy = "Give it a forward(observations, state) that returns the output and the next state"
        raise InputError(source, cause, remedy)
    return policy
