"""Comparing representations."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Table, constant, linear_system_log, linear_system_value
from matplotlib.image import imread
from scipy.stats import sem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import torch_ope
from torch_ope import InputError, Tuning
from torch_ope.cli.main import main
from torch_ope.comparison.recommendation import CRITERIA, mean_ranks
from torch_ope.engine.pipeline import Pipeline
from torch_ope.engine.training import Trainer
from torch_ope.jobs.job import Job
from torch_ope.linear.selection import tournament_losses

POLICIES = [{"policy": constant(a), "name": name} for name, a in (("up", 0.5), ("=down", -0.5))]
TRUTHS = {"up": linear_system_value(0.5, 0.25, 0.9), "=down": linear_system_value(-0.5, 0.25, 0.9)}
CRUDE = {"sign": lambda s: s.sign(), "no state": lambda s, a: a, "exact": "observations"}


@pytest.fixture(scope="module")
def log():
    return linear_system_log(episodes=500)


def run(log, features, **options):
    return torch_ope.compare(log, POLICIES, features, gamma=0.9, **{"imagine": False} | options)


def test_it_recommends_the_complete_features_without_the_truth(log):
    blind, told = run(log, CRUDE), run(log, CRUDE, truths=TRUTHS)
    assert blind.recommended.features == "exact" and blind.rows[0]["error"] is None
    assert [(c.features, c.score) for c in blind.candidates] == [
        (c.features, c.score) for c in told.candidates
    ]
    for measure in ("error", "pairwise", "tournament"):
        assert min(told.candidates, key=lambda c: c.measures[measure]).features == "exact"
    alone = torch_ope.evaluate(log, POLICIES, features="observations", gamma=0.9)
    assert [(r["value"], r["upper"]) for r in told.rows[-2:]] == [(p.value, p.interval[1]) for p in alone]
    assert told.rows[-1]["error"] == abs(alone[1].value - TRUTHS["=down"])


def test_the_tournament_is_its_definition():
    q, errors = np.random.default_rng(0).normal(size=(2, 4, 50))
    tests = [[q[i], *(q[j] - q[i] for j in range(4) if j != i)] for i in range(4)]
    wanted = [max(abs(np.mean(f / f.std() * errors[i])) for f in tests[i]) for i in range(4)]
    np.testing.assert_allclose(tournament_losses(torch.tensor(q), torch.tensor(errors)), wanted)


def test_every_combination_is_written(log, tmp_path):
    sweep = {"dims": [2, 4], "ridges": [1e-6, 1e-2], "sizes": [10_000, 1010], "seeds": [0, 1]}
    found = run(log, ["fourier", "polynomial:4"], truths=TRUTHS, out=tmp_path, **sweep)
    with (tmp_path / "comparison.csv").open() as file:
        rows = list(csv.DictReader(file))
    saved = json.loads((tmp_path / "comparison.json").read_text(), parse_constant=pytest.fail)
    assert saved["rows"] == found.rows and saved["format"] == 2 and len(rows) == 64
    assert len({(r["features"], r["ridge"], r["transitions"], r["seed"], r["policy"]) for r in rows}) == 64
    assert {(r["features"], r["dim"]) for r in rows} == {
        ("fourier:2", "7"), ("fourier:4", "11"), ("pca:2:polynomial:4", "7"), ("pca:4:polynomial:4", "11")
    }  # fmt: skip
    assert [r["policy"] for r in rows[:2]] == ["up", "'=down"] and float(rows[1]["truth"]) == TRUTHS["=down"]
    widths = [
        np.mean([r["sampling_error"] for r in found.rows if r["transitions"] == n]) for n in (1010, 10_000)
    ]
    assert widths[0] > 2 * widths[1]
    for name in ("candidates", "diagnostics", "dims", "ridges", "sizes"):
        assert imread(tmp_path / f"{name}.png").shape[1] > 1000

    events = EventAccumulator(str(sorted((tmp_path / "hparams").iterdir())[-1])).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    swept = metadata.parse_session_start_info_plugin_data(content).hparams
    assert swept["features"].string_value == "pca:4:polynomial:4" and swept["ridge"].number_value == 1e-2
    errors = [row["error"] for row in found.rows[-2:]]
    assert events.Scalars("compare/error")[0].value == pytest.approx(np.mean(errors))
    assert (tmp_path / "projector" / "projector_config.pbtxt").read_text().count("tensor_path") == 4

    (tmp_path / "notes.png").write_text("mine")
    run(log, ["tiles"], out=tmp_path)
    assert len(list(tmp_path.glob("hparams/*"))) == len(list(tmp_path.glob("projector/*/*"))) == 1
    assert {path.stem for path in tmp_path.glob("*.png")} == {"candidates", "diagnostics", "notes"}


def test_a_sample_keeps_whole_episodes(log):
    sample = log.sampled(1010, 3)
    assert len(sample) == 1010 and sorted(np.bincount(sample.episodes)) == [10] + [20] * 50
    assert np.isin(sample.starts, log.starts).all() and not np.array_equal(sample.starts, log.starts[:51])


def test_it_resumes_and_redoes_only_what_changed(log, tmp_path, monkeypatch, brief_training):
    calls, estimates, train = [], Pipeline.estimates, Job.train

    def counted(self, targets, features, *more):
        if len(calls) == 2 and "stop" not in calls:
            calls.append("stop")
            raise KeyboardInterrupt
        calls.append(features.name)
        return estimates(self, targets, features, *more)

    monkeypatch.setattr(Pipeline, "estimates", counted)
    monkeypatch.setattr(Job, "train", lambda *given: calls.append("train") or train(*given))
    options, features = {"ridges": [1e-3, 1e-2], "out": tmp_path}, {"learned": "learned", "own": torch.tanh}
    with pytest.raises(KeyboardInterrupt):
        run(log, features, **options)
    resumed = run(log, features, **options)
    assert calls == ["train", "learned", "stop", "learned", "own", "own"]
    assert run(log, features, **options) == resumed and len(calls) == 6
    run(log, features | {"own": torch.sin}, **options)
    assert calls[6:] == ["own", "own"]
    moved = torch_ope.compare(log, constant(0.1), {"own": torch.sin}, gamma=0.9, imagine=False, **options)
    assert moved.rows[0]["value"] == pytest.approx(linear_system_value(0.1, 0.01, 0.9), rel=0.2)
    unbroken = run(log, features, ridges=options["ridges"])
    assert [row["value"] for row in unbroken.rows] == [row["value"] for row in resumed.rows]


def test_all_features_share_one_model_and_one_estimator(log, tmp_path, monkeypatch):
    trained, train = [], Trainer.model
    monkeypatch.setattr(Trainer, "model", lambda *given: trained.append(1) or train(*given))
    effort = Tuning(
        widths=(8,), rounds=20, members=2, model_widths=(16, 16), model_rounds=40, imagined_rows=500
    )
    options = {"imagine": None, "effort": effort, "out": tmp_path}
    run(log, ["learned"], **options)
    found = run(log, ["learned", "observations"], **options)
    assert len(trained) == 1 and len(found.candidates) == 4
    assert all((row["imagined_share"] > 0) == row["imagine"] for row in found.rows)
    [network] = tmp_path.glob("learned/*")
    for trial, features in zip(found.trials, [network, network, "observations", "observations"], strict=True):
        same = {"imagine": trial.imagine, "effort": replace(effort, trace_steps=1), "gamma": 0.9}
        alone = torch_ope.evaluate(log, POLICIES, features=features, **same)
        assert [p.value for p in trial.policies] == pytest.approx([p.value for p in alone])


def test_the_spread_and_the_paired_differences_are_over_seeds(log, capsys):
    found = run(log, ["fourier:3", "observations"], seeds=[0, 1, 2], truths=TRUTHS)
    values, errors = (np.reshape([r[name] for r in found.rows], (3, 2, 2)) for name in ("value", "error"))
    exact, crude = found.candidates
    assert (exact.seed_spread, crude.seed_spread) == pytest.approx(values.std(0, ddof=1).mean(1)[::-1])
    gaps = (errors[:, 0] - errors[:, 1]).mean(1)
    assert found.difference(crude, exact) == pytest.approx((gaps.mean(), sem(gaps)))
    torch_ope.print_comparison(found)
    printed = capsys.readouterr().out
    assert "seed spread" in printed and " ± " in printed and "observations --imagine false" in printed


def test_the_usual_candidates_are_those_that_fit(brief_training):
    table = Table(np.full((16, 4), 0.25))
    log = torch_ope.collect("FrozenLake-v1", table, 3000, stochastic=True)
    found = torch_ope.compare(log, table, stochastic=True, dims=[8])
    assert {trial.family for trial in found.trials} == {"learned", "onehot", "fourier", "polynomial", "tiles"}


def test_none_is_recommended_for_a_policy_off_the_log(capsys):
    log = torch_ope.collect("FrozenLake-v1", Table(np.eye(4)[np.ones(16, int)]), 1000)
    found = torch_ope.compare(log, Table(np.eye(4)[np.zeros(16, int)]), "onehot", out=None)
    torch_ope.print_comparison(found)
    assert found.recommended is None and "None is recommended" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["observations", "agent"]}, "no layers to read"),
        ({"features": []}, "none were given"),
        ({"sizes": [10**6]}, "only 10,000"),
        ({"dims": [0]}, "--dims"),
        ({"ridges": "big"}, "--ridges"),
        ({"truths": {"up": 1}}, "no true value for '=down'"),
        ({"truths": [1]}, "1 values for 2"),
        ({"truths": [1, float("nan")]}, "finite"),
        ({"truths": "nowhere.yaml"}, "no such file"),
    ],
)
def test_bad_input_fails_before_any_work(log, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(log, **{"features": ["observations"], "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_the_command_takes_true_values_in_each_form(cartpole_log, checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    job = [
        "--data",
        str(cartpole_log),
        "--policies",
        str(checkpoint),
        "--imagine",
        "false",
        "--features",
        "actor",
    ]

    def truth(*more):
        assert main(["compare", *job, "pca:4", "--out", "out", *more]) == 0
        return json.loads(Path("out/comparison.json").read_text())["rows"][0]["truth"]

    assert main(["evaluate", *job, "--rollouts", "3", "--out", "rolled"]) == 0
    rolled = torch_ope.load_results("rolled")[0].truth.value
    assert truth("--rollouts", "3") == truth("--truths", "rolled") == rolled
    assert "Recommended, from the log alone: --features actor" in capsys.readouterr().out
    Path("true.yaml").write_bytes(f"\ufeff{checkpoint.stem}: 1e2\r\n".encode())
    assert truth("--truths", "true.yaml") == truth("--truths", "[100]") == 100
    assert truth("--truths", f"{{{checkpoint.stem}: 1e2}}") == 100
    for ambiguous in (f"{{{checkpoint.stem}: 12,5}}", f"{checkpoint.stem}: 1\n{checkpoint.stem}: 2"):
        Path("true.yaml").write_text(ambiguous)
        assert main(["compare", *job, "--truths", "true.yaml"]) == 2
    assert main(["compare", *job, "--truths", "rolled/results.json", "--horizon", "9"]) == 2
    assert "Use the same --gamma" in capsys.readouterr().err


def rows(trust, measure, **more):
    value = None if trust == "unsupported" else 1.0
    return [{"trust": trust, "value": value, "imagine": False} | dict.fromkeys(CRITERIA, measure) | more]


def test_an_ok_candidate_ranks_above_a_weak_one_with_better_measures():
    assert mean_ranks([rows("weak", 1), rows("ok", 3), rows("unsupported", 0), rows("ok", 2)]) == [3, 2, 4, 1]


def test_only_complete_features_beat_imagined_rows_from_the_log_alone():
    imagined = rows("weak", 3, imagine=True), rows("unsupported", 0, imagine=True)
    assert mean_ranks([rows("ok", 1), *imagined, rows("ok", 2, incompleteness=0.0)]) == [3, 2, 4, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_comparison_opens_whole(version, log, tmp_path, capsys):
    path = Path(__file__).parents[1] / "stored" / f"comparison_{version}.json"
    saved, old = json.loads(path.read_text()), torch_ope.load_comparison(path)
    assert old.rows == saved["rows"]
    assert all(vars(a).items() >= b.items() for a, b in zip(old.candidates, saved["candidates"], strict=True))
    torch_ope.print_comparison(old)
    assert f"--features {saved['recommended']['features']}" in capsys.readouterr().out

    shutil.copy(path, tmp_path / "comparison.json")
    new = run(log, ["observations"], out=tmp_path)
    read = torch_ope.load_comparison(tmp_path)
    assert (read.rows, read.candidates, read.log) == (new.rows, new.candidates, new.log)
    assert old.rows[0].keys() <= new.rows[0].keys()
