"""Functions of data frames and arrays, scikit-learn models and columns give the value of the same rule."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import torch_ope
from torch_ope import InputError

OPTIONS = {"horizon": 1, "columns": {"observations": ["plan", "region"], "actions": "offer"}}


def rule(customers):
    return np.where(customers.plan == "basic", "voucher", "call")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    choices = {"plan": ["basic", "plus"], "region": ["north", "south"], "offer": ["voucher", "call", "none"]}
    table = pd.DataFrame({name: rng.choice(values, 1200) for name, values in choices.items()})
    return table.assign(
        advice=rule(table), reward=(table.offer == rule(table)) + 2.0 * (table.offer == "none")
    )


def value(table, policy, **options):
    return torch_ope.evaluate(table, policy, **OPTIONS | options)[0].value


def test_each_form_of_one_rule_has_its_value(table):
    encoder = make_column_transformer((OneHotEncoder(), ["plan"]))
    model = make_pipeline(encoder, DecisionTreeClassifier()).fit(table[["region", "plan"]], table.advice)
    forms = [
        {"policy": rule, "inputs": "frame"},
        {"policy": lambda rows: np.where(rows[:, 0] == "basic", "voucher", "call"), "inputs": "numpy"},
        {"column": "advice"},
        {"policy": model, "stochastic": True},
        model,
    ]
    results = torch_ope.evaluate(table, forms, **OPTIONS)
    assert [policy.value for policy in results] == pytest.approx([1] * 5, abs=1e-5)
    assert results[0].name == "rule" and value(table, model) == pytest.approx(1)


def test_probabilities_are_followed_by_name_or_in_sorted_order(table):
    def named(customers):
        return pd.DataFrame({"none": 0.75, "call": 0.25}, index=customers.index)

    def bare(customers):
        return np.tile([0.25, 0.75, 0], (len(customers), 1))

    results = torch_ope.evaluate(table, [{"policy": f, "inputs": "frame"} for f in (named, bare)], **OPTIONS)
    assert [p.value for p in results] == pytest.approx([1.5 + (table.plan == "plus").mean() / 4] * 2)
    assert not results[0].reasons and "call, none, voucher" in results[1].reasons[0]


@pytest.mark.parametrize("least", [-1, 1])
def test_probabilities_of_numbered_actions(table, least):
    numbered = table.assign(offer=table.offer.map({"none": least, "call": least + 1, "voucher": least + 2}))

    def named(customers):
        return pd.DataFrame({least + 1: 0.25, least: 0.75}, index=customers.index)

    wanted = 1.5 + (table.plan == "plus").mean() / 4
    assert value(numbered, {"policy": named, "inputs": "frame"}) == pytest.approx(wanted)
    with pytest.raises(InputError, match="2 probabilities"):
        value(numbered, {"policy": lambda rows: named(rows).to_numpy(), "inputs": "frame"})


def test_a_column_is_followed_through_an_episode():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(300, 3))
    states = np.column_stack([np.zeros(300, int), 1 + actions[:, 0], 3 + actions[:, 1]]).ravel()
    table = pd.DataFrame({"obs": states, "action": actions.ravel(), "episode": np.arange(900) // 3})
    table = table.assign(reward=states * 1.0, advice=states % 2)
    assert torch_ope.evaluate(table, {"column": "advice"}, horizon=3, time_limit=0)[0].value == pytest.approx(
        5
    )


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"policy": lambda rows: ["gift"] * len(rows), "inputs": "frame"}, "gift.*never takes"),
        ({"policy": lambda rows: np.ones((len(rows), 3)), "inputs": "frame"}, "do not sum to 1"),
        ({"policy": lambda rows: np.ones((len(rows), 2)) / 2, "inputs": "frame"}, "2 probabilities"),
        ({"policy": lambda rows: rows["age"], "inputs": "frame"}, "age"),
        ({"policy": rule, "inputs": "pandas"}, "frame"),
        ({"column": "plan"}, "'plan'.*row"),
        ({"column": "offer"}, "same observation"),
        ({"column": "nothing"}, "no column"),
    ],
)
def test_mistakes_are_named(table, policy, message):
    with pytest.raises(InputError, match=message):
        value(table, policy)
