"""The parser. Flags and YAML keys have the same names."""

import argparse
from typing import Any

import yaml
from jsonargparse import ArgumentParser, get_loader

from torch_ope import __version__
from torch_ope.options.jobs import CommonOptions, EvaluateOptions, TrainOptions
from torch_ope.options.logs import LogOptions

DEMO_OUT = "out/demo"
_FEATURES = (
    "learned, agent, actor, untrained, observations, fourier, polynomial, tiles, onehot, module:factory or a "
    "saved network; also as in agent:LAYER@PATH, learned:bcrl, agent+fourier:64 and pca:16:agent."
)
_SWITCHES = ("stochastic", "allow_code")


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


def _add_policies(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--policies",
        action=_Entries,
        nargs="+",
        required=required,
        metavar="PATH",
        help="Checkpoints, or folders of them. An entry may be '{path: ..., name: ..., epsilon: ...}'.",
    )
    _add_switch(
        parser, "--stochastic", "Sample from each policy, instead of taking its deterministic action."
    )
    _add_allow_code(parser)


def _add_allow_code(parser: ArgumentParser) -> None:
    _add_switch(
        parser, "--allow_code", "Load checkpoints in formats that can run code. Only for trusted files."
    )


def _add_log_options(parser: ArgumentParser, options: type[LogOptions], *skip: str) -> None:
    parser.add_class_arguments(options, as_group=False, skip={"starts", *skip})
    parser.add_argument(
        "--starts", type=str, help='A file of the states to value from, or "env" to draw them.'
    )


def _add_switch(parser: ArgumentParser, flag: str, explanation: str) -> None:
    """A boolean that the bare flag turns on."""
    parser.add_argument(flag, type=bool, nargs="?", const=True, default=False, help=explanation)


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
    _add_log_options(parser, options, *_SWITCHES, "finetune")
    _add_switch(
        parser, "--finetune", "Train a copy of the agent's encoder too, instead of keeping it frozen."
    )
    return parser


def _evaluate_command() -> ArgumentParser:
    parser = _offline_command(
        "Estimate what each policy would earn, from a log alone.", EvaluateOptions, False
    )
    parser.add_argument(
        "--features", type=str, default="auto", help=f"{_FEATURES} auto is learned, or onehot for a table."
    )
    parser.add_argument("--out", type=str, help="A folder for results.json, a plot and TensorBoard events.")
    parser.add_argument(
        "--watch",
        type=str,
        metavar="DIR",
        help="In place of --policies: score each checkpoint as it appears.",
    )
    parser.add_argument("--idle", type=float | None, help="End the watch after this many seconds with none.")
    return parser


def _compare_command() -> ArgumentParser:
    parser = _offline_command(
        "Try many representations, and recommend one from the log alone.", EvaluateOptions
    )
    lists = {
        "features": f"{_FEATURES} By default, one of each usual kind.",
        "dims": "Numbers of features to try. A map with no size of its own is cut by PCA.",
        "ridges": "Ridges to try, each as a share of the features' mean variance.",
        "sizes": "Numbers of transitions to try, drawn from the log by the episode.",
        "seeds": "Seeds to try, for the training, the random features and those draws.",
    }
    for name, explanation in lists.items():
        kind = {"features": str, "ridges": float}.get(name, int)
        parser.add_argument(f"--{name}", type=kind, nargs="+", help=explanation)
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
    collect.add_argument(
        "--num_envs", type=int | None, help="Run Gymnasium's vector environment of this many."
    )
    collect.add_class_arguments(CommonOptions, as_group=False, skip=set(_SWITCHES))

    demo = _command("Evaluate a small training run that ships with the package, beside its true values.")
    demo.add_argument("--out", type=str, default=DEMO_OUT, help="A folder for the log and the results.")
    demo.add_class_arguments(CommonOptions, as_group=False, skip=set(CommonOptions().policy_defaults))

    check = _command("Exit with 0 if an evaluation shows that a candidate beats a baseline, and otherwise 1.")
    check.add_argument("--results", type=str, required=True, help="An evaluation's folder or results.json.")
    check.add_argument(
        "--baseline", type=str | float, required=True, help="A policy's name, or a known value."
    )
    check.add_argument("--candidate", type=str, help="A policy's name. By default the last one given.")
    check.add_argument(
        "--margin", type=float, default=0.0, help="The lead that it needs. Below 0, the loss that is allowed."
    )
    check.add_class_arguments(CommonOptions, as_group=False, skip=set(CommonOptions().policy_defaults))

    inspect = _command("Summarise logs and checkpoints, and say what was inferred in reading them.")
    inspect.add_argument(
        "paths", action=_Entries, nargs="+", metavar="PATH", help="Logs, checkpoints or runs."
    )
    inspect.add_argument(
        "--states", type=str, help="Write the log's distinct states to this .npz or .hdf5 file."
    )
    _add_log_options(inspect, LogOptions, "actions")
    _add_allow_code(inspect)
    inspect.add_class_arguments(CommonOptions, as_group=False, skip={*_SWITCHES, "epsilon", "action_noise"})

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
            _add_switch(command, "--overwrite", "Replace an existing log, or another program's files.")
        commands.add_subcommand(name, command, help=command.description)
    return parser
