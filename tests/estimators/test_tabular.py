"""One-hot features on Gymnasium's tabular tasks, against dynamic programming."""

import gymnasium
import numpy as np
import pytest
import torch
from helpers import Table
from torch.nn.functional import one_hot

import torch_ope

GAMMA = 0.9
TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
TASKS = ["FrozenLake-v1", "CliffWalking-v1", TAXI]


class Model:
    """An environment's exact outcomes, and an ε-greedy optimal policy for it."""

    def __init__(self, name):
        env = gymnasium.make(name).unwrapped
        self.shape, self.start = (env.observation_space.n, env.action_space.n), env.initial_state_distrib
        outcomes = [(s, a, *outcome) for s in env.P for a in env.P[s] for outcome in env.P[s][a]]
        self.s, self.a, self.p, self.following, self.r, self.done = map(np.array, zip(*outcomes, strict=True))
        q = np.zeros(self.shape)
        for _ in range(100):
            q = self.backup(self.p, q.max(1))
        self.policy = 0.75 * np.eye(self.shape[1])[q.argmax(1)] + 0.25 / self.shape[1]

    def backup(self, p, v, gamma=GAMMA):
        q = np.zeros(self.shape)
        np.add.at(q, (self.s, self.a), p * (self.r + gamma * ~self.done * v[self.following]))
        return q

    def state_values(self, p=None, gamma=GAMMA, steps=300):
        v = np.zeros(self.shape[0])
        for _ in range(steps):
            v = (self.policy * self.backup(self.p if p is None else p, v, gamma)).sum(1)
        return v

    def use_empirical(self, log):
        """Become the empirical model of `log`, in which a pair that was never logged earns 0."""
        self.s, self.a, self.following = log.observations, log.actions, log.next_observations
        self.r, self.done = log.rewards, log.terminated
        counts = np.zeros(self.shape)
        np.add.at(counts, (self.s, self.a), 1)
        self.p = 1 / counts[self.s, self.a]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("span", [{"gamma": GAMMA}, {"horizon": 25}, {"gamma": GAMMA, "horizon": 25}])
def test_estimate_is_dynamic_programming_on_the_empirical_model(task, span):
    model = Model(task)
    log = torch_ope.collect(task, Table(model.policy), 60_000 if task == TAXI else 8000, stochastic=True)
    model.policy = 0.9 * np.eye(model.shape[1])[model.policy.argmax(1)] + 0.1 * model.policy
    (result,) = torch_ope.evaluate(log, Table(model.policy), features="onehot", stochastic=True, **span)
    model.use_empirical(log)
    values = model.state_values(gamma=span.get("gamma", 1), steps=span.get("horizon", 300))
    assert result.value == pytest.approx(values[log.starts].mean(), rel=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_layer_is_dynamic_programming_though_most_pairs_are_missing(task):
    model = Model(task)
    log = torch_ope.collect(task, Table(model.policy), 1500, stochastic=True)
    seen = np.unique([log.observations, log.next_observations])

    def features(states, probabilities):
        here = one_hot(torch.tensor(np.searchsorted(seen, states)), len(seen))
        return (here[:, :, None] * torch.tensor(probabilities)[:, None]).flatten(1)

    phi = features(log.observations, np.eye(model.shape[1])[log.actions])
    next_phi = features(log.next_observations, model.policy[log.next_observations] * ~log.terminated[:, None])
    fit = torch_ope.RidgeEmbedding(0.0)(phi, next_phi, torch.tensor(log.rewards))
    value = fit.value(features(log.starts, model.policy[log.starts]).mean(0), gamma=GAMMA)
    model.use_empirical(log)
    assert value.item() == pytest.approx(model.state_values()[log.starts].mean(), abs=1e-8)


def sampled_log(model, rows, rng):
    """Independent transitions from uniformly drawn pairs, with start states in proportion."""
    picks = rng.choice(len(model.p), rows, p=model.p / model.p.sum())
    columns = (column[picks] for column in (model.s, model.a, model.r, model.following, model.done))
    starts = rng.choice(model.shape[0], rows // 20, p=model.start)
    return torch_ope.Transitions(*columns, np.zeros(rows, bool), start_observations=starts)


# CliffWalking is deterministic from a fixed start, so only its slippery form has any sampling error.
@pytest.mark.parametrize("task", ["FrozenLake-v1", "CliffWalkingSlippery-v1"])
def test_error_falls_as_root_n_and_intervals_cover(task):
    model, rng = Model(task), np.random.default_rng(0)
    truth, sizes, errors, covered = model.start @ model.state_values(), [4000, 16_000, 64_000], [], []
    for rows in sizes:
        logs = (sampled_log(model, rows, rng) for _ in range(40))
        results = [
            torch_ope.evaluate(log, Table(model.policy), features="onehot", stochastic=True, gamma=GAMMA)[0]
            for log in logs
        ]
        errors.append(np.sqrt(np.mean([(result.value - truth) ** 2 for result in results])))
        covered += [result.interval[0] <= truth <= result.interval[1] for result in results]
        assert all(abs(result.bound.center - truth) <= result.bound.tight for result in results)
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.12)
    assert 0.88 <= np.mean(covered) < 1


def test_error_falls_as_root_n_on_taxi():
    # Taxi's steps are deterministic and its starts random, so V̂ is exact and the error is that of ν₀.
    model, rng = Model(TAXI), np.random.default_rng(0)
    values, pairs = model.state_values(), np.prod(model.shape)
    expected = (torch.eye(model.shape[0]).double()[:, :, None] * torch.tensor(model.policy)[:, None]).flatten(
        1
    )
    phi = torch.eye(pairs).double()[model.s * model.shape[1] + model.a].to_sparse()
    next_phi = expected[model.following] * torch.tensor(~model.done)[:, None]
    fit = torch_ope.RidgeEmbedding(0.0)(phi, next_phi, torch.tensor(model.r))
    sizes = np.array([100, 1600, 25_600])
    starts = torch.tensor(np.concatenate([rng.multinomial(n, model.start, 200) / n for n in sizes]))
    errors = (fit.value(starts @ expected, gamma=GAMMA).numpy() - model.start @ values).reshape(3, -1)
    assert np.polyfit(np.log(sizes), np.log(np.sqrt((errors**2).mean(1))), 1)[0] == pytest.approx(
        -0.5, abs=0.05
    )


def test_users_one_hot_network_agrees_with_the_built_in_one():
    model = Model("FrozenLake-v1")
    log = torch_ope.collect("FrozenLake-v1", Table(model.policy), 20_000, stochastic=True)
    maps = "onehot", lambda s: one_hot(s, 16), lambda s, a: one_hot(4 * s + a, 64)
    results = [torch_ope.evaluate(log, Table(model.policy), features=f, stochastic=True)[0] for f in maps]
    assert [result.value for result in results] == pytest.approx([results[0].value] * 3, rel=2e-3)


@pytest.mark.parametrize("features", ["onehot", lambda s: one_hot(s, 16), lambda s, a: one_hot(s, 16)])
def test_a_policy_that_needs_an_unlogged_action_is_unsupported(features):
    never_up = Table(np.tile([1 / 3, 1 / 3, 1 / 3, 0], (16, 1)))
    log = torch_ope.collect("FrozenLake-v1", never_up, 20_000, stochastic=True)
    policies = [never_up, Table(np.full((16, 4), 0.25))]
    logged, uniform = torch_ope.evaluate(log, policies, features=features, stochastic=True)
    assert logged.trust == "ok" and logged.value > 0
    assert (uniform.trust, uniform.value, uniform.interval, uniform.bound) == (
        "unsupported",
        None,
        None,
        None,
    )
    assert "never shows" in uniform.reasons[0]
