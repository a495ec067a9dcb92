"""The output folder and the table."""

import html
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from helpers import points
from matplotlib.image import imread
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar import layout_pb2
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import torch_ope
from torch_ope import InputError, load_results, save_results
from torch_ope.data.transitions import COLUMNS
from torch_ope.demo import RUN
from torch_ope.report import curves, plots, tensorboard

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def results(cartpole_log):
    found = torch_ope.evaluate(
        cartpole_log, RUN, features="agent", stochastic=True, rollouts=3, seed=np.int64(0)
    )
    lost = replace(found[2], value=None, interval=None, bound=None, trust="unsupported", reasons=("why",))
    return replace(found, policies=(*found.policies[:2], lost, *found.policies[3:]))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_json_is_strict_and_reads_back(results, tmp_path):
    save_results(results, tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert saved["format"] == 2 and saved["settings"]["gamma"] == 0.99 and "torch" in saved["versions"]
    assert [policy["step"] for policy in saved["policies"]] == list(range(2048, 16385, 2048))
    assert saved["policies"][2]["value"] is None and saved["policies"][2]["interval"] is None
    assert load_results(tmp_path) == results


def test_files_of_format_1_still_open():
    stored = load_results(STORED / "results_1.json")
    assert (
        stored["stored"].value == json.loads((STORED / "results_1.json").read_text())["policies"][0]["value"]
    )
    arrays = np.load(STORED / "log_1.npz")
    for name in ("log_1.npz", "log_1.hdf5"):
        log = torch_ope.load_log(STORED / name)
        assert log.spaces.env == "CartPole-v1"
        for column, key in zip(COLUMNS, [*COLUMNS[:4], "terminals", "timeouts"], strict=True):
            np.testing.assert_array_equal(getattr(log, column), arrays[key])


def test_curves_have_a_band_and_no_unsupported_point(results, tmp_path):
    save_results(results, tmp_path)
    shown = [policy for policy in results if policy.value is not None]
    for tag, field in {
        "value": lambda p: p.value,
        "lower": lambda p: p.interval[0],
        "upper": lambda p: p.interval[1],
    }.items():
        np.testing.assert_allclose(
            points(tmp_path, f"ope/{tag}"), [(p.step, field(p)) for p in shown], rtol=1e-6
        )
    assert len(points(tmp_path, "ope/chi2")) == len(points(tmp_path, "ope/truth")) == 8
    (config,) = EventAccumulator(str(tmp_path)).Reload().Tensors("custom_scalars__config__")
    (band,) = (
        layout_pb2.Layout.FromString(config.tensor_proto.string_val[0]).category[0].chart[0].margin.series
    )
    assert (band.value, band.lower, band.upper) == ("ope/value", "ope/lower", "ope/upper")


def test_a_second_evaluation_replaces_the_first_and_nothing_else(results, tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        writer.add_scalar("train/loss", 1.0, 1)
    save_results(results, tmp_path / "nested")
    others = contents(tmp_path)
    two_runs = [replace(policy, run=f"/runs/../{index % 2}") for index, policy in enumerate(results)]
    save_results(replace(results, policies=tuple(two_runs)), tmp_path)
    assert [len(points(tmp_path / "curves" / name, "ope/value")) for name in "01"] == [3, 4]
    for _ in range(2):
        save_results(results, tmp_path)
    assert len(points(tmp_path, "ope/value")) == 7 and not list(tmp_path.glob("curves/*"))
    assert contents(tmp_path).items() >= others.items()


def test_a_failed_write_leaves_the_earlier_output(results, tmp_path, monkeypatch):
    save_results(results, tmp_path)
    before = contents(tmp_path)

    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tensorboard.SummaryWriter, "add_scalar", full_disk)
    with pytest.raises(InputError, match="No space left"):
        save_results(replace(results, policies=results.policies[:1]), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_table_is_ranked_whole_and_literal(results, width):
    odd = replace(results[0], name="[red]x[/red] :smile: \x1b[2J")
    output = io.StringIO()
    torch_ope.print_results(
        replace(results, policies=(odd, *results.policies[1:])), Console(file=output, width=width)
    )
    text = output.getvalue()
    assert "[red]x[/red] :smile: \\x1b[2J" in text and "\x1b" not in text and "…" not in text
    places = [text.index(f"{value:.2f}") for value in sorted(p.value for p in results if p.value is not None)]
    assert places == sorted(places, reverse=True) and text.index("unsupported") > places[0]
    assert "discounted return, gamma 0.99" in text and f"{results[2].name}: why." in text


ODD = "_a|b __c__ <b>d</b> [e](f) $\\frac$ &amp; 政策"


def test_tensorboard_has_verdicts_as_text_and_the_fits_shape(results, tmp_path):
    save_results(replace(results, policies=(replace(results[0], name=ODD), *results.policies[1:])), tmp_path)
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    (text,) = events.Tensors("ope/verdicts/text_summary")
    cells = re.findall(r"<td>(.*?)</td>", markdown_to_safe_html(text.tensor_proto.string_val[0]))
    assert len(cells) == 6 * 8 and html.unescape(cells[0]) == ODD and "<b>" not in cells[0]
    assert cells[14:18] == ["", "", "unsupported", "why"]
    for policy, moduli, weights in zip(
        results, *map(events.Histograms, ("ope/eigenvalue_moduli", "ope/occupancy_weights")), strict=True
    ):
        assert moduli.histogram_value.max == pytest.approx(policy.diagnostics.spectral_radius, abs=1e-3)
        assert weights.histogram_value.max == pytest.approx(policy.diagnostics.occupancy_weights[-1])
    assert len(points(tmp_path, "ope_diagnostics/effective_rank")) == 8 and events.Images("ope/eigenvalues")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("as_run", [True, False])
def test_the_plot_shows_each_estimate_and_truth(results, as_run, tmp_path):
    if not as_run:
        apart = (replace(policy, step=None, name=f"{ODD}{k}") for k, policy in enumerate(results))
        results = replace(results, policies=tuple(apart))
    (axes,) = plots.estimates(results).axes
    drawn = {mark: [] for mark in "ox"}
    for line in axes.lines:
        drawn.get(line.get_marker(), []).extend(line.get_ydata() if as_run else line.get_xdata())
    assert sorted(drawn["o"]) == sorted(p.value for p in results if p.value is not None)
    assert drawn["x"] == [p.truth.value for p in results]
    save_results(results, tmp_path)
    assert imread(tmp_path / "estimates.png").shape[1] == 1100
    assert (tmp_path / "estimates.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("name", ["results.json", "estimates.png"])
def test_another_programs_file_is_replaced_only_when_asked(name, results, tmp_path):
    (tmp_path / name).write_text('{"format": 1, "accuracy": 0.9}')
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name}: it exists already.*--overwrite"):
        save_results(results, tmp_path)
    assert contents(tmp_path) == before
    save_results(results, tmp_path, overwrite=True)
    save_results(results, tmp_path)
    assert load_results(tmp_path) == results


def test_a_killed_save_leaves_no_events_to_the_next(results, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        patch.setattr(Path, "replace", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        save_results(results, tmp_path)
    tensorboard.write_events(results, tmp_path / ".partial-x7")
    assert len(list(tmp_path.rglob("*tfevents*"))) == 2
    save_results(results, tmp_path)
    assert [file.parent for file in tmp_path.rglob("*tfevents*")] == [tmp_path]


def test_two_saves_at_once_leave_one_whole_set(results, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        both = [replace(results, policies=results.policies[:n], covariance=None) for n in (1, 2)]
        list(pool.map(save_results, both, [tmp_path] * 2))
    assert len(points(tmp_path, "ope/value")) == len(load_results(tmp_path))
    assert len(list(tmp_path.rglob("*tfevents*"))) == 1


def test_saving_your_own_network_as_features_is_refused(tmp_path):
    with pytest.raises(InputError, match="what train returns, and not a Linear"):
        torch_ope.save_features(nn.Linear(2, 2), tmp_path / "mine.safetensors")


def test_runs_on_two_windows_drives_each_get_a_curve(results, monkeypatch):
    monkeypatch.setattr(curves, "Path", PureWindowsPath)

    def names(*runs):
        policies = tuple(replace(results[0], run=run) for run in runs)
        return list(curves.curves_of(replace(results, policies=policies)))

    assert names(r"C:\runs\ppo", r"D:\runs\ppo") == ["C_runs_ppo", "D_runs_ppo"]
