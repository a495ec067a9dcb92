"""Differences, the chance to be best, the pick, and the check with its exit status."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import constant, linear_system_log
from scipy.stats import norm

from torch_ope import InputError, check, difference, evaluate, load_results, save_results
from torch_ope.cli.main import main
from torch_ope.uncertainty.decisions import best_probabilities

ANY = (-np.inf, np.inf)


@pytest.fixture(scope="module")
def results():
    # The true value is 2.70 + 7.30a − 10a², which is highest at 0.365.
    actions = {"poor": -0.5, "007": 0.2, "twin": 0.2, "[b]best": 0.36, "close": 0.37}
    policies = [{"policy": constant(action), "name": name} for name, action in actions.items()]
    return evaluate(
        linear_system_log(200), policies, features=lambda s, a: torch.cat([s, a, a**2], 1), gamma=0.9
    )


def changed(results, name, **fields):
    return replace(results, policies=tuple(replace(p, **fields) if p.name == name else p for p in results))


def lost(results, name):
    return changed(
        results, name, value=None, interval=None, p_best=None, trust="unsupported", reasons=("why",)
    )


def test_the_chance_to_be_best_is_the_normal_probability():
    covariance = np.array([[1.0, 0.8], [0.8, 2.0]])
    assert best_probabilities([1.0, 0.0], covariance, ANY)[0] == pytest.approx(
        norm.cdf(1 / 1.4**0.5), abs=0.01
    )
    assert best_probabilities([1.0, 1.0, 0.0], np.zeros((3, 3)), ANY) == [0.5, 0.5, 0]


def test_checkpoints_that_act_alike_share_the_chance_and_differ_by_nothing(results):
    assert sum(policy.p_best for policy in results) == pytest.approx(1)
    assert results["poor"].p_best == 0 and results["[b]best"].p_best + results["close"].p_best > 0.99
    assert difference(results, "twin", "007").interval == pytest.approx((0, 0), abs=1e-6)
    assert not check(results, "twin", baseline="007")


def test_a_lead_can_be_certain_where_the_intervals_overlap(results):
    assert results["[b]best"].interval[0] < results["007"].interval[1]
    assert check(results, "[b]best", baseline="007") and not check(results, "007", baseline="[b]best")
    assert difference(results, "[b]best", "007").value == pytest.approx(7.3 * 0.16 - 10 * 0.0896, abs=0.06)


def test_a_known_value_is_a_baseline_without_error(results):
    assert difference(results, "poor", 1.0).interval == pytest.approx(
        np.subtract(results["poor"].interval, 1)
    )


def test_the_pick_passes_over_an_estimate_that_could_be_anything(results):
    risky = changed(results, "poor", value=5.0, interval=results.log.value_range)
    assert risky.ranked[0].name == "poor" and risky.pick.name == results.ranked[0].name
    assert changed(results, "poor", value=5.0, interval=(1.0, 9.0), trust="weak").pick.name == "poor"
    assert lost(replace(results, policies=results.policies[:1]), "poor").pick is None


@pytest.mark.parametrize("name", ["poor", "close"])
def test_only_ok_policies_pass(results, name):
    assert check(results, baseline="poor")
    for doubted in (changed(results, name, trust="weak", reasons=("why",)), lost(results, name)):
        found = check(doubted, baseline="poor")
        assert not found and found.reason.startswith(name) and found.reason.endswith("why")
    with pytest.raises(InputError, match="unsupported"):
        difference(lost(results, name), "close", "poor")


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        (["--baseline", "poor"], 0, "Passed: the lead of close over poor"),
        (["--baseline", "007", "--candidate", "[b]best"], 0, "lead of [b]best over 007"),
        (["--baseline", "close", "--candidate", "007"], 1, "Failed"),
        (["--baseline", "close", "--candidate", "007", "--margin", "-1"], 0, "Passed"),
        (["--baseline", "poor", "--margin", "1e2"], 1, "above 100"),
        (["--baseline", "-2.5"], 0, "over -2.5"),
        (["--baseline", "50"], 1, "over 50"),
        (["--baseline", "nan"], 2, "no policy 'nan'"),
        (["--baseline", "por"], 2, "Choose from poor, 007"),
        (["--baseline", "close"], 2, "also the baseline"),
        (["--baseline", "poor", "--margin", ".nan"], 2, "--margin"),
        ([], 2, "baseline"),
    ],
)
def test_the_exit_status(results, flags, status, text, tmp_path, capsys):
    save_results(results, tmp_path)
    assert main(["check", "--results", str(tmp_path), *flags]) == status
    assert text in capsys.readouterr()[status == 2]


def test_results_without_paired_errors_are_never_passed():
    with pytest.raises(InputError, match="Evaluate again"):
        check(load_results(Path(__file__).parents[1] / "stored" / "results_1.json"), baseline=-1e9)


@pytest.mark.parametrize(
    "covariance", [[[1.0]], "text", np.full((5, 5), np.nan).tolist(), (-np.eye(5)).tolist()]
)
def test_a_damaged_covariance_is_named(results, covariance, tmp_path):
    save_results(results, tmp_path)
    file = tmp_path / "results.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"covariance": covariance}))
    with pytest.raises(InputError, match=r"results\.json"):
        load_results(tmp_path)
