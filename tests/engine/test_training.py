"""Training as a job: repeating, resuming, what it learns from, and the files that it leaves."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box
from helpers import Touch, constant, linear_system_log, linear_system_value
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import torch_ope
from torch_ope import InputError, evaluate, load_features, train
from torch_ope.cli.main import main
from torch_ope.data.transitions import COLUMNS
from torch_ope.demo import RUN
from torch_ope.features.learning.learner import FeatureLearner
from torch_ope.spaces import Spaces
from torch_ope.training.optimizer import WhitenedAdam
from torch_ope.tuning import EFFORTS

pytestmark = pytest.mark.usefixtures("brief_training")

STORED = Path(__file__).parents[1] / "stored"
LOG, POLICY = linear_system_log(), {"policy": constant(0.5), "name": "half"}


def curves(folder):
    events = EventAccumulator(str(folder / "training")).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def same(first, second):
    pairs = (first.weights, second.weights), (first.model.weights, second.model.weights)
    return all(torch.equal(weight, theirs[name]) for ours, theirs in pairs for name, weight in ours.items())


def test_a_seed_repeats_and_leaves_the_callers_random_state():
    state = torch.get_rng_state()
    first = train(LOG, POLICY)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    with torch.inference_mode():
        assert same(first, train(LOG, POLICY))
    assert not same(first, train(LOG, POLICY, seed=1))


@pytest.fixture
def steps(monkeypatch):
    """Counts the optimiser's steps, and interrupts the one numbered `steps["stop"]`."""
    counter, step = {"taken": 0, "stop": None}, WhitenedAdam.step

    def counted(*arguments):
        counter["taken"] += 1
        if counter["taken"] == counter["stop"]:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(WhitenedAdam, "step", counted)
    return counter


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_resuming_gives_the_same_file_and_curves_in_fewer_steps(share, steps, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(LOG, POLICY, out=whole)
    total = steps["taken"]
    steps.update(taken=0, stop=int(share * total))
    with pytest.raises(KeyboardInterrupt):
        train(LOG, POLICY, out=broken)
    assert not (broken / "features.safetensors").exists()
    steps.update(taken=0, stop=None)
    train(LOG, POLICY, out=broken)
    assert steps["taken"] < (1.15 - share) * total
    assert (broken / "features.safetensors").read_bytes() == (whole / "features.safetensors").read_bytes()
    assert curves(broken) == curves(whole)
    assert sorted(path.name for path in broken.iterdir()) == ["features.safetensors", "training"]


@pytest.mark.parametrize(
    "change", [{"policies": POLICY | {"policy": constant(0.4)}}, {"data": replace(LOG, rewards=-LOG.rewards)}]
)
def test_another_job_does_not_resume_from_it(change, steps, tmp_path):
    job = {"data": LOG, "policies": POLICY}
    steps["stop"] = 200
    with pytest.raises(KeyboardInterrupt):
        train(**job, out=tmp_path)
    assert same(train(**job | change, out=tmp_path), train(**job | change))


def test_tensorboard_has_falling_losses_and_running_estimates(tmp_path):
    train(LOG, POLICY, gamma=0.9, out=tmp_path)
    found = curves(tmp_path)
    assert set(found) == {
        "loss/td",
        "estimate/half",
        *(f"{a}/{b}" for a in ("loss", "held_out") for b in ("model", "rewards")),
    }
    assert found["loss/model"][-1][1] < found["loss/model"][0][1]
    assert found["estimate/half"][-1][1] == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.15)


@pytest.mark.parametrize("objective", ["bellman", "bcrl"])
def test_gradients_through_the_ridge_layer_lower_its_loss(objective, tmp_path):
    wavy = replace(LOG, rewards=np.sin(12 * LOG.observations + 6 * LOG.actions))
    train(wavy, POLICY, gamma=0.5, objective=objective, out=tmp_path)
    losses = [loss for _, loss in curves(tmp_path)[f"loss/{objective}"]]
    assert np.mean(losses[-5:]) < 0.6 * losses[0]


def test_features_take_nothing_from_held_out_episodes(monkeypatch):
    monkeypatch.setattr(FeatureLearner, "choose", staticmethod(lambda evidence: -1))
    policy = {"policy": lambda s: torch.distributions.Normal(s, s.abs() + 0.1), "stochastic": True}
    columns = {name: getattr(LOG, name).copy() for name in COLUMNS[:4]}
    for column in columns.values():
        column[LOG.held_out] *= 3
    plain, spoilt = (train(log, policy).weights for log in (LOG, replace(LOG, **columns)))
    assert all(torch.equal(plain[name], spoilt[name]) for name in plain)
    assert 0.08 < LOG.held_out.mean() < 0.12 and not np.ptp(LOG.held_out.reshape(-1, 20) * 1, axis=1).any()


def test_training_that_only_memorises_noise_is_cut_short(monkeypatch):
    monkeypatch.setitem(EFFORTS, "default", replace(EFFORTS["fast"], rounds=20, model_rounds=632))
    rng = np.random.default_rng(0)
    states, following = rng.normal(size=(2, 600, 12))
    noise = torch_ope.Transitions(
        states, states[:, :1], rng.normal(size=600), following, *np.zeros((2, 600)), states
    )
    # Of 800 steps.
    assert train(noise, POLICY).training["steps_kept"]["model"] <= 200


@pytest.mark.parametrize(("last_error", "kept"), [(0.2, 2), (2.0, 1)])
def test_the_last_snapshot_is_kept_unless_it_is_clearly_worse(last_error, kept):
    # One-step episodes: Q is the true mean reward plus an error, and rewards are noisy.
    torch.manual_seed(0)
    truth, noise = torch.randn(2, 5000)
    q = truth + torch.tensor([[3.0], [0.01], [last_error]]) * torch.randn(3, 5000)
    evidence = torch.stack([torch.ones_like(q), q, q - truth - noise], 1)[:, None]
    assert FeatureLearner.choose(evidence) == kept


def test_the_command_line_trains_then_reuses(cartpole_log, checkpoint, tmp_path, capsys):
    job = ["--data", str(cartpole_log), "--stochastic", "--horizon", "100", "--out", str(tmp_path)]
    assert main(["train", *job, "--policies", str(checkpoint), "--finetune"]) == 0
    assert f"--features {tmp_path}" in capsys.readouterr().out
    saved = (tmp_path / "features.safetensors").read_bytes()
    assert main(["evaluate", *job, "--policies", str(RUN), "--features", str(tmp_path)]) == 0
    reused = torch_ope.load_results(tmp_path)[checkpoint.stem + " stochastic"]
    assert main(["evaluate", *job, "--policies", str(checkpoint), "--finetune"]) == 0
    assert torch_ope.load_results(tmp_path)[0].value == pytest.approx(reused.value, rel=1e-5)
    assert main(["evaluate", *job, "--policies", str(checkpoint)]) == 0
    assert (tmp_path / "features.safetensors").read_bytes() == saved
    assert load_features(tmp_path / "learned").architecture.encoder is None


@pytest.mark.parametrize("finetune", [False, True])
def test_an_agents_encoder_is_copied_and_needs_its_code_again(finetune):
    torch.manual_seed(0)
    agent, twin, other = (
        nn.Sequential(nn.Linear(1, 16), activation(), nn.Linear(16, 1))
        for activation in (nn.Tanh, nn.Tanh, nn.ReLU)
    )
    before = copy.deepcopy(agent.state_dict())
    features = train(LOG, agent, encoder="agent", finetune=finetune)
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)
    assert agent.training and all(p.requires_grad and p.grad is None for p in agent.parameters())
    assert torch.equal(features.weights["encoder.agent.0.weight"], before["0.weight"]) != finetune
    values = [
        evaluate(LOG, [POLICY, *lenders], features=features)[0].value for lenders in ([agent], [other, twin])
    ]
    assert values[0] == pytest.approx(values[1], rel=2e-3)
    with pytest.raises(InputError, match="none of the policies has that architecture"):
        evaluate(LOG, [POLICY, other], features=features)


def test_a_network_for_other_spaces_is_refused(cartpole_log, checkpoint, tmp_path):
    def within(bound):
        return replace(LOG, spaces=Spaces(Box(-9, 9, (1,)), Box(-bound, bound, (1,))))

    train(within(1), POLICY, out=tmp_path)
    with pytest.raises(
        InputError, match=r"features\.safetensors: .*observations are Box\(1,\), not Box\(4,\)"
    ):
        evaluate(cartpole_log, checkpoint, features=tmp_path)
    with pytest.raises(InputError, match="action bounds"):
        evaluate(within(2), POLICY, features=tmp_path)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_stored_format_still_opens(version):
    (result,) = evaluate(LOG, POLICY, features=STORED / f"features_{version}.safetensors", gamma=0.9)
    assert result.imagined > 0
    assert result.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.07)


def test_the_first_formats_transition_model_predicts_as_it_did(tmp_path):
    old = safetensors.torch.load_file(STORED / "features_1.safetensors")
    layers = sorted({name.rpartition(".")[0] for name in old if name.startswith("model.trunk")})
    wanted = inputs = torch.randn(5, 2)
    for layer in layers:
        wanted = nn.functional.silu(wanted @ old[f"{layer}.weight"].T + old[f"{layer}.bias"])
    torch_ope.save_features(load_features(STORED / "features_1.safetensors"), tmp_path / "again.safetensors")
    features = load_features(tmp_path / "again.safetensors")
    model = features.model.network(features.architecture.spaces, torch.device("cpu"))
    torch.testing.assert_close(
        model.network(inputs)[0], wanted @ old["model.head.weight"].T + old["model.head.bias"]
    )


def edited(weights=lambda found: found, **changes):
    path = STORED / "features_1.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["torch_ope_features"]) | changes
    return safetensors.torch.save(
        weights(safetensors.torch.load_file(path)), {"torch_ope_features": json.dumps(config)}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "cannot be read"),
        (lambda: edited()[:-50], "cannot be read"),
        (lambda: safetensors.torch.save({"weight": torch.ones(3)}), "not a feature network"),
        (lambda: edited(format=4), "newer than this release"),
        (lambda: edited(widths=[10**6] * 3), "do not fit"),
        (lambda: edited(widths=[8, 8]), "do not fit"),
        (lambda: edited(lambda found: {name: w * torch.nan for name, w in found.items()}), "NaN"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "bad.safetensors").write_bytes(content())
    with pytest.raises(InputError, match=f"bad.safetensors: .*{message}"):
        evaluate(LOG, POLICY, features=tmp_path / "bad.safetensors")


def test_a_pickle_given_as_features_is_not_run(tmp_path):
    torch.save(Touch(tmp_path / "marker"), tmp_path / "features.pt")
    with pytest.raises(InputError, match="cannot be read as a feature network"):
        evaluate(LOG, POLICY, features=tmp_path / "features.pt")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "td+magic"}, "'magic' is not an objective"),
        ({"effort": "max"}, "--effort"),
        ({"encoder": "resnet"}, "--encoder"),
        ({"encoder": "agent"}, "no layers to read"),
        ({"features": "agent", "objective": "bcrl"}, "not trained"),
        ({"features": "nowhere/features.safetensors"}, "no such file"),
        ({"data": linear_system_log(episodes=2)}, "too few to train on"),
    ],
)
def test_misuse_is_named_and_leaves_nothing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate(**{"data": LOG, "policies": POLICY, "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_features_train_briefly_beside_a_good_model_unless_they_are_compared(monkeypatch, tmp_path):
    monkeypatch.setitem(EFFORTS, "default", replace(EFFORTS["default"], rounds_beside_model=(0.1, 0.5)))
    train(LOG, POLICY, out=tmp_path / "beside")
    train(LOG, POLICY, out=tmp_path / "alone", imagine=False)
    torch_ope.compare(LOG, POLICY, ["learned"], out=tmp_path / "study")
    beside, alone, compared = (
        curves(folder)["loss/td"][-1][0]
        for folder in (tmp_path / "beside", tmp_path / "alone", *(tmp_path / "study" / "learned").iterdir())
    )
    assert 0.1 * alone <= beside <= 0.51 * alone and compared == alone
