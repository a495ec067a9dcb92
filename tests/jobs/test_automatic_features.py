"""What `features="auto"` picks for a task with discrete states."""

import numpy as np
import pytest
import torch

import torch_ope


def ring_log(cells, rows, hidden=()):
    """Action 1 moves on round a ring and earns 1; action 0 stays. The log lacks action 1 at `hidden`."""
    rng = np.random.default_rng(0)
    states, actions = rng.integers(cells, size=rows), rng.integers(2, size=rows)
    actions[np.isin(states, hidden)] = 0
    never = np.zeros(rows, bool)
    columns = states, actions, actions.astype(float), (states + actions) % cells, never, never
    return torch_ope.Transitions(*columns, start_observations=np.zeros(50, int))


def onwards(states):
    return torch.ones_like(states)


def test_a_table_serves_where_the_policy_keeps_to_logged_pairs():
    results = torch_ope.evaluate(ring_log(30, 3000, hidden=[20]), onwards, horizon=10)
    assert results.settings["features"] == "onehot" and results[0].value == pytest.approx(10, rel=1e-4)


def test_features_are_learned_where_the_policy_leaves_the_table(brief_training):
    results = torch_ope.evaluate(ring_log(30, 3000, hidden=[5]), onwards, horizon=10)
    assert results.settings["features"] == "learned"
