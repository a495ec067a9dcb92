"""CleanRL, d3rlpy, plain PyTorch and tables of actions. `scripts/make_fixtures.py` wrote `written/`."""

import io
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Discrete
from helpers import Touch, linear_system_log
from torch import nn

import torch_ope
from torch_ope import InputError, check_features, check_policy, evaluate, load_policies
from torch_ope.cli.main import main
from torch_ope.features.layers import agent_layer
from torch_ope.policies.formats.weights import safe_load

WRITTEN = Path(__file__).parents[1] / "written"
EXPECTED = dict(np.load(WRITTEN / "expected.npz"))
VECTORS, ANY = torch.tensor(EXPECTED["vectors"]), Box(-np.inf, np.inf, (2,))
FILES = [name for name in EXPECTED if name.endswith((".d3", "_model")) and name != "crr.d3"]


def load(name, **options):
    normalizer = "none" if name.startswith("ppo_cont") else None
    (target,) = load_policies(WRITTEN / name, **{"normalizer": normalizer} | options)
    return target, target.spaces.action if target.spaces else ANY


@pytest.mark.parametrize("name", FILES)
def test_actions_equal_the_frameworks_own(name):
    (target, space), inputs = load(name), torch.tensor(EXPECTED["images"]) if "pixels" in name else VECTORS
    assert len(np.unique(EXPECTED[name])) > 1
    np.testing.assert_allclose(target.sample(inputs, space), EXPECTED[name], atol=1e-4)
    assert agent_layer(target, None, inputs, None)(inputs).shape[1] in (6, 8)
    if "pixels" in name:
        np.testing.assert_array_equal(target.sample(inputs.permute(0, 2, 3, 1), space), EXPECTED[name])


@pytest.mark.parametrize("name", [name.split()[0] for name in EXPECTED if name.endswith("samples")])
def test_samples_match_in_distribution(name):
    torch.manual_seed(0)
    target, space = load(name, stochastic=True)
    ours = target.sample(VECTORS[[0] * 8000], space).numpy().reshape(8000, -1)
    for level, theirs in zip(np.linspace(0.025, 0.975, 20), EXPECTED[f"{name} samples"], strict=True):
        assert ((ours < theirs - 1e-5).mean(0) < level + 0.035).all()
        assert ((ours <= theirs + 1e-5).mean(0) > level - 0.035).all()


def test_cleanrls_continuous_ppo_needs_its_statistics(tmp_path):
    name = "ppo_continuous_action.cleanrl_model"
    with pytest.raises(InputError, match=r"does not save the statistics.*--normalizer"):
        load_policies(WRITTEN / name)
    np.savez(tmp_path / "rms.npz", mean=np.full(3, 5.0), var=np.full(3, 4.0))
    target, space = load(name, normalizer=tmp_path / "rms.npz")
    np.testing.assert_allclose(target.sample(5 + 2 * VECTORS, space), EXPECTED[name], atol=1e-4)


def test_what_cannot_be_rebuilt_is_named(tmp_path):
    (tmp_path / "jax.cleanrl_model").write_bytes(b"\x81\xa6params\x80")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.cleanrl_model")
    for entry, message in (
        (WRITTEN / "crr.d3", "algorithm crr.*table"),
        (tmp_path / "jax.cleanrl_model", "JAX"),
        (tmp_path / "other.cleanrl_model", "--factory"),
        ({"path": WRITTEN / "dqn.d3", "frame_stack": 2}, "frame_stack applies"),
    ):
        with pytest.raises(InputError, match=message):
            load_policies(entry)


def test_a_folder_is_a_run_in_step_order(tmp_path):
    for step in (10_000, 900, 5000):
        shutil.copy(WRITTEN / "dqn.d3", tmp_path / f"model_{step}.d3")
    assert [target.step for target in load_policies(tmp_path)] == [900, 5000, 10_000]


def test_a_stable_baselines_zip_under_any_name(checkpoint, tmp_path):
    assert load_policies(shutil.copy(checkpoint, tmp_path / "seed_1.pth"))[0].step == 8192


def make_network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


SAVERS = {
    "whole.pth": torch.save,
    "fixed.pt2": lambda network, path: torch.export.save(torch.export.export(network, (VECTORS[:5],)), path),
    "dynamic.pt2": lambda network, path: torch.export.save(
        torch.export.export(network, (VECTORS,), dynamic_shapes=({0: torch.export.Dim("n")},)), path
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_formats_that_can_run_code_need_the_flag(name, tmp_path):
    network = make_network()
    with warnings.catch_warnings(action="ignore"):
        SAVERS[name](network, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*run code.*--allow_code"):
        load_policies(tmp_path / name)
    (target,) = load_policies(tmp_path / name, allow_code=True)
    for rows in (VECTORS, VECTORS[:1]):
        torch.testing.assert_close(target.sample(rows, ANY), network(rows))
    if name == "dynamic.pt2":
        torch.testing.assert_close(agent_layer(target, "1", VECTORS, None)(VECTORS), network[:2](VECTORS))


@pytest.mark.parametrize("name", ["policy.pt", "policy.zip", "policy.d3", "policy"])
@pytest.mark.parametrize("allow_code", [False, True])
def test_torchscript_is_named_under_any_suffix(name, allow_code, tmp_path):
    with pytest.raises(InputError, match=r"is TorchScript.*save wrote.*--factory"):
        load_policies(shutil.copy(WRITTEN / "d3rlpy_policy.pt", tmp_path / name), allow_code=allow_code)


def test_weights_from_before_torch_1_6(tmp_path):
    grid = torch.arange(12.0).reshape(3, 4)
    weights = nn.BatchNorm1d(2).state_dict() | {"turned": grid.T[1:], "half": grid.half(), "no": grid[:0]}
    weights |= {"flags": grid > 4, "parameter": nn.Parameter(grid.double())}
    torch.save({"step": 3, "nets": [weights]}, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    content = (tmp_path / "a.pt").read_bytes()
    found = safe_load(io.BytesIO(content), "a.pt", "it", "")
    torch.testing.assert_close(found, {"step": 3, "nets": [weights]})
    with pytest.raises(InputError, match="damaged"):
        safe_load(io.BytesIO(content[:-3]), "a.pt", "it", "")


@pytest.mark.parametrize("factory", ["nets:build", "nets.py:build", make_network])
@pytest.mark.parametrize("layout", ["plain", "safetensors", "nested", "compiled"])
def test_weights_with_a_factory(factory, layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))"
    )
    network, path = make_network(), "a.safetensors" if layout == "safetensors" else "a.pt"
    weights = network.state_dict(prefix="_orig_mod." if layout == "compiled" else "")
    content = (
        {"step": 3, "critic": nn.Linear(3, 1).state_dict(), "actor": weights}
        if layout == "nested"
        else weights
    )
    (safetensors.torch.save_file if layout == "safetensors" else torch.save)(content, path)
    torch.testing.assert_close(load_policies(path, factory=factory)[0].sample(VECTORS, ANY), network(VECTORS))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (None, "not the network.*--factory"),
        ("nowhere:build", "cannot be imported"),
        ("torch.nn:Linear", "no arguments"),
        ("builtins:dict", "made a dict"),
        ("torch.nn:Tanh", "do not fit.*'0.bias'"),
        (make_network, "2 of its state dicts fit"),
    ],
)
def test_a_factory_that_does_not_fit_is_named(factory, message, tmp_path):
    torch.save({name: make_network().state_dict() for name in ("actor", "target")}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        load_policies(tmp_path, factory=factory)


@pytest.mark.parametrize(
    "suffix", [".pt", ".pt2", ".cleanrl_model", ".d3", ".safetensors", ".npz", ".zip", ""]
)
@pytest.mark.parametrize("zipped", [True, False])
def test_no_policy_file_runs_code(suffix, zipped, tmp_path):
    torch.save(Touch(tmp_path / "marker"), tmp_path / f"a{suffix}", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError):
        load_policies(tmp_path / f"a{suffix}", factory=make_network)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("name", ["iql.d3", "c51.cleanrl_model", "d3rlpy_policy.pt"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_cut_file_is_named(name, share, tmp_path):
    content = (WRITTEN / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=name):
        load_policies(tmp_path / name, allow_code=True)


def test_weights_that_only_claim_to_be_vast_are_refused_before_they_are_made(tmp_path):
    torch.save({"network.0.weight": torch.zeros(1).expand(10**6, 10**6)}, tmp_path / "a.cleanrl_model")
    with pytest.raises(InputError, match="bytes of weights"):
        load_policies(tmp_path)


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet"])
def test_a_table_of_actions_gives_its_policys_estimate(suffix, cartpole_log, checkpoint, tmp_path):
    assert main(["inspect", str(cartpole_log), "--states", str(tmp_path / "states.npz")]) == 0
    states, (agent,) = np.load(tmp_path / "states.npz")["observations"], load_policies(checkpoint)
    probabilities, path = agent.output(torch.tensor(states)).probs.numpy(), tmp_path / f"table{suffix}"
    if suffix == ".npz":
        np.savez(path, observations=states, policy_probabilities=probabilities)
    else:
        names = [*(f"obs_{i}" for i in range(4)), "policy_prob_0", "policy_prob_1"]
        getattr(pandas.DataFrame(np.hstack([states, probabilities]), columns=names), f"to_{suffix[1:]}")(path)
    for stochastic in (False, True):
        own, listed = evaluate(cartpole_log, [checkpoint, path], features=lambda s: s, stochastic=stochastic)
        assert listed.value == pytest.approx(own.value, rel=1e-4)


def test_a_table_may_hold_samples_and_must_hold_every_state(tmp_path, brief_training):
    log = linear_system_log(episodes=2000)
    states = np.concatenate([log.observations, log.next_observations])
    np.savez(tmp_path / "half.npz", observations=states, policy_actions=0 * states + 0.5)
    assert evaluate(log, tmp_path / "half.npz", gamma=0.9)[0].value == pytest.approx(3.85, rel=0.08)
    np.savez(tmp_path / "two.npz", observations=[[0.0], [0.0]], policy_actions=[[1.0], [3.0]])
    drawn = load_policies(tmp_path / "two.npz")[0].sample(-torch.zeros(4000, 1), Box(0, 9, (1,)))
    assert drawn.mean().item() == pytest.approx(2, abs=0.1)
    with pytest.raises(InputError, match=r"two\.npz: it lacks the state.*--states"):
        evaluate(log, tmp_path / "two.npz")
    torch_ope.save_log(log, tmp_path / "log.npz")
    with pytest.raises(InputError, match="policy_actions"):
        load_policies(tmp_path / "log.npz")


def test_sound_policies_and_features_pass_their_checks(checkpoint):
    check_policy({"path": checkpoint, "stochastic": True}, "CartPole-v1")
    check_policy(nn.Sequential(nn.Linear(3, 1), nn.Dropout()), "Pendulum-v1")
    check_policy(lambda s: (s[0] > 16).long(), "Blackjack-v1")
    check_features(nn.Linear(4, 8), "CartPole-v1")
    check_features(lambda s, a: s * a[:, None], Box(-1, 1, (2,)), Discrete(3, start=1))


@pytest.mark.parametrize("check", [check_policy, check_features])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s: s[:, :1] + torch.rand(1), "two calls"),
        (lambda s: s[:, :1].cumsum(0), "depends on the other rows"),
        (lambda s: s[:, :1] - s.mean(), "batch of one"),
        (lambda s: s.mul_(2)[:, :1], "in place"),
        (lambda s: s[:, :1].log(), "NaN"),
        (lambda s: s.numpy(), "ndarray"),
        (nn.Linear(9, 1), "failed on a batch"),
    ],
)
def test_the_checks_name_each_fault(check, function, message):
    with pytest.raises(InputError, match=message):
        check(function, "Pendulum-v1")


@pytest.mark.parametrize("folder", sorted((WRITTEN / "old").iterdir()), ids=lambda folder: folder.name)
def test_agents_of_old_releases_act_as_they_did(folder):
    """`scripts/make_old_fixtures.py` wrote these."""
    expected, (target,) = np.load(folder / "expected.npz"), load_policies(folder)
    inputs, space = torch.tensor(expected["inputs"]), target.spaces.action if target.spaces else ANY
    assert len(np.unique(expected["actions"])) > 2
    np.testing.assert_allclose(target.sample(inputs, space), expected["actions"], atol=1e-4)
    if "samples" in expected:
        torch.manual_seed(0)
        ours = load_policies(folder, stochastic=True)[0].sample(inputs[[0] * 8000], space).numpy()
        np.testing.assert_allclose(np.quantile(ours, 0.275, 0), expected["samples"][5], atol=0.03)


def test_d3rlpys_weights_need_their_config(tmp_path):
    shutil.copy(WRITTEN / "old/d3rlpy-1.1.1-IQL/model_100.pt", tmp_path)
    with pytest.raises(InputError, match=r"params\.json .* is not beside it"):
        load_policies(tmp_path)


def test_d3rlpy_2_weights_beside_their_config(tmp_path):
    whole = pickle.loads((WRITTEN / "dqn.d3").read_bytes())
    (tmp_path / "model.pt").write_bytes(whole["torch"])
    (tmp_path / "params.json").write_text(whole["config"])
    np.testing.assert_array_equal(load_policies(tmp_path)[0].sample(VECTORS, Discrete(4)), EXPECTED["dqn.d3"])


@pytest.mark.parametrize("name", ["agent.pt", "agent.zip", "agent.pkl", "agent"])
def test_a_d3rlpy_model_under_any_name(name, tmp_path):
    path = shutil.copy(WRITTEN / "dqn.d3", tmp_path / name)
    np.testing.assert_array_equal(load_policies(path)[0].sample(VECTORS, Discrete(4)), EXPECTED["dqn.d3"])
    assert ("format", "a d3rlpy model") in torch_ope.inspect(path)[0].lines


def test_a_whole_file_of_no_known_format_is_not_called_damaged(tmp_path):
    (tmp_path / "notes.md").write_text("# Notes")
    with pytest.raises(InputError, match=r"no known format.*ONNX"):
        load_policies(tmp_path / "notes.md")


def test_loaded_policies_move_as_copies(checkpoint, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        SAVERS["dynamic.pt2"](make_network(), tmp_path / "a.pt2")
    entries = [checkpoint, {"path": checkpoint, "epsilon": 0.5}, WRITTEN / "iql.d3", tmp_path / "a.pt2"]
    loaded = load_policies(entries, allow_code=True)
    moved = load_policies(loaded, "meta")
    assert moved[0].policy is moved[1].policy
    for targets, device in ((loaded, "cpu"), (moved, "meta")):
        assert {w.device.type for target in targets for w in target.policy.state_dict().values()} == {device}
    assert load_policies(loaded)[0].policy is loaded[0].policy


def test_a_function_gets_its_inputs_on_the_cpu(monkeypatch):
    asked, move = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *args: asked.append(args[0]) or move(self, *args))
    load_policies(lambda s: s)[0].output(VECTORS)
    assert asked == [torch.device("cpu")]
