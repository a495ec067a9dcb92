"""The public functions show their options, and share them with the command line."""

import inspect

import pytest

import torch_ope
from torch_ope.cli.arguments import build_parser


@pytest.mark.parametrize(
    ("name", "positional"),
    [
        ("evaluate", "data policies"),
        ("train", "data policies"),
        ("compare", "data policies features"),
        ("collect", "env policies steps"),
        ("inspect", "paths"),
        ("load_log", "path time_limit"),
        ("load_policies", "policies device"),
        ("watch", "data folder"),
        ("Monitor", "data writer"),
        ("EstimateCallback", "data every"),
    ],
)
def test_a_signature_names_and_types_each_option(name, positional):
    parameters = inspect.signature(getattr(torch_ope, name)).parameters
    assert [p.name for p in parameters.values() if p.kind is not p.KEYWORD_ONLY] == positional.split()
    assert all(p.annotation is not p.empty and p.kind is not p.VAR_KEYWORD for p in parameters.values())
    assert len(parameters) > 5


@pytest.mark.parametrize("command", ["train", "evaluate", "compare"])
def test_each_flag_is_a_documented_keyword_with_the_same_default(command):
    function = getattr(torch_ope, command)
    flags = build_parser().parse_args([command, "--data=a", "--policies=b", "--out=c"])[command].as_dict()
    parameters = inspect.signature(function).parameters
    for name in flags.keys() - {"config", "data", "policies", "out", "watch", "idle"}:
        assert (flags[name] or None) == (parameters[name].default or None)
        assert f"\n    {name}: " in function.__doc__


def test_a_misspelt_option_is_refused_before_the_log_is_read():
    with pytest.raises(TypeError, match="gama"):
        torch_ope.evaluate("nowhere.npz", "nothing.zip", gama=0.9)
