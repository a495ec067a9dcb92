"""ONNX graphs: torch's exports against their modules, their units, and what may not be loaded."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import linear_system_log

from torch_ope import InputError, evaluate, load_policies
from torch_ope.spaces import Spaces

WRITTEN = Path(__file__).parents[1] / "written" / "onnx"
ANY = Box(-np.inf, np.inf, (1,))
TANH, LINEAR = "y = Tanh(x)", "w = Constant<value = float[1, 1] {0.2}>() y = MatMul(x, w)"


def graph(path, body, signature="(float[N, 1] x) => (float[N, 1] y)"):
    text = f'<ir_version: 8, opset_import: ["" : 17, "mine" : 1]> policy {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def wide_log(behaviour=None, declared=True):
    """Actions in [−2, 2]: uniform, or `behaviour` of the state with a little noise."""
    log = linear_system_log(episodes=100)
    actions = 2 * log.actions if behaviour is None else behaviour(log.observations) + 0.03 * log.actions
    return replace(log, actions=actions, spaces=Spaces(ANY, Box(-2, 2, (1,))) if declared else None)


def value(log, policy):
    return evaluate(log, policy, features="observations", gamma=0.5)[0].value


@pytest.mark.parametrize("name", ["sac", "ppo", "dqn"])
def test_exported_agents_act_as_predict(name, tmp_path):
    """`scripts/make_onnx_fixtures.py` exported these, each for a batch of one."""
    expected, path = (
        np.load(WRITTEN / "expected.npz"),
        shutil.copy(WRITTEN / f"{name}.onnx", tmp_path / "a.pt"),
    )
    (target,) = load_policies({"path": path, "action_units": "scaled" if name == "sac" else None})
    space = Discrete(3) if name == "dqn" else Box(-1, 3, (2,))
    assert len(np.unique(expected[name])) > 1
    np.testing.assert_allclose(
        target.sample(torch.tensor(expected["inputs"]), space), expected[name], atol=1e-5
    )


def test_a_graph_that_mixes_rows_keeps_its_size_of_batch(tmp_path):
    path = graph(tmp_path / "a.onnx", "m = ReduceMax(x) y = Add(x, m)", "(float[1, 1] x) => (float[1, 1] y)")
    rows = torch.randn(9, 1)
    torch.testing.assert_close(load_policies(path)[0].sample(rows, ANY), 2 * rows)


def test_inputs_are_the_parts_of_a_dict(tmp_path):
    path = graph(tmp_path / "a.onnx", "y = Sub(b, a)", "(float[N, 1] b, float[N, 1] a) => (float[N, 1] y)")
    (target,), rows = load_policies(path), torch.randn(9, 1)
    torch.testing.assert_close(target.sample({"a": rows, "b": 3 * rows}, ANY), 2 * rows)
    with pytest.raises(InputError, match="takes a, b, which are not parts"):
        target.sample(rows, ANY)


@pytest.mark.parametrize("scale", [1, 2])
def test_the_logged_actions_tell_the_units(scale, tmp_path):
    log = wide_log(lambda s: scale * np.tanh(s))
    expected = value(log, lambda s: scale * s.tanh())
    assert value(log, graph(tmp_path / "a.onnx", TANH)) == pytest.approx(expected, rel=1e-4)


def test_units_that_nothing_shows_are_asked_for(tmp_path):
    log, path = wide_log(), graph(tmp_path / "a.onnx", TANH)
    for unclear in (log, wide_log(declared=False)):
        with pytest.raises(InputError, match=r"ONNX.*action_units: scaled"):
            value(unclear, path)
    for units, scale in (("scaled", 2), ("as-is", 1)):
        expected = value(log, lambda s, scale=scale: scale * s.tanh())
        assert value(log, {"path": path, "action_units": units}) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(InputError, match="action_units"):
        load_policies(path)[0].sample(torch.zeros(1, 1), log.spaces.action)


@pytest.mark.parametrize(("body", "same"), [(LINEAR, lambda s: 0.2 * s), ("y = Relu(x)", torch.relu)])
def test_a_graph_that_is_not_held_to_the_unit_range_acts_as_it_is(body, same, tmp_path):
    log = wide_log()
    assert value(log, graph(tmp_path / "a.onnx", body)) == pytest.approx(value(log, same), rel=1e-4)


def test_a_normaliser_beside_it_must_be_settled(tmp_path):
    path = graph(tmp_path / "a.onnx", LINEAR)
    (tmp_path / "vecnormalize.pkl").touch()
    with pytest.raises(InputError, match=r"vecnormalize\.pkl.*--normalizer"):
        load_policies(path)
    np.savez(tmp_path / "rms.npz", mean=[1.0], var=[4.0])
    (target,) = load_policies(path, normalizer=tmp_path / "rms.npz")
    assert target.sample(torch.tensor([[5.0]]), ANY).item() == pytest.approx(0.4)


BRANCH = "g () => (float[N, 1] z) { z = mine.Run(x) }"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = mine.Run(x)", "custom operator mine::Run"),
        (
            f"c = Constant<value = bool {{1}}>() y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(c)",
            "custom",
        ),
        ("y = RandomNormalLike(x)", "random numbers"),
    ],
)
def test_graphs_that_are_refused(body, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_policies(graph(tmp_path / "a.onnx", body))


def test_weights_in_other_files_are_not_opened(tmp_path):
    onnx.save(
        onnx.load(WRITTEN / "ppo.onnx"), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0
    )
    with pytest.raises(InputError, match=r"other files.*external_data=False"):
        load_policies(tmp_path / "a.onnx")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="'onnx' extra"):
        load_policies(WRITTEN / "ppo.onnx")
