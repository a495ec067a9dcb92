"""Training with a user's own objective or encoder."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import constant, linear_system_log
from torch import nn

import torch_ope
from torch_ope import InputError, Objective, TemporalDifference, Tuning, evaluate, load_features, train

LOG, POLICY = linear_system_log(episodes=200), constant(0.5)
WAVY = replace(LOG, rewards=np.sin(9 * LOG.observations + 5 * LOG.actions))
BRIEF = {"effort": Tuning(widths=(24, 8), rounds=150, rate=0.01), "imagine": False, "gamma": 0.5}


class Reward(Objective):
    def __init__(self, network, problem):
        super().__init__(network, problem)
        self.head = nn.Linear(network.dim, 1)

    def prepare(self, network, batch):
        return {"reward": batch.rewards.float()}

    def loss(self, step):
        return (self.head(step.features)[:, 0] - step.inputs["reward"]).square().mean()


class Idle(Objective):
    def loss(self, step):
        return 0 * step.features.sum()


def test_an_own_objective_is_learned_and_never_taken_from_saved_work(tmp_path):
    def reward_error(loss):
        mine = type("Mine", (Reward,), {"loss": loss})
        found = torch_ope.compare(WAVY, POLICY, [mine], out=tmp_path, **BRIEF)
        assert found.rows[0]["features"] == "learned:Mine"
        return found.rows[0]["reward_error"]

    assert reward_error(Reward.loss) < 0.6 * reward_error(Idle.loss)


def test_a_subclass_of_td_trains_as_td_does(tmp_path):
    class Same(TemporalDifference):
        pass

    ours, theirs = (train(LOG, POLICY, objective=objective, **BRIEF) for objective in (Same, "td"))
    assert ours.training["objective"] == "Same"
    assert all(torch.equal(weight, theirs.weights[name]) for name, weight in ours.weights.items())


def test_an_own_encoder_is_trained_as_a_copy_and_needed_again(tmp_path):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(1, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 3))
    before = copy.deepcopy(encoder.state_dict())
    [result] = evaluate(LOG, POLICY, encoder=encoder, out=tmp_path, **BRIEF)
    assert all(torch.equal(weight, before[name]) for name, weight in encoder.state_dict().items())
    saved = load_features(tmp_path / "learned", encoder=encoder)
    kept = [torch.equal(saved.weights[f"encoder.own.{n}.weight"], before[f"{n}.weight"]) for n in (0, 2)]
    assert kept == [True, False] and evaluate(LOG, POLICY, features=saved, **BRIEF)[0].value == result.value
    for other in (None, nn.Sequential(encoder[0], nn.ReLU(), encoder[2])):
        with pytest.raises(InputError, match="encoder of your own"):
            evaluate(LOG, POLICY, features=load_features(tmp_path / "learned", other), **BRIEF)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": nn.Linear}, "subclass of torch_ope.Objective"),
        (
            {"objective": type("Each", (Objective,), {"loss": lambda _, step: step.features})},
            "not one number",
        ),
        ({"encoder": torch.tanh}, "nn.Module"),
        ({"encoder": nn.Linear(7, 2)}, "encoder Linear"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(InputError, match=message):
        train(LOG, POLICY, **BRIEF | options)
