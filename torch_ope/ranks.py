"""Several processes that share one job, through `torch.distributed`. Outside `distributed` there is one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ope.errors import InputError, summary

# Where collectives run. A process group that the caller made for other work is never used unasked.
_DEVICE: ContextVar[torch.device | None] = ContextVar("device", default=None)


def count() -> int:
    return 1 if _DEVICE.get() is None else dist.get_world_size()


def rank() -> int:
    return 0 if _DEVICE.get() is None else dist.get_rank()


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        cause = f"another rank failed or cannot be reached ({summary(error)})"
        raise InputError("torchrun", cause, "See that rank's own error, and start the job again") from error


@contextmanager
def distributed(device: str | None = None) -> Iterator[None]:
    """Inside, `evaluate` and `train` share their work between the ranks, which must all call them alike.

    It uses the default process group, or else starts the one that `torchrun` describes: NCCL with one GPU a
    rank, or Gloo where there is none or `device` is "cpu".
    """
    starts = not (dist.is_available() and dist.is_initialized())
    if starts and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if starts:
        on_gpu, local = torch.cuda.is_available() and device != "cpu", int(os.environ.get("LOCAL_RANK", 0))
        if on_gpu and (local >= torch.cuda.device_count() or device not in (None, "cuda")):
            remedy = "Start at most one rank a GPU with no --device, or pass --device cpu"
            raise InputError("torchrun", f"rank {local} of this machine has no GPU of its own", remedy)
        if on_gpu:
            torch.cuda.set_device(local)
        with _talking():
            dist.init_process_group("nccl" if on_gpu else "gloo")
    # A group that was opened with no backend has one for each device, or for the GPU alone.
    token = _DEVICE.set(torch.device("cpu" if "cpu:" in dist.get_backend_config() else "cuda"))
    try:
        yield
    finally:
        _DEVICE.reset(token)
        if starts:
            dist.destroy_process_group()


def add_(tensors: Sequence[Tensor]) -> None:
    """Replace each of `tensors`, which share a dtype, by its sum over the ranks."""
    if count() > 1:
        joined = torch.cat([tensor.flatten() for tensor in tensors]).to(_DEVICE.get())
        with _talking():
            dist.all_reduce(joined)
        for tensor, part in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def from_first(content: bytes) -> bytes:
    """The first rank's `content`."""
    if count() == 1:
        return content
    size = torch.tensor(len(content) if rank() == 0 else 0)
    add_([size])
    if not size:
        return b""
    held = torch.frombuffer(bytearray(content if rank() == 0 else int(size)), dtype=torch.uint8)
    held = held.to(_DEVICE.get())
    with _talking():
        dist.broadcast(held, 0)
    return held.numpy(force=True).tobytes()


def largest(value: float) -> float:
    each = torch.zeros(count(), dtype=torch.float64)
    each[rank()] = value
    add_([each])
    return each.max().item()


def check_alike(job: object) -> None:
    """Refuse ranks whose `job` reads differently from the first one's."""
    text = repr(job).encode()
    if largest(from_first(text) != text):
        cause = "the ranks were given different logs, policies or options"
        raise InputError("torchrun", cause, "Start each with the same command and the same files")
