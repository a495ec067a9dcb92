"""Agents that old releases saved. Set TORCH_OPE_ZOO to a clone of DLR-RM/rl-trained-agents to run these."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_ope
from torch_ope import InputError, load_policies
from torch_ope.data.environment import Environment
from torch_ope.engine.simulation import true_value
from torch_ope.linear.horizon import Horizon
from torch_ope.observations import packed, to_tensors

ZOO = Path(os.environ.get("TORCH_OPE_ZOO", ""))
pytestmark = pytest.mark.skipif("TORCH_OPE_ZOO" not in os.environ, reason="TORCH_OPE_ZOO is not set")


def test_every_agent_acts():
    paths = sorted(ZOO.glob("*/*/*.zip"))
    assert paths
    for path in paths:
        (target,) = load_policies(path)
        seen = packed(target.spaces.observation.sample(), 0)[None]
        seen = target.history.observations(lambda _, seen=seen: seen, np.zeros(1)) if target.history else seen
        action = target.sample(to_tensors(seen, "cpu"), target.spaces.action)
        assert target.spaces.action.contains(action[0].numpy())


@pytest.mark.parametrize(
    ("env", "solved"), [("CartPole-v1", 475), ("Acrobot-v1", -110), ("Pendulum-v1", -260)]
)
def test_agents_solve_their_tasks(env, solved):
    environment, targets = Environment(env), load_policies(sorted(ZOO.glob(f"*/{env}_1")))
    span = Horizon.of(environment.time_limit, None)
    returns = [true_value(environment, target, span, 30, 0, torch.device("cpu")).value for target in targets]
    assert min(returns) > solved


def test_an_agent_of_the_first_her_class_takes_observation_and_goal():
    path = ZOO / "her/FetchReach-v1_1/FetchReach-v1.zip"
    if not path.exists():
        pytest.skip("this copy of the zoo lacks it")
    (target,), gripper = load_policies(path), torch.tensor([1.34, 0.75, 0.53])
    for offset in 0.1 * torch.cat([torch.eye(3), -torch.eye(3)]):
        seen = {"observation": torch.cat([gripper, torch.zeros(7)]), "desired_goal": gripper + offset}
        seen = {key: part[None] for key, part in (seen | {"achieved_goal": gripper}).items()}
        assert torch.cosine_similarity(target.sample(seen, target.spaces.action)[0, :3], offset, 0) > 0.7


def test_an_agent_without_its_normaliser_is_refused(tmp_path):
    shutil.copy(ZOO / "a2c/Pendulum-v1_1/Pendulum-v1.zip", tmp_path)
    with pytest.raises(InputError, match="normaliser is missing"):
        load_policies(tmp_path)


def test_environments_with_the_same_spaces_are_told_apart():
    columns = np.zeros((2, 17)), np.zeros((2, 6)), np.zeros(2), np.zeros((2, 17)), np.zeros(2), np.zeros(2)
    with pytest.raises(InputError, match="made for Walker2d-v3, not HalfCheetah-v3"):
        torch_ope.evaluate(
            torch_ope.Transitions(*columns), [ZOO / "a2c/HalfCheetah-v3_1", ZOO / "a2c/Walker2d-v3_1"]
        )
