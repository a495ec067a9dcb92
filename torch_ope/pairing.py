"""Two Python threads, each with half of torch's threads, for work that is made of small operations.

torch's own threads share out each operation, and on small ones they gain next to nothing. Two threads that
each have whole tasks gain more, since torch frees the interpreter while it computes.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import chain
from threading import Event, RLock
from typing import Any, NamedTuple

import torch

from torch_ope import ranks
from torch_ope.threads import adjust_threads, halved_threads


class _Tasks(NamedTuple):
    """What the tasks that are running side by side share."""

    turn: RLock
    failed: Event


_SECOND: ContextVar[ThreadPoolExecutor | None] = ContextVar("second", default=None)
_TASKS: ContextVar[_Tasks | None] = ContextVar("tasks", default=None)


@contextmanager
def paired(device: torch.device, wanted: bool = True) -> Iterator[None]:
    """Inside, `side_by_side` has a second thread, if that is `wanted` and torch has a core for it.

    A GPU needs none, and ranks must all talk in one order.
    """
    wanted = wanted and device.type == "cpu" and ranks.count() == 1
    if not wanted or torch.get_num_threads() < 2 or _TASKS.get() or _SECOND.get():
        yield
        return
    with halved_threads() as join, ThreadPoolExecutor(1, "torch_ope", join) as second, _SECOND.set(second):
        yield


def lanes() -> int:
    """How many tasks `side_by_side` would run at once."""
    return 2 if _SECOND.get() and not _TASKS.get() else 1


def side_by_side(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each task's result. The first runs on this thread, and the others on whichever is free."""
    second = _SECOND.get()
    if second is None or _TASKS.get() or len(tasks) < 2:
        return [task() for task in tasks]
    found: list[Any] = [None] * len(tasks)
    waiting, shared = iter(range(2, len(tasks))), _Tasks(RLock(), Event())
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def work(first: int) -> None:
        with _TASKS.set(shared), torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            for place in chain([first], waiting):
                check_other_task()
                adjust_threads()
                found[place] = tasks[place]()

    other = second.submit(work, 1)
    other.add_done_callback(lambda done: shared.failed.set() if done.exception() else None)
    try:
        with suppress(CancelledError):
            work(0)
        other.result()
    finally:
        shared.failed.set()
    return found


def check_other_task() -> None:
    """Give up a task whose neighbour has failed or been interrupted."""
    if (tasks := _TASKS.get()) and tasks.failed.is_set():
        raise CancelledError


def in_turn() -> AbstractContextManager[Any]:
    """For tasks' use of what the whole process shares, such as torch's random numbers."""
    check_other_task()
    return tasks.turn if (tasks := _TASKS.get()) else nullcontext()
