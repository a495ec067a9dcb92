"""The ridge layer's inputs from a log, and the fit that a result keeps."""

import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Table, constant, linear_system_log, linear_system_value
from linear_mdps import SCENARIOS
from torch import nn

from torch_ope import InputError, RidgeEmbedding, Transitions, evaluate, feature_rows, load_results
from torch_ope.demo import RUN
from torch_ope.report.results_file import FITS_NAME

STORED = Path(__file__).parents[1] / "stored" / "fits_1"
LOG, ACTIONS = linear_system_log(), (0.5, -0.5)
POLICIES = [{"policy": constant(a), "name": str(a)} for a in ACTIONS]


class Joint(nn.Sequential):
    def forward(self, observations, actions):
        return super().forward(torch.cat([observations, actions.reshape(-1, 1).to(observations)], 1))


def values(rows, ridge=1e-6):
    return RidgeEmbedding(ridge)(rows.phi, rows.next_phi, rows.reward).value(rows.nu0, gamma=0.9)


def test_rows_give_the_true_values_whole_or_in_batches():
    log = linear_system_log(episodes=2000)
    rows, layer = feature_rows(log, POLICIES, "observations"), RidgeEmbedding(1e-6)
    assert rows.next_phi.shape == (2, *rows.phi.shape) and rows.names == ["0.5", "-0.5"]
    assert values(rows).tolist() == pytest.approx(
        [linear_system_value(a, a * a, 0.9) for a in ACTIONS], abs=0.1
    )
    assert len([layer.update(*batch) for batch in rows.batches()]) > 1
    torch.testing.assert_close(layer.solve().value(rows.nu0, gamma=0.9), values(rows), atol=1e-3, rtol=0)
    torch.testing.assert_close(rows.at(log.observations, log.actions), rows.phi)


def test_endings_and_expectations_are_those_of_the_mdp():
    torch.manual_seed(0)
    mdp, target, [steps] = SCENARIOS[1].draw(1, 3000)
    log, given = SCENARIOS[1].log(mdp, steps), {"stochastic": True, "gamma": 0.9}
    rows = feature_rows(log, Table(target), lambda s, a: mdp.features[s, a], **given)
    every = rows.at(*torch.cartesian_prod(torch.arange(30), torch.arange(3)).T).view(30, 3, -1)
    wanted = (target[..., None] * every).sum(1)[steps.next_states] * ~steps.terminated[:, None]
    torch.testing.assert_close(rows.next_phi[0], wanted.float())
    table = feature_rows(log, Table(target), "onehot", **given)
    [result] = evaluate(log, Table(target), features="onehot", **given)
    assert values(table).item() == pytest.approx(result.value, rel=1e-4)
    assert result.fit.q(steps.states, steps.actions).shape == (3000,)


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("kind", [nn.Sequential, Joint])
def test_the_gradient_is_the_finite_difference(kind, discrete):
    torch.manual_seed(0)
    network, log, policy = kind(nn.Linear(1 + (kind is Joint), 2), nn.Tanh()), LOG, constant(0.5)
    if discrete:
        signs = (LOG.actions[:, 0] > 0).astype(int)
        log = Transitions(
            LOG.observations, signs, LOG.rewards, LOG.next_observations, LOG.terminated, LOG.truncated
        )
        policy = {"policy": lambda s: (s[:, 0] > 0).long()}
    nn.init.uniform_(network[0].weight, 1, 3)
    rows, bias = feature_rows(log, policy, network), network[0].bias
    values(rows, 300.0).sum().backward()
    moved = []
    for step in (0.01, -0.02):
        bias.data[0] += step
        rows.refresh()
        moved.append(values(rows, 300.0).item())
    assert bias.grad[0].item() == pytest.approx((moved[0] - moved[1]) / 0.02, rel=0.03)


def test_each_agents_own_layer_is_no_shared_phi(cartpole_log):
    with pytest.raises(InputError, match="agent@PATH"):
        feature_rows(cartpole_log, RUN, "agent")


def test_the_fit_is_equation_8_and_its_q_is_the_true_one():
    result = evaluate(LOG, POLICIES, features="observations", gamma=0.9, reweight=False)[1]
    fit, rows = result.fit, feature_rows(LOG, POLICIES, "observations")
    phi = rows.phi.double()
    for found, wanted in ((fit.R, rows.reward), (fit.M, rows.next_phi[1].double())):
        torch.testing.assert_close(
            found, torch.linalg.lstsq(phi, wanted.double()).solution, atol=1e-3, rtol=0
        )
    torch.testing.assert_close(fit.Sigma, phi.T @ phi, atol=0.1, rtol=1e-4)
    assert (fit.nu0 @ fit.q_weights).item() == pytest.approx(result.value)
    # A unit of state pays 1 / (1 − 0.7γ) in all, and an action moves the next state by 0.3.
    slope, start = 1 / (1 - 0.63), linear_system_value(-0.5, 0.25, 0.9)
    q = fit.q([[1.0], [0.5], [1.0]], np.array([[-0.5], [-0.5], [0.5]]))
    assert q.tolist() == pytest.approx([start, start - slope / 2, start + 0.27 * slope], abs=0.15)
    with pytest.raises(InputError, match="shape"):
        fit.q(np.zeros((3, 2)), np.zeros((3, 1)))
    assert json.dumps(asdict(result)) and torch.equal(pickle.loads(pickle.dumps(result)).fit.M, fit.M)


def test_fits_are_saved_and_survive_a_rerun(cartpole_log, checkpoint, tmp_path):
    first, again = (evaluate(cartpole_log, checkpoint, features="agent", out=tmp_path)[0] for _ in range(2))
    loaded, at = load_results(tmp_path)[0], (np.zeros((2, 4)), [0, 1])
    assert torch.equal(loaded.fit.M, first.fit.M) and torch.equal(again.fit.q(*at), first.fit.q(*at))
    with pytest.raises(InputError, match="feature_rows"):
        loaded.fit.q(*at)
    phi = feature_rows(cartpole_log, checkpoint, "agent").at(*at)
    torch.testing.assert_close(phi.double() @ loaded.fit.q_weights, first.fit.q(*at))

    shutil.copy(STORED / FITS_NAME, tmp_path)
    assert load_results(tmp_path)[0].fit is None
    (tmp_path / FITS_NAME).write_text("damaged")
    with pytest.raises(InputError, match=FITS_NAME):
        load_results(tmp_path)
    (tmp_path / FITS_NAME).unlink()
    assert load_results(tmp_path / "results.json")[0] == first


def test_fits_of_format_1_open():
    for result in load_results(STORED):
        fit = result.fit
        q_weights = torch.linalg.solve(torch.eye(len(fit.R)) - 0.9 * fit.M, fit.R)
        assert (fit.nu0 @ q_weights).item() == pytest.approx(result.value) and fit.Sigma.shape == fit.M.shape
