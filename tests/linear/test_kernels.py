"""The quick kernels and the layer's short cuts, against torch's plain float64 ones."""

import copy

import pytest
import torch
from helpers import random_problem
from torch import nn

from torch_ope import Moments, RidgeEmbedding
from torch_ope.linear.kernels import fuse_, product, quick_layers, symmetric_product


def close(found, expected, tolerance=1e-5):
    assert (found.double() - expected).abs().max() <= tolerance * expected.abs().max()


def test_products_and_their_derivatives_of_every_kind():
    torch.manual_seed(0)
    given = torch.randn(70, 2000), torch.randn(2000, 90)

    def derivatives(multiply, dtype):
        a, b = (x.to(dtype).clone().requires_grad_() for x in given)
        first = torch.autograd.grad(multiply(a, b).square().sum(), (a, b), create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), b)
        with torch.autograd.forward_ad.dual_level():
            dual = multiply(torch.autograd.forward_ad.make_dual(a.detach(), a.detach().cos()), b.detach())
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        beside = torch.vmap(lambda scale: scale * multiply(a, b))(torch.ones(2, dtype=dtype))
        mapped = torch.vmap(lambda x: multiply(x, b))(torch.stack([a, 2 * a]))
        return *first, *second, tangent, beside, mapped, torch.func.grad(lambda x: multiply(x, b).sum())(a)

    pairs = zip(derivatives(product, torch.float32), derivatives(torch.matmul, torch.float64), strict=True)
    for ours, theirs in pairs:
        close(ours, theirs)


@pytest.mark.parametrize("dim", [255, 256, 700])
def test_a_gram_matrix_from_half_of_its_products(dim):
    torch.manual_seed(0)
    columns, weights = torch.randn(dim, 900), torch.rand(900)
    close(symmetric_product(columns * weights, columns), (columns * weights).double() @ columns.T.double())


def test_rows_that_repeat_lose_no_digits():
    torch.manual_seed(0)
    phi = torch.rand(3, 80)[torch.randint(3, (8000,))]
    close(Moments.of(phi, phi, phi[:, 0]).gram, phi.T.double() @ phi.double(), 2e-7)


@torch.no_grad()
def test_a_network_gives_the_same_outputs_also_for_tiny_inputs():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(64, 96, bias=False), nn.Tanh(), nn.Linear(96, 80, bias=False), nn.Tanh()
    )
    for inputs in (torch.randn(3000, 64), 1e-6 * torch.randn(3000, 64)):
        with quick_layers(inputs):
            found = network.float()(inputs)
        close(found, network.double()(inputs.double()))


@pytest.mark.parametrize(("rows", "dim"), [(100, 300), (3000, 300)])
def test_wide_float32_features_give_the_plain_values_and_gradients(rows, dim):
    phi, next_phi, reward, nu0 = random_problem(rows, dim)
    phi.requires_grad_()
    fit = RidgeEmbedding(1.0)(phi.float(), next_phi.float(), reward)
    eye = torch.eye(dim).double()
    transition, earned = (torch.linalg.solve(eye + phi.T @ phi, phi.T @ x) for x in (next_phi, reward))
    values = torch.stack(
        [v @ torch.linalg.solve(eye - 0.9 * m, earned) for v, m in zip(nu0, transition, strict=True)]
    )
    close(fit.value(nu0, gamma=0.9), values, 1e-4)
    close(fit[1].moments.cross, phi.T @ next_phi[1])
    close(fit.spectral_radius, torch.linalg.eigvals(transition).abs().amax(1), 1e-4)
    close(*(torch.autograd.grad(v.sum(), phi)[0] for v in (fit.value(nu0, gamma=0.9), values)), 1e-3)


@torch.no_grad()
def test_fused_layers_keep_their_values_and_their_hooks():
    layers = [
        nn.Linear(64, 64),
        nn.Tanh(),
        nn.Linear(64, 64, bias=False),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.Tanh(),
    ]
    network, inputs, seen = nn.Sequential(nn.Sequential(*layers[:4]), *layers[4:]), torch.randn(2048, 64), []
    expected = copy.deepcopy(network).double()
    fuse_(network)
    close(network(inputs), expected(inputs.double()))
    layers[0].register_forward_hook(lambda *given: seen.append(given[-1]))
    close(network(inputs), expected(inputs.double()))
    close(seen[0], expected[0][0](inputs.double()))
