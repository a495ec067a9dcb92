"""The thread count, on a made-up machine of four cores whose load the test sets."""

from types import SimpleNamespace

import pytest
import torch
from helpers import linear_system_log
from threadpoolctl import threadpool_limits

import torch_ope
from torch_ope import threads


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(now=0.0, own=0.0, busy=0.0, others=0.0)

    def monotonic():
        state.now += 1
        state.own += 1
        state.busy += 1 + state.others
        return state.now

    def cpu_times(percpu):
        return [SimpleNamespace(user=state.busy / 4, system=0.0)] * 4 + [SimpleNamespace(user=9 * state.now)]

    def process_time():
        return state.own - 1

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=monotonic, process_time=process_time))
    monkeypatch.setattr(threads.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 4)
    monkeypatch.setattr(threads.os, "cpu_count", lambda: 5)
    monkeypatch.setattr(threads, "_cores", lambda: {0, 1, 2, 3})
    monkeypatch.setattr(threads, "_METER", threads._Meter())
    torch.get_num_threads()
    with threadpool_limits(4, "openmp"):
        yield state


def test_the_count_follows_the_load_and_is_put_back(machine):
    seen = []
    with pytest.raises(KeyboardInterrupt), threads.on_idle_cores():
        for machine.others in (0.1, 1, 2.9, 0, 7):
            threads.adjust_threads()
            threads.adjust_threads()
            seen.append(torch.get_num_threads())
        raise KeyboardInterrupt
    assert seen == [4, 3, 1, 4, 1] and torch.get_num_threads() == 4


def test_a_count_that_the_user_set_stays(machine, monkeypatch):
    machine.others = 3
    with threadpool_limits(3, "openmp"), threads.on_idle_cores():
        assert torch.get_num_threads() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with threads.on_idle_cores():
        assert torch.get_num_threads() == 4


def test_a_job_makes_way_for_a_process_that_starts_while_it_runs(machine):
    seen = []

    def policy(observations):
        machine.others = 3
        seen.append(torch.get_num_threads())
        return observations.clamp(-1, 1)

    torch_ope.evaluate(linear_system_log(20), policy, features="observations", gamma=0.5)
    assert seen[-1] < seen[0] == torch.get_num_threads() == 4
