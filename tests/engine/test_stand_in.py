"""Whole jobs down the CUDA path, on a stand-in device, so that its faults show without a GPU."""

import numpy as np
import pytest
import torch
from helpers import Table, constant, linear_system_log
from stand_in import stand_in
from torch import nn

import torch_ope
from torch_ope import Tuning, evaluate
from torch_ope.demo import RUN
from torch_ope.dynamics.rollouts import Simulator

TINY = Tuning(
    widths=(16, 16), rounds=40, members=2, model_widths=(16, 16), model_rounds=16, imagined_rows=400
)
CHECKPOINTS = sorted(RUN.iterdir())[-2:]


def test_the_stand_in_refuses_and_counts_what_cuda_would():
    with stand_in() as device:
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        assert (there + 1).is_cuda and nn.Linear(3, 1).to("cuda")(there).is_cuda
        device.counts.clear()
        for mistake in (lambda: there + here, there.numpy, lambda: nn.Linear(3, 1)(there)):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()
        assert (there.cpu() + here).sum() == (there + here.to(there)).sum().item()
        assert (device.counts["uploads"], device.counts["waits"]) == (1, 2)


def same_on_both(*arguments, **options):
    cpu = evaluate(*arguments, effort=TINY, gamma=0.9, **options)
    with stand_in() as device:
        gpu = evaluate(*arguments, effort=TINY, gamma=0.9, device="cuda", **options)
    assert gpu.settings["device"] == "cuda" and device.counts["operations"] > 100
    np.testing.assert_allclose([p.interval for p in gpu], [p.interval for p in cpu], rtol=0.05)
    return device


@pytest.mark.parametrize("kind", ["checkpoints", "continuous"])
def test_training_and_rollout_steps_make_no_transfer(kind, cartpole_log, monkeypatch):
    torch.manual_seed(0)
    job = torch_ope.load_log(cartpole_log).sampled(3000, 0), CHECKPOINTS
    if kind == "continuous":
        job = linear_system_log(100), [nn.Sequential(nn.Linear(1, 1), nn.Tanh()) for _ in range(2)]
    transfers, advance = [], Simulator._advance

    def counted(*arguments):
        before = device.transfers
        found = advance(*arguments)
        transfers.append(device.transfers - before)
        return found

    monkeypatch.setattr(Simulator, "_advance", counted)
    with stand_in() as device:
        job[1][:] = [policy.to("cuda") if isinstance(policy, nn.Module) else policy for policy in job[1]]
        results = evaluate(*job, effort=TINY, gamma=0.95, device="cuda", terminates={0: [-9, 9]})
    assert device.counts["replays"] > 20 and len(transfers) > 20 and not any(transfers)
    assert all(result.value is not None for result in results)


@pytest.mark.parametrize("features", ["agent", "fourier:16+tiles:16"])
def test_checkpoints_that_were_loaded_beforehand(features, cartpole_log):
    policies = torch_ope.load_policies(CHECKPOINTS, "cpu", stochastic=True)
    same_on_both(
        torch_ope.load_log(cartpole_log).sampled(3000, 0), policies, features=features, ridge=1e-3, rollouts=1
    )


@pytest.mark.parametrize("options", [{"horizon": 10}, {"bootstrap": 20}, {"reweight": False}])
def test_plain_functions_get_inputs_that_numpy_can_read(options):
    policies = [constant(0.5), lambda s: torch.as_tensor(np.tanh(s.numpy()))]
    same_on_both(linear_system_log(100), policies, features=lambda s: s, **options)


def test_a_table():
    policy = Table(np.full((16, 4), 0.25))
    same_on_both(torch_ope.collect("FrozenLake-v1", policy, 5000, stochastic=True), policy, stochastic=True)
