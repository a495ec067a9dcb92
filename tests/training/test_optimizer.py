"""The optimiser, against torch's Adam."""

import copy

import torch
from torch import nn

from torch_ope.training import optimizer
from torch_ope.training.optimizer import WhitenedAdam


def losses(steps=150):
    """The last loss of ours and of torch's, on a regression whose inputs are strongly correlated."""
    torch.manual_seed(0)
    inputs = torch.randn(256, 16) * torch.logspace(0, -2, 16) @ torch.linalg.qr(torch.randn(16, 16)).Q
    goal = inputs @ torch.randn(16, 8) / 4
    ours = nn.Linear(16, 8)
    theirs = copy.deepcopy(ours)
    whitened = WhitenedAdam(dict.fromkeys(ours.parameters(), 0.02))
    adam = torch.optim.Adam(theirs.parameters(), 0.02, (0.9, 0.99), 1e-12)
    for count in range(1, steps + 1):
        found = [(layer(inputs) - goal).square().mean() for layer in (ours, theirs)]
        whitened.step(found[0], whitened.begin(count, 1.0))
        adam.zero_grad()
        found[1].backward()
        adam.step()
    return found


def test_without_whitening_it_is_adam(monkeypatch):
    monkeypatch.setattr(optimizer, "_WIDEST", 0)
    torch.testing.assert_close(*losses(30), rtol=1e-3, atol=0)


def test_whitening_fits_correlated_inputs_sooner():
    ours, theirs = losses()
    assert ours < theirs / 5


def test_a_step_stays_small_when_the_axes_turn():
    # One row's gradient has rank one, so most axes have seen none when the first refreshes turn them.
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(20, 20))
    adam = WhitenedAdam({weight: 0.01})
    for count, size in enumerate([0.01, 10, 1, 100, 1], 1):
        before, (left, right) = weight.detach().clone(), torch.randn(2, 20)
        adam.step(size * left @ weight @ right, adam.begin(count, 1.0))
        # Adam's own bound on a coordinate's step is about 2.3 times the rate.
        assert (weight - before).square().mean().sqrt() < 0.023
