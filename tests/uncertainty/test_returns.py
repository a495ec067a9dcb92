"""The logging policy's own value, and leads over it."""

from pathlib import Path

import numpy as np
import pytest
import torch

import torch_ope
from torch_ope.cli.main import main


def coin_log(seed, episodes=300, length=4):
    """The state, which never changes, pays 10 times itself, and action 1 pays 0.2 more than action 0."""
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(2, size=episodes).repeat(length), rng.integers(2, size=episodes * length)
    rewards = 10 * states + 0.2 * actions + rng.normal(0, 0.1, len(states))
    cut = np.arange(len(states)) % length == length - 1
    return torch_ope.Transitions(states, actions, rewards, states, np.zeros_like(cut), cut)


def test_the_logged_value_is_the_mean_return():
    log = coin_log(0)
    logged = torch_ope.evaluate(log, torch.ones_like, horizon=3, gamma=0.5).logged
    returns = log.rewards.reshape(-1, 4)[:, :3] @ [1, 0.5, 0.25]
    assert logged.value == pytest.approx(returns.mean()) and logged.trust == "ok"
    assert np.ptp(logged.interval) == pytest.approx(2 * 1.96 * returns.std() / 300**0.5, rel=0.02)
    assert logged.risk.quantiles == pytest.approx(
        np.quantile(returns, logged.risk.levels, method="inverted_cdf")
    )
    assert logged.risk.cvar[1] == pytest.approx(np.sort(returns)[:30].mean())


def test_it_looks_past_cuts_as_the_estimates_do():
    log = coin_log(0)
    logged = torch_ope.evaluate(log, torch.ones_like, gamma=0.9).logged
    assert logged.value == pytest.approx(10 * log.rewards.mean(), rel=0.01)
    assert logged.trust == "weak" and logged.risk is None


def test_a_lead_over_it_is_paired(tmp_path):
    results = torch_ope.evaluate(coin_log(1), [torch.zeros_like, torch.ones_like], horizon=4)
    lead = torch_ope.difference(results, results[1].name, "logged")
    assert (
        lead.interval[0] < 0.4 < lead.interval[1]
        and np.ptp(lead.interval) < np.ptp(results.logged.interval) / 4
    )
    torch_ope.save_results(results, tmp_path)
    assert torch_ope.load_results(tmp_path).logged == results.logged
    command = ["check", "--results", str(tmp_path), "--baseline", "logged", "--candidate"]
    assert [main([*command, policy.name]) for policy in results] == [1, 0]


def test_there_is_none_from_other_starts():
    results = torch_ope.evaluate(coin_log(0), torch.ones_like, horizon=4, starts=np.array([0, 0, 1]))
    with pytest.raises(torch_ope.InputError, match="no value of the logging policy"):
        torch_ope.check(results, baseline="logged")


def test_results_of_format_2_still_open():
    stored = torch_ope.load_results(Path(__file__).parents[1] / "stored" / "results_2.json")
    assert stored.logged.value == pytest.approx(0.5041, abs=1e-4) and stored.log.has_propensities
