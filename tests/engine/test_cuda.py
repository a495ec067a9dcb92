"""The same answers on a GPU as on the CPU. These skip where there is none."""

import numpy as np
import pytest
import torch
from helpers import Table, constant, linear_system_log, linear_system_value, random_problem

import torch_ope
from torch_ope import Moments, RidgeEmbedding
from torch_ope.demo import RUN
from torch_ope.training import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("span", [{"horizon": 20}, {"gamma": 0.9}])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
def test_layer_and_gradients(span, dtype, tolerance):
    def outputs(device):
        phi, next_phi, reward, nu0 = (
            x.to(device, dtype).requires_grad_() for x in random_problem(20_000, 16)
        )
        fit = RidgeEmbedding(1.0)(phi, next_phi, reward)
        value = fit.value(nu0, **span)
        found = [fit.M, fit.R, value, fit.chi2(nu0, **span), fit.paper_bound(nu0, omega=3.0, **span)]
        found += torch.autograd.grad(value.sum(), (phi, next_phi, reward))
        assert {x.device.type for x in found} == {device}
        return [x.cpu() for x in found]

    torch.testing.assert_close(outputs("cuda"), outputs("cpu"), rtol=tolerance, atol=tolerance)


def test_rank_deficient_features():
    phi, next_phi, reward, _ = random_problem()
    inputs = torch.cat([phi, phi, 0 * phi], -1), torch.cat([next_phi] * 3, -1), reward
    layer = RidgeEmbedding(0.0)
    torch.testing.assert_close(layer(*(x.cuda() for x in inputs)).M.cpu(), layer(*inputs).M)


def test_streaming_never_waits_for_the_device():
    phi, next_phi, reward, nu0 = (x.cuda() for x in random_problem(30_000))
    layer = RidgeEmbedding().cuda()
    fit = layer(phi, next_phi, reward)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer.update(phi, next_phi, reward).merge(Moments.of(phi, next_phi, reward, reward))
        value = fit.value(nu0, horizon=50)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.moments.rows == 60_000 and value.isfinite().all()


def same_on_both(*arguments, **options):
    gpu, cpu = (torch_ope.evaluate(*arguments, device=device, **options) for device in (None, "cpu"))
    assert gpu.settings["device"] == "cuda"
    np.testing.assert_allclose([p.interval for p in gpu], [p.interval for p in cpu], rtol=1e-2)


def test_continuous_actions():
    same_on_both(linear_system_log(), [constant(0.5), constant(-0.5)], features=lambda s: s, horizon=30)


def test_the_bootstrap():
    same_on_both(linear_system_log(), constant(0.5), features=lambda s: s, gamma=0.9, bootstrap=50)


def test_one_hot_features():
    policy = Table(np.full((16, 4), 0.25))
    log = torch_ope.collect("FrozenLake-v1", policy, 20_000, stochastic=True)
    same_on_both(log, policy, features="onehot", stochastic=True)


def test_checkpoints():
    log = torch_ope.collect("CartPole-v1", RUN, 20_000, stochastic=True)
    same_on_both(log, RUN, features="agent", stochastic=True, ridge=1e-3, rollouts=2)


@pytest.mark.parametrize("objective", ["td", "bellman+bcrl"])
def test_training_on_the_gpu_repeats_and_serves_the_cpu(objective, brief_training, tmp_path):
    log, policy = linear_system_log(episodes=1000), constant(0.5)
    first, second = (
        torch_ope.train(log, policy, gamma=0.9, objective=objective, out=out) for out in (None, tmp_path)
    )
    torch.testing.assert_close(
        (first.weights, first.model.weights), (second.weights, second.model.weights), rtol=0, atol=0
    )
    for device in ("cuda", "cpu"):
        (result,) = torch_ope.evaluate(log, policy, features=tmp_path, gamma=0.9, device=device)
        assert result.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.1)


@pytest.mark.parametrize("features", ["agent", "fourier", "polynomial+tiles:64", "learned"])
def test_stacked_checkpoints_on_a_large_log_agree_to_a_thousandth_of_the_spread(features, brief_training):
    log = torch_ope.collect("CartPole-v1", RUN, 150_000, stochastic=True, num_envs=32)
    chosen = torch_ope.train(log, RUN, stochastic=True) if features == "learned" else features
    gpu, cpu = (
        [
            p.value
            for p in torch_ope.evaluate(
                log, RUN, features=chosen, stochastic=True, imagine=False, device=device
            )
        ]
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(gpu, cpu, rtol=0, atol=1e-3 * np.ptp(cpu))


def test_a_cuda_graph_trains_as_plain_steps_do(brief_training, monkeypatch):
    log, policy = linear_system_log(), constant(0.5)
    replayed = torch_ope.train(log, policy, gamma=0.9)
    monkeypatch.setattr(loop, "can_record", lambda device: False)
    torch.testing.assert_close(torch_ope.train(log, policy, gamma=0.9).weights, replayed.weights)


def test_a_monitor_and_a_comparison_leave_the_gpus_random_state(brief_training, tmp_path):
    log, state = linear_system_log(), torch.cuda.get_rng_state()
    found = torch_ope.Monitor(log, tmp_path, gamma=0.9).evaluate(constant(0.5), 1)
    assert found.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.1)
    assert torch_ope.compare(
        log, constant(0.5), ["observations", "tiles"], gamma=0.9, out=tmp_path
    ).recommended
    assert torch.equal(torch.cuda.get_rng_state(), state)
