"""One training step. On a GPU its hundreds of small kernels are recorded once, and replayed as one launch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torch_ope.training.optimizer import Phase, WhitenedAdam

Named = dict[str, Tensor]
Loss = Callable[[Named], tuple[Tensor, Named]]
"""From a step's inputs to its loss and that loss's named terms."""

_WARM_UP_STEPS = 4


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """A CUDA graph cannot be recorded on the default stream, nor be warmed up there."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def recorded(work: Callable[[], Named]) -> Callable[[], Named]:
    """`work` as a CUDA graph, not yet run. It always reads and writes the same memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        outputs = work()

    def replay() -> Named:
        graph.replay()
        return {name: output.clone() for name, output in outputs.items()}

    return replay


class Stepper:
    """To `replay`, the loss must depend on its inputs and the weights alone, and never wait for the GPU."""

    def __init__(self, loss: Loss, optimizer: WhitenedAdam, replay: bool) -> None:
        self._loss, self._optimizer, self._replay, self._taken = loss, optimizer, replay, 0
        self._graphs: dict[Phase, tuple[Named, Callable[[], Named]]] = {}

    def _step(self, inputs: Named, phase: Phase) -> Named:
        loss, terms = self._loss(inputs)
        self._optimizer.step(loss, phase)
        return {name: term.detach() for name, term in terms.items()}

    def __call__(self, inputs: Named, count: int, pace: float) -> Named:
        phase = self._optimizer.begin(count, pace)
        self._taken += 1
        if not self._replay or phase.refreshes or self._taken <= _WARM_UP_STEPS:
            return self._step(inputs, phase)
        if phase not in self._graphs:
            held = {name: tensor.clone() for name, tensor in inputs.items()}
            self._graphs[phase] = held, recorded(lambda: self._step(held, phase))
        held, replay = self._graphs[phase]
        for name, tensor in inputs.items():
            held[name].copy_(tensor)
        return replay()
