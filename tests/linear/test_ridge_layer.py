"""The layer against the paper's formulas, written out literally."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import literal_fit, random_problem
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torch_ope import Moments, RidgeEmbedding, RidgeFit, fitted_q_iteration
from torch_ope.linear import moments
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.influence import Influence
from torch_ope.linear.stability import Radius

SPANS = [{"horizon": 7}, {"gamma": 0.9}, {"horizon": 7, "gamma": 0.9}]


def close(actual, expected, tolerance=1e-8):
    np.testing.assert_allclose(actual.detach(), expected, rtol=tolerance, atol=tolerance)


@given(st.integers(1, 40), st.integers(1, 6), st.floats(1e-3, 10), st.booleans(), st.integers(0, 99))
def test_equation_8(rows, dim, ridge, weighted, seed):
    phi, next_phi, reward, _ = random_problem(rows, dim, seed=seed)
    weights = reward.flip(0) * 3 if weighted else None
    fit = RidgeEmbedding(ridge)(phi, next_phi, reward, weights)
    for k in range(3):
        sigma, r, m = literal_fit(phi, next_phi[k], reward, ridge, weights)
        close(fit.Sigma, sigma)
        close(fit.R, r)
        close(fit.M[k], m)
        close(RidgeEmbedding(ridge)(phi, next_phi[k], reward, weights).M, m)


@pytest.mark.parametrize("span", SPANS)
def test_values_q_and_occupancy(span):
    phi, next_phi, reward, nu0 = random_problem()
    fit = RidgeEmbedding(0.5)(phi, next_phi, reward)
    gamma, steps = span.get("gamma", 1), span.get("horizon", 600)
    for k in range(3):
        _, r, m = literal_fit(phi, next_phi[k], reward, 0.5)
        w = np.zeros(4)
        for _ in range(steps):
            w = r + gamma * m @ w
        nu = np.array([np.linalg.matrix_power(m.T, h) @ nu0[k].numpy() for h in range(steps)])
        close(fit.value(nu0, **span)[k], nu0[k].numpy() @ w)
        close(fit.value(nu0[0], **span)[k], nu0[0].numpy() @ w)
        close(fit[k].value(nu0, **span), nu0.numpy() @ w)
        close(fit.q(phi, **span)[k], phi.numpy() @ w)
        close(fit.nu(nu0, horizon=steps)[k], nu)
        close(fit.occupancy(nu0, **span)[k], gamma ** np.arange(steps) @ nu)


@pytest.mark.parametrize("gamma", [None, 0.9])
def test_theorem_1(gamma):
    phi, next_phi, reward, _ = random_problem()
    regressions = fitted_q_iteration(phi, next_phi, reward, horizon=12, gamma=gamma, ridge=0.3)
    close(RidgeEmbedding(0.3)(phi, next_phi, reward).step_weights(horizon=12, gamma=gamma), regressions)


def test_theorems_4_and_5_3():
    phi, next_phi, reward, nu0 = random_problem()
    n, d, ridge, omega, delta, big_h, gamma = 60, 4, 0.5, 3.0, 0.05, 9, 0.9
    fit = RidgeEmbedding(ridge)(phi, next_phi, reward)
    sigma, _, m = literal_fit(phi, next_phi[1], reward, ridge)

    def norm(v):
        return math.sqrt(v @ np.linalg.inv(sigma) @ v)

    def bracket(log):
        return (
            math.sqrt(2 * ridge) * omega
            + 2 * math.sqrt(2 * d * math.log(1 + n / ridge / d) * log)
            + 4 * log / 3
        )

    start = nu0[1].numpy()
    finite = sum((big_h - h + 1) * norm(start @ np.linalg.matrix_power(m, h)) for h in range(big_h + 1))
    discounted = norm(np.linalg.inv(np.eye(d) - gamma * m).T @ start) / (1 - gamma)
    actual = fit.paper_bound(nu0, horizon=big_h + 1, delta=delta, omega=omega)[1]
    close(actual, finite * bracket(math.log(3 * n**2 * big_h / delta)))
    actual = fit.paper_bound(nu0, gamma=gamma, delta=delta, omega=omega)[1]
    close(actual, discounted * bracket(math.log(2 * n**2 / delta)))
    # The union bound needs H ≥ 2, even where there is one reward.
    close(fit.paper_bound(nu0, horizon=1, omega=omega)[1], norm(start) * bracket(math.log(6 * n**2 / delta)))


@pytest.mark.parametrize("bound", [RidgeFit.paper_bound, RidgeFit.bound])
def test_bounds_refuse_fits_outside_the_theorems(bound):
    phi, next_phi, reward, nu0 = random_problem()
    for ridge, weights in ((1.0, reward), (0.0, None), (torch.ones(4), None)):
        with pytest.raises(ValueError, match="unweighted rows and one ridge"):
            bound(RidgeEmbedding(ridge)(phi, next_phi, reward, weights), nu0, gamma=0.9, omega=1.0)


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize("survival", [1.0, 0.8])
def test_tabular_chi2_is_pearsons(span, survival):
    rng = np.random.default_rng(0)
    chain, counts = survival * rng.dirichlet(np.ones(3), 3), np.array([10, 30, 60])
    states = np.repeat(range(3), counts)
    fit = RidgeEmbedding(0.0)(torch.eye(3).double()[states], torch.tensor(chain[states]), torch.ones(100))
    gamma, steps = span.get("gamma", 1), span.get("horizon", 600)
    mu = sum(
        sum(gamma**j for j in range(h, steps)) * np.linalg.matrix_power(chain, h)[0] for h in range(steps)
    )
    data = counts / 100
    close(fit.chi2(torch.eye(3)[0], **span), (data * (mu / mu.sum() / data - 1) ** 2).sum())


@pytest.mark.parametrize("span", SPANS)
def test_gradcheck(span, monkeypatch):
    monkeypatch.setattr(moments, "CHUNK_ROWS", 5)
    phi, next_phi, reward, nu0 = random_problem(rows=9, dim=3, policies=2)
    inputs = phi, next_phi, reward, nu0, torch.tensor(0.7).double(), reward.flip(0) + 0.5

    def outputs(phi, next_phi, reward, nu0, ridge, weights):
        fit = RidgeEmbedding(ridge)(phi, next_phi, reward, weights)
        bound = RidgeEmbedding(ridge)(phi, next_phi, reward).paper_bound(nu0, omega=2.0, **span)
        return fit.Sigma, fit.R, fit.M, fit.value(nu0, **span), fit.chi2(nu0, **span), bound

    assert torch.autograd.gradcheck(outputs, [x.clone().requires_grad_() for x in inputs])


def test_a_parameter_ridge_and_a_float32_network_are_trained():
    phi, next_phi, reward, nu0 = (x.float() for x in random_problem())
    network, layer = nn.Linear(4, 5), RidgeEmbedding(nn.Parameter(torch.tensor(2.0)))
    layer(network(phi), network(next_phi), reward).value(network(nu0), horizon=3).sum().backward()
    for parameter in (*network.parameters(), *layer.parameters()):
        assert parameter.grad.isfinite().all() and parameter.grad.any()
    assert len(list(layer.parameters())) == 1


@given(st.lists(st.integers(0, 60), min_size=1, max_size=5), st.booleans())
def test_streaming_and_merging_equal_one_call(cuts, weighted):
    phi, next_phi, reward, _ = random_problem()
    weights = reward + 1 if weighted else None
    layers, edges = [RidgeEmbedding(), RidgeEmbedding()], [0, *sorted(cuts), 60]
    for i in range(len(edges) - 1):
        rows = slice(edges[i], edges[i + 1])
        layers[i % 2].update(phi[rows], next_phi[:, rows], reward[rows], weights[rows] if weighted else None)
    streamed, whole = layers[0].merge(layers[1]).solve(), RidgeEmbedding()(phi, next_phi, reward, weights)
    close(streamed.M, whole.M)
    close(streamed.R, whole.R)
    layers[0].reset()
    with pytest.raises(ValueError, match="no transitions"):
        layers[0].solve()


def test_float32_sums_do_not_drift_even_under_autocast():
    phi, next_phi, reward, _ = (x.float() for x in random_problem(rows=300_000, policies=1))
    with torch.autocast("cpu", torch.bfloat16):
        found = Moments.of(phi, next_phi, reward)
    assert found.gram.dtype == torch.float64
    close(found.gram, phi.double().T @ phi.double(), 1e-6)


def test_sparse_features_equal_dense_ones():
    phi, next_phi, reward, _ = random_problem()
    phi = phi * (phi > 0.3)
    dense, sparse = (RidgeEmbedding()(x, next_phi, reward, reward) for x in (phi, phi.to_sparse()))
    close(sparse.M, dense.M)
    close(sparse.R, dense.R)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])
@pytest.mark.parametrize("ridge", [0.0, 1e-14])
def test_dead_and_repeated_features_change_nothing(dtype, tolerance, ridge):
    phi, next_phi, reward, nu0 = random_problem(rows=500)

    def padded(x):
        return torch.cat([x, 0 * x[..., :2], x[..., :1] - 3 * x[..., 1:2]], -1).to(dtype)

    wide = padded(phi).requires_grad_()
    fit = RidgeEmbedding(ridge)(wide, padded(next_phi), reward)
    value = fit.value(padded(nu0), gamma=0.9)
    close(value, RidgeEmbedding(0.0)(phi, next_phi, reward).value(nu0, gamma=0.9), tolerance)
    assert torch.autograd.grad(value.sum(), wide)[0].isfinite().all()
    if ridge == 0:
        close(fit.M[0], literal_fit(padded(phi).double(), padded(next_phi)[0].double(), reward, 0)[2], 1e-3)
        assert fit.chi2(torch.eye(7)[4] + padded(nu0), gamma=0.9).isinf().all()


def test_a_divergent_series_has_no_value_and_spares_the_other_policies():
    # The classic θ → 2θ example diverges; θ → θ/2 does not.
    phi = torch.ones(10, 1, dtype=torch.float64, requires_grad=True)
    fit = RidgeEmbedding(0.0)(phi, torch.stack([2 * phi, phi / 2]), torch.ones(10))
    close(fit.spectral_radius, [2, 0.5], 1e-5)
    value = fit.value(torch.ones(1), gamma=0.5)
    assert value[0].isnan() and value[1].item() == pytest.approx(4 / 3)
    assert torch.autograd.grad(value[1], phi)[0].isfinite().all()
    assert fit.chi2(torch.ones(1), gamma=0.9)[0].isnan()
    assert RidgeEmbedding().solve(fit.moments).paper_bound(torch.ones(1), gamma=0.9, omega=1.0)[0].isnan()


@given(st.integers(1, 12), st.integers(0, 99), st.sampled_from(["any", "triangular", "nilpotent"]))
def test_spectral_radius_matches_eigenvalues(dim, seed, kind):
    matrix = np.random.default_rng(seed).normal(size=(dim, dim))
    matrix = matrix if kind == "any" else np.triu(matrix, int(kind == "nilpotent"))
    close(Radius.of(torch.tensor(matrix)).settle(), np.abs(np.linalg.eigvals(matrix)).max(), 1e-5)


@pytest.mark.parametrize("span", [*SPANS, {"horizon": 2}])
def test_influence_is_the_derivative_by_a_rows_weight(span):
    phi, next_phi, reward, nu0 = random_problem()
    weights = torch.ones_like(reward, requires_grad=True)
    fit = RidgeEmbedding(0.5)(phi, next_phi[0], reward, weights)
    (expected,) = torch.autograd.grad(fit.value(nu0[0], **span), weights)
    influence = Influence.of(fit, nu0[0], Horizon.of(span.get("horizon"), span.get("gamma")))
    close(influence(phi, next_phi[0], reward), expected)


def test_misuse_is_named():
    phi, next_phi, reward, nu0 = random_problem()
    layer = RidgeEmbedding()
    fit = layer(phi, next_phi, reward)
    for message, call in {
        "next_phi": lambda: layer(phi, next_phi[..., :3], reward),
        "reward must": lambda: layer(phi, next_phi, reward[:, None]),
        "NaN": lambda: layer(phi, next_phi, reward / 0),
        "negative": lambda: layer(phi, next_phi, reward, -reward),
        "at least 0": lambda: RidgeEmbedding(-1.0),
        "Give a horizon": lambda: fit.value(nu0, gamma=1.0),
        "at least 1": lambda: fit.value(nu0, horizon=0),
        "nu0": lambda: fit.value(nu0[:2], horizon=3),
        "merged": lambda: layer.update(phi, next_phi, reward).update(phi, next_phi[:2], reward),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_several_wide_policies_after_the_thread_count_is_set():
    # In a process of its own, since the setting cannot be wholly undone.
    code = """
import torch, torch_ope
torch.set_num_threads(2)
phi = torch.eye(300, dtype=torch.float64, requires_grad=True)
fit = torch_ope.RidgeEmbedding(0.0)(phi, torch.rand(4, 300, 300).softmax(-1), torch.ones(300))
value = fit.value(phi[0], gamma=0.9)
value.sum().backward()
print(*value.tolist())
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=60).stdout
    assert list(map(float, output.split())) == pytest.approx([10] * 4, rel=1e-5)
