"""The parser. Flags and YAML keys have the same names."""

import argparse
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, get_args

import yaml
from jsonargparse import ArgumentParser, get_loader

from torch_ope import __version__
from torch_ope.options.jobs import (
    CollectOptions,
    CommonOptions,
    EvaluateOptions,
    OutputOptions,
    SweepOptions,
    TrainOptions,
    WatchOptions,
)
from torch_ope.options.logs import LogOptions
from torch_ope.options.signatures import explanations
from torch_ope.options.validation import Options

DEMO_OUT = "out/demo"
_FEATURES = (
    "learned, agent, actor, untrained, observations, fourier, polynomial, tiles, onehot, states, "
    "module:factory or a saved network; also as in agent:LAYER@PATH, learned:bcrl, agent+fourier:64 and "
    "pca:16:agent."
)
# Options that take objects from Python: what their flags take instead, and those that have no flag.
_FLAG_TYPES: dict[str, Any] = {"starts": str | None, "effort": str, "terminates": dict[Any, Any] | None}
_FLAG_TYPES |= {"objective": str, "encoder": str | None}
_PYTHON_ONLY = ("estimator",)


class _Entries(argparse.Action):
    """Words are paths, except for mappings in braces. A config file's value is passed on as it stands."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            entries = [get_loader("yaml")(word) if word.startswith("{") else word for word in values]
        except yaml.YAMLError as error:
            raise argparse.ArgumentError(self, f"an entry in braces must be YAML: {error}") from error
        setattr(namespace, self.dest, entries)


def _command(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description, exit_on_error=False)
    parser.add_argument("--config", action="config", help="A YAML file of these options; later flags win.")
    return parser


def _add_options(
    parser: ArgumentParser, kind: type[Options], *, skip: Iterable[str] = (), only: str = ""
) -> None:
    """A flag for each field of `kind`, with its type, default and explanation."""
    explained = explanations(kind)
    for field in fields(kind):
        if field.name in (*skip, *_PYTHON_ONLY) or (only and field.name not in only.split()):
            continue
        form: dict[str, Any] = {"type": _FLAG_TYPES.get(field.name, field.type), "default": field.default}
        if field.default is False:
            form |= {"nargs": "?", "const": True}
        elif field.default == ():
            form = {"type": get_args(field.type)[0], "nargs": "+"}
        parser.add_argument(f"--{field.name}", help=explained[field.name].replace("%", "%%"), **form)


def _add_policies(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--policies",
        action=_Entries,
        nargs="+",
        required=required,
        metavar="PATH",
        help="Checkpoints, or folders of them. An entry may be '{path: ..., name: ..., epsilon: ...}'.",
    )


def _offline_command(
    description: str, options: type[TrainOptions], needs_policies: bool = True
) -> ArgumentParser:
    parser = _command(description)
    parser.add_argument(
        "--data",
        action=_Entries,
        nargs="+",
        required=True,
        metavar="LOG",
        help="The log, in one or more parts: Minari, D4RL, d3rlpy, a replay buffer, NumPy, CSV or Parquet.",
    )
    _add_policies(parser, needs_policies)
    _add_options(parser, options)
    return parser


def _evaluate_command() -> ArgumentParser:
    parser = _offline_command(
        "Estimate what each policy would earn, from a log alone.", EvaluateOptions, False
    )
    parser.add_argument(
        "--features", type=str, default="auto", help=f"{_FEATURES} auto is learned, or onehot for a table."
    )
    parser.add_argument(
        "--out", type=str, help="A folder for report.html, results.json, a plot and TensorBoard events."
    )
    parser.add_argument(
        "--watch",
        type=str,
        metavar="DIR",
        help="In place of --policies: score each checkpoint as it appears.",
    )
    _add_options(parser, WatchOptions)
    return parser


def _compare_command() -> ArgumentParser:
    parser = _offline_command(
        "Try many representations, and recommend one from the log alone.", EvaluateOptions
    )
    explanation = f"{_FEATURES} By default, one of each usual kind."
    parser.add_argument("--features", type=str, nargs="+", help=explanation)
    _add_options(parser, SweepOptions)
    parser.add_argument(
        "--truths",
        type=dict[str, float] | list[float] | str | None,
        help="True values by the policy's name, a YAML or JSON file of them, or results with rollouts.",
    )
    parser.add_argument("--out", type=str, help="A folder for the reports. The same command resumes there.")
    return parser


def build_parser() -> ArgumentParser:
    train = _offline_command("Train one feature network for all the policies, to reuse.", TrainOptions)
    train.add_argument(
        "--out", type=str, required=True, help="A folder for the network. The same command resumes there."
    )

    collect = _command("Record a log from a Gymnasium environment, an equal share from each policy.")
    collect.add_argument("--env", type=str, required=True, help="A Gymnasium id.")
    _add_policies(collect)
    collect.add_argument("--steps", type=int, required=True, help="The number of transitions.")
    collect.add_argument(
        "--out", type=str, required=True, help="An .npz or .hdf5 file, or with no suffix a Minari dataset."
    )
    _add_options(collect, CollectOptions)

    demo = _command("Evaluate a small training run that ships with the package, beside its true values.")
    demo.add_argument("--out", type=str, default=DEMO_OUT, help="A folder for the log and the results.")
    _add_options(demo, CommonOptions, only="seed device")

    check = _command("Exit with 0 if an evaluation shows that a candidate beats a baseline, and otherwise 1.")
    check.add_argument("--results", type=str, required=True, help="An evaluation's folder or results.json.")
    check.add_argument(
        "--baseline", type=str | float, required=True, help="A policy's name, or a known value."
    )
    check.add_argument("--candidate", type=str, help="A policy's name. By default the last one given.")
    check.add_argument(
        "--margin", type=float, default=0.0, help="The lead that it needs. Below 0, the loss that is allowed."
    )
    _add_options(check, CommonOptions, only="seed device")

    inspect = _command("Summarise logs and checkpoints, and say what was inferred in reading them.")
    inspect.add_argument(
        "paths", action=_Entries, nargs="+", metavar="PATH", help="Logs, checkpoints or runs."
    )
    inspect.add_argument(
        "--states", type=str, help="Write the log's distinct states to this .npz or .hdf5 file."
    )
    _add_options(inspect, LogOptions, skip=["actions"])
    _add_options(inspect, CommonOptions, skip=["stochastic", "epsilon", "action_noise"])

    parser = ArgumentParser(
        prog="torch-ope",
        description="Estimate what each RL checkpoint would earn, from logged transitions alone.",
        version=__version__,
        exit_on_error=False,
    )
    commands = parser.add_subcommands(dest="command")
    named = {"demo": demo, "inspect": inspect, "collect": collect}
    named |= {"train": train, "evaluate": _evaluate_command(), "compare": _compare_command(), "check": check}
    for name, command in named.items():
        if command is not check:
            _add_options(command, OutputOptions, only="overwrite")
        commands.add_subcommand(name, command, help=command.description)
    return parser
