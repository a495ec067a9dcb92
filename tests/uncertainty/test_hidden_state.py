"""A state that is not Markov lowers the verdict, and incomplete features alone do not."""

import numpy as np
import pytest
import torch

import torch_ope


def evaluated(seen, actions, rewards, **options):
    """From [episodes, steps] arrays, with one more step in `seen`."""
    cut = np.arange(actions.size) % actions.shape[1] == actions.shape[1] - 1
    now, following = (x.reshape(actions.size, *seen.shape[2:]) for x in (seen[:, :-1], seen[:, 1:]))
    log = torch_ope.Transitions(now, actions.ravel(), rewards.ravel(), following, cut & False, cut)
    return torch_ope.evaluate(log, lambda s: torch.ones(len(s), dtype=torch.long), gamma=0.9, **options)[0]


@pytest.mark.parametrize("merged", [1, 2])
def test_states_that_are_seen_as_one(merged):
    rng = np.random.default_rng(1)
    actions, states = rng.integers(2, size=(80, 60)), np.zeros((80, 61), int)
    for t in range(60):
        states[:, t + 1] = (states[:, t] + 2 * actions[:, t] - 1).clip(0, 7)
    result = evaluated(states // merged, actions, states[:, :-1] + rng.normal(0, 0.3, actions.shape))
    assert ("not the whole state" in "".join(result.reasons)) == (merged > 1) == (result.trust != "ok")


@pytest.mark.parametrize("lasting", [0.0, 1.0])
def test_a_lasting_trait_that_is_not_observed(lasting):
    rng = np.random.default_rng(0)
    seen, actions = rng.normal(size=(1000, 11, 2)), rng.integers(2, size=(1000, 10))
    rewards = lasting * rng.normal(size=(1000, 1)) + rng.normal(size=actions.shape) + seen[:, :-1, 0]
    result = evaluated(seen, actions, rewards, features="observations")
    assert ("not the whole state" in "".join(result.reasons)) == bool(lasting)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_features_that_miss_a_slow_state_raise_no_alarm(noise):
    rng = np.random.default_rng(0)
    seen, actions = rng.normal(0, 0.1, (300, 41, 2)).cumsum(1), rng.integers(2, size=(300, 40))
    rewards = np.cos(5 * seen[:, :-1, 0]) + rng.normal(0, noise, actions.shape)
    assert evaluated(seen, actions, rewards, features="observations").diagnostics.history_share < 0.01
