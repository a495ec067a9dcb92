"""Keeping a job's threads to the cores that other processes leave idle.

Threads wait for each other after every operation, so one that shares its core holds up all the others.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import psutil
import torch
from threadpoolctl import ThreadpoolController

# The system counts CPU time in hundredths of a second, so a shorter look would be mostly noise.
_SHORTEST_LOOK = 0.25
# The share of a core that other processes may use before it counts as theirs.
_SLACK = 0.3


class _Usage(NamedTuple):
    """The time of a look, and the CPU seconds that other processes had spent by then on our cores."""

    time: float
    others: float


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _usage() -> _Usage:
    cores, times = _cores(), enumerate(psutil.cpu_times(percpu=True))
    busy = sum(own.user + own.system + getattr(own, "nice", 0) for core, own in times if core in cores)
    return _Usage(time.monotonic(), busy - time.process_time())


class _Meter:
    """Counts the cores that other processes have left idle since the last look."""

    def __init__(self) -> None:
        self._last, self._idle = _usage(), len(_cores())

    def idle_cores(self) -> int:
        if time.monotonic() - self._last.time >= _SHORTEST_LOOK:
            before, self._last = self._last, _usage()
            taken = (self._last.others - before.others) / (self._last.time - before.time)
            self._idle = max(len(_cores()) - math.ceil(taken - _SLACK), 1)
        return self._idle


class _Limit(NamedTuple):
    """The caller's thread count, what undoes the limit in force, and how many callers share the cores."""

    most: int
    undo: ExitStack
    callers: int = 1


_METER = _Meter()
_LIMIT: ContextVar[_Limit | None] = ContextVar("limit", default=None)


def _set_by_user() -> bool:
    """torch starts with a thread for each core, physical or logical, so any other count was chosen."""
    cores = len(_cores())
    usual = cores, min(cores, psutil.cpu_count(logical=False) or cores), os.cpu_count()
    return any(map(os.getenv, ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))) or torch.get_num_threads() not in usual


@contextmanager
def _at_most(count: int, pools: ThreadpoolController) -> Iterator[None]:
    """`torch.set_num_threads` changes MKL's settings for good, so it is only for a count that is fixed."""
    before = torch.get_num_threads()
    lowered = {pool["prefix"]: min(pool["num_threads"], count) for pool in pools.info()}
    with pools.limit(limits=lowered), ExitStack() as undo:
        if f"mkl_get_max_threads() : {before}\n" in torch.__config__.parallel_info():
            torch.set_num_threads(count)
            undo.callback(torch.set_num_threads, before)
        yield


@contextmanager
def halved_threads() -> Iterator[Callable[[], object]]:
    """Inside, this thread has half of its count. It gives what a new thread must call for the other half."""
    half, pools, follows_load = torch.get_num_threads() // 2, ThreadpoolController(), _LIMIT.get()

    def join() -> None:
        # A thread's own count is set when it is first asked for.
        torch.get_num_threads()
        pools.select(user_api="openmp").limit(limits=half)
        _LIMIT.set(follows_load and _Limit(half, ExitStack(), 2))

    with _at_most(half, pools), ExitStack() as undo, _LIMIT.set(follows_load and _Limit(half, undo, 2)):
        yield join


def adjust_threads() -> None:
    """Inside `on_idle_cores`, look at the machine's load again. It is cheap enough for every step."""
    if (limit := _LIMIT.get()) is None:
        return
    count = min(max(_METER.idle_cores() // limit.callers, 1), limit.most)
    if count == torch.get_num_threads():
        return
    limit.undo.close()
    if count < limit.most:
        limit.undo.enter_context(_at_most(count, ThreadpoolController()))


@contextmanager
def on_idle_cores() -> Iterator[None]:
    """Inside, torch and NumPy have at most a thread for each idle core, unless the user has set a count."""
    if _LIMIT.get() is not None or _set_by_user():
        yield
        return
    with ExitStack() as undo, _LIMIT.set(_Limit(torch.get_num_threads(), undo)):
        adjust_threads()
        yield
