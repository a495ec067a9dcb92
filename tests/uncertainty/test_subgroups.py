"""Values, leads and risk for groups of start states."""

import numpy as np
import pandas as pd
import pytest

import torch_ope
from torch_ope.report.page import to_html


@pytest.fixture(scope="module")
def table():
    """The drug adds 1 for those over 60 and takes 1 from the others, on each of two days."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"episode": np.arange(3000) // 2, "action": rng.choice(["drug", "none"], 3000)})
    table["age"] = rng.integers(20, 90, 1500).repeat(2)
    table["obs"] = np.where(table.age > 60, "old", "<b>young")
    effect = np.where(table.age > 60, 1, -1) * (table.action == "drug")
    return table.assign(reward=effect + rng.normal(0, 0.5, 3000), propensity=0.5, terminated=0)


def evaluated(table, by):
    always = {"policy": lambda rows: ["drug"] * len(rows), "inputs": "frame", "name": "always"}
    table = table.assign(next_obs=table.obs, truncated=np.arange(len(table)) % 2)
    return torch_ope.evaluate(table, always, horizon=2, by=by)


def test_each_group_has_its_value_and_its_lead(table, tmp_path, capsys):
    results = evaluated(table, "age:60")
    assert list(results.subgroups) == ["age <= 60", "age > 60"]
    assert results.subgroups["age > 60"].log.episodes == (table.age > 60).sum() / 2
    for group, effect in zip(results.subgroups.values(), (-1, 1), strict=True):
        assert abs(group["always"].value - 2 * effect) < np.ptp(group["always"].interval) < 0.2
        lead = torch_ope.difference(group, "always", "logged")
        assert abs(lead.value - effect) < np.ptp(lead.interval) < 0.25
        assert bool(torch_ope.check(group, baseline="logged")) == (effect > 0)
    torch_ope.save_results(results, tmp_path)
    assert torch_ope.load_results(tmp_path) == results
    torch_ope.print_results(results)
    assert "age > 60" in (printed := capsys.readouterr().out) and printed.count(results.assumption) == 1


def test_numbers_are_cut_at_quartiles_and_gaps_make_a_group(table):
    groups = evaluated(table.assign(age=table.age.mask(table.episode < 100)), "age").subgroups
    assert [group.log.episodes for group in groups.values()] == pytest.approx([350] * 4 + [100], abs=25)


def test_a_small_group_is_weak_and_says_why(table, capsys):
    rare = table.episode < 20
    results = evaluated(table.assign(obs=table.obs.mask(rare, "rare")), "obs")
    assert [group[0].trust for group in results.subgroups.values()] == ["ok", "ok", "weak"]
    torch_ope.print_results(results)
    assert "always, where obs = rare: " in capsys.readouterr().out and "The log is worth" in to_html(results)


def test_the_page_shows_all_of_it_as_text(table):
    page = to_html(results := evaluated(table, "obs"))
    wanted = (
        "obs = &lt;b&gt;young",
        "Cross-checks",
        "Lead over the logging policy",
        "CVaR",
        results.assumption,
    )
    assert all(text in page for text in wanted) and "<b>young" not in page


def test_risk_is_that_of_the_policys_own_returns(table):
    risk, rng = evaluated(table, None)[0].risk, np.random.default_rng(1)
    returns = np.sort(rng.choice([2, -2], 100_000, p=[29 / 70, 41 / 70]) + rng.normal(0, 0.5**0.5, 100_000))
    assert (
        risk.quantiles[1] == pytest.approx(returns[10_000], abs=0.2) and "logged propensities" in risk.method
    )
    assert risk.cvar[1] == pytest.approx(returns[:10_000].mean(), abs=0.2)


@pytest.mark.parametrize(
    ("by", "message"), [("height", "no column"), ("obs:3", "numbers"), ("id", "at most")]
)
def test_mistakes_are_named(table, by, message):
    with pytest.raises(torch_ope.InputError, match=message):
        evaluated(table.assign(id=table.episode.astype(str) + "x"), by)
