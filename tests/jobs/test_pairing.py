"""Two threads must give what one gives, and leave the caller's settings as they were."""

import threading
import time

import numpy as np
import pytest
import torch
from helpers import constant, linear_system_log, linear_system_value
from threadpoolctl import threadpool_limits

import torch_ope
from torch_ope.demo import RUN
from torch_ope.engine import stages
from torch_ope.modules import seeded
from torch_ope.pairing import check_other_task, lanes, paired, side_by_side

CPU = torch.device("cpu")
CHECKPOINTS = sorted(RUN.iterdir())[-3:]


@pytest.fixture
def cores(monkeypatch):
    """Gives torch a number of threads, which a job takes for the user's choice."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.get_num_threads()
    return lambda count: threadpool_limits(count, "openmp")


def test_tasks_run_at_once_with_half_of_the_threads_each_and_the_callers_modes(cores):
    both = threading.Barrier(2, timeout=30)

    def task():
        both.wait()
        return torch.get_num_threads(), torch.is_grad_enabled(), lanes()

    with cores(4):
        with paired(CPU), torch.no_grad():
            assert side_by_side([task, task, lambda: 3, lambda: 4]) == [(2, False, 1), (2, False, 1), 3, 4]
        assert torch.get_num_threads() == 4 and lanes() == 1


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_other_task_and_reaches_the_caller(order, failure, cores):
    begun, finished = threading.Event(), []

    def failing():
        begun.wait(30)
        raise failure

    def long():
        begun.set()
        for _ in range(3000):
            time.sleep(0.01)
            check_other_task()
        finished.append(True)

    with cores(2), pytest.raises(failure), paired(CPU):
        side_by_side([failing, long][::order])
    assert not finished and not [t for t in threading.enumerate() if t.name.startswith("torch_ope")]


def test_each_task_gets_its_own_seeds_numbers(cores):
    def drawing(seed):
        found = []
        for _ in range(5):
            with seeded(seed, CPU):
                time.sleep(0.002)
                found.append(torch.rand(()).item())
        return found

    with cores(2), paired(CPU):
        found = side_by_side([lambda: drawing(1), lambda: drawing(2)])
    alone = [torch.rand((), generator=torch.Generator().manual_seed(seed)).item() for seed in (1, 2)]
    assert found == [5 * [number] for number in alone]


def test_training_on_two_threads_repeats_exactly_and_is_right(cores, brief_training):
    log, policy = linear_system_log(1000), constant(0.5)
    with cores(2):
        first, second = (torch_ope.train(log, policy, gamma=0.9) for _ in range(2))
    torch.testing.assert_close(
        (first.weights, first.model.weights), (second.weights, second.model.weights), rtol=0, atol=0
    )
    (result,) = torch_ope.evaluate(log, policy, features=first, gamma=0.9)
    assert result.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.1)


@pytest.mark.parametrize("features", ["learned", "agent", f"actor@{CHECKPOINTS[0]}"], ids=lambda x: x[:5])
def test_two_threads_give_one_threads_estimates(features, cores, cartpole_log, brief_training, monkeypatch):
    options, used, assess = {"stochastic": True, "gamma": 0.9, "ridge": 1e-2}, set(), stages.assess
    monkeypatch.setattr(stages, "assess", lambda *given: used.add(threading.get_ident()) or assess(*given))
    if features == "learned":
        features = torch_ope.train(cartpole_log, CHECKPOINTS, stochastic=True, gamma=0.9)
    found = []
    for count in (1, 2):
        with cores(count):
            results = torch_ope.evaluate(cartpole_log, CHECKPOINTS, features=features, **options)
        found.append([result.interval for result in results])
        assert len(used) == count
    np.testing.assert_allclose(*found, rtol=1e-3)


def test_a_users_code_runs_on_the_callers_thread_alone(cores, brief_training):
    used = set()

    def noting(action):
        return lambda states: used.add(threading.get_ident()) or constant(action)(states)

    with cores(2):
        torch_ope.evaluate(linear_system_log(100), [noting(0.5), noting(-0.5)], gamma=0.9)
    assert used == {threading.get_ident()}
