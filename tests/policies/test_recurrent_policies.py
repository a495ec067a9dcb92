"""Policies with a hidden state, against their own stepping and against exact values."""

import memory_tasks  # noqa: F401
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from torch_ope import InputError, Monitor, collect, evaluate, load_policies
from torch_ope.observations import to_tensors
from torch_ope.options.jobs import TrainOptions
from torch_ope.policies.agreement import conform
from torch_ope.policies.memory import Carrier

CPU = torch.device("cpu")


def stepped(log, step):
    """The actions of `step(observation, state)` along each of the log's episodes."""
    actions, state = [], None
    for row, seen in enumerate(log.observations):
        action, state = step(seen[None], None if row in log.first_rows else state)
        actions.append(action[0])
    return np.array(actions)


def prepared(log, policies):
    return conform(log, load_policies(policies), None, TrainOptions(), CPU)


@pytest.fixture(scope="module")
def pendulum_log():
    return collect("Pendulum-v1", lambda s: 0 * s[:, :1], 500, epsilon=1.0)


@pytest.mark.parametrize(
    "options",
    [{}, {"n_lstm_layers": 2, "share_features_extractor": False}, {"enable_critic_lstm": False}],
)
def test_recurrent_ppo_acts_as_predict(options, pendulum_log, tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1"), training=False)
    env.obs_rms.mean += 0.5
    network = {"lstm_hidden_size": 24, "net_arch": [8]} | options
    model = RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, seed=0)
    for weight in model.policy.parameters():
        nn.init.normal_(weight, std=0.25)
    model.save(tmp_path / "model.zip")
    env.save(tmp_path / "stats.pkl")

    def predict(seen, state):
        return model.predict(env.normalize_obs(seen), state, deterministic=True)

    for policy in (tmp_path, model):
        own = collect("Pendulum-v1", policy, 230)
        np.testing.assert_allclose(own.actions, stepped(own, predict), atol=1e-4)
    log, spaces, (target,) = prepared(pendulum_log, tmp_path)
    expected = stepped(pendulum_log, predict)
    found = target.sample(to_tensors(log.observations, CPU), spaces.action).numpy()
    assert np.abs(found - expected).mean() < 0.03 * expected.std()
    assert len(target.policy.axes) < 48 and not log.breaks.any()


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 3, num_layers=2), nn.Linear(3, 1)

    def forward(self, observations, state=None):
        hidden, state = self.gru(observations[None], state)
        return self.head(hidden[0]), state


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(3, 2)

    def initial_state(self, rows):
        return {"lstm": (torch.ones(rows, 2), -torch.ones(rows, 2)), "count": torch.zeros(rows)}

    def forward(self, observations, state):
        following = self.cell(observations, state["lstm"])
        action = following[0][:, :1] + state["count"][:, None] / 400
        return action, {"lstm": following, "count": state["count"] + 1}


def own_step(network):
    @torch.no_grad()
    def step(seen, state):
        first = network.initial_state(1) if hasattr(network, "initial_state") else None
        action, state = network(torch.tensor(seen), first if state is None else state)
        return action.numpy(), state

    return step


@pytest.mark.parametrize("kind", [Gru, Cell])
def test_a_users_module_acts_as_it_steps(kind, tmp_path):
    torch.manual_seed(0)
    torch.save((network := kind()).state_dict(), tmp_path / "a.pt")
    for policy in (network, {"path": tmp_path, "factory": kind}):
        own = collect("Pendulum-v1", policy, 450, num_envs=2)
        np.testing.assert_allclose(own.actions, stepped(own, own_step(network)), atol=1e-5)


def test_an_imagined_step_carries_what_the_log_does(pendulum_log):
    torch.manual_seed(0)
    log, spaces, targets = prepared(pendulum_log, [Gru(), Cell()])
    states, following = (to_tensors(column, CPU) for column in (log.observations, log.next_observations))
    guessed = {key: part if key == "_now" else 0 * part for key, part in following.items()}
    found = Carrier(spaces, targets)(states, torch.tensor(log.actions), guessed)
    torch.testing.assert_close(found, following, atol=0.1, rtol=0)


def test_a_state_that_cannot_be_followed_is_refused(pendulum_log):
    class Ones(Gru):
        def forward(self, observations, state=None):
            return super().forward(
                observations, torch.ones(2, len(observations), 3) if state is None else state
            )

    class Silent(Gru):
        def forward(self, observations, state=None):
            return super().forward(observations, state)[0]

    for policy, message in ((Ones(), "initial_state"), (Silent(), "Return a pair")):
        with pytest.raises(InputError, match=message):
            prepared(pendulum_log, policy)
    with pytest.raises(InputError, match=r"takes no state.*forward\(observations, state\)"):
        load_policies(nn.Sequential(nn.GRU(2, 2)))
    shuffled = pendulum_log.only(np.random.default_rng(0).permutation(500), "")
    with pytest.raises(InputError, match="not in time order"):
        evaluate(shuffled, Gru(), starts=pendulum_log.starts)


class Recall(nn.Module):
    """Waits with action 1, and at the corridor's end names the cue that it saw first, times `sign`."""

    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def initial_state(self, rows):
        return torch.zeros(rows, 1)

    def forward(self, observations, cue):
        cue = torch.where(cue == 0, observations[:, 1:].sign(), cue)
        return ((observations[:, 0] < 0.8) | (self.sign * cue[:, 0] > 0)).long(), cue


def test_values_on_a_task_that_needs_memory():
    log = collect("Cue-v0", Recall(1), 4000, epsilon=0.5)
    always = lambda s: torch.ones(len(s), dtype=torch.long)  # noqa: E731
    results = evaluate(log, [Recall(1), Recall(-1), always], gamma=0.99, effort="fast")
    assert [each.value for each in results] == pytest.approx(0.99**7 * np.array([1, 0, 0.5]), abs=0.1)


def test_a_monitor_replays_the_log_through_each_policy():
    log = collect("Cue-v0", Recall(1), 2000, epsilon=0.5)
    monitor = Monitor(log, gamma=0.99, features="fourier")
    found = [monitor.evaluate(Recall(sign), step).value for step, sign in enumerate((1, -1))]
    assert found == pytest.approx([0.99**7, 0], abs=0.05)


def test_many_recurrent_policies_are_valued_in_groups():
    log, signs = collect("Cue-v0", Recall(1), 1000, epsilon=0.5), [1, 1, -1] * 3
    results = evaluate(log, [Recall(sign) for sign in signs], gamma=0.99, features="fourier")
    assert [each.value for each in results] == pytest.approx(0.99**7 * (np.array(signs) > 0), abs=0.1)
    with pytest.raises(InputError, match="see the observation alone"):
        evaluate(log, Recall(1), features=lambda s: s)
