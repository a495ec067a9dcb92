"""The entry point of `torch-ope`."""

import io
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any

from jsonargparse import ArgumentError

import torch_ope
from torch_ope.cli.arguments import DEMO_OUT, build_parser
from torch_ope.errors import InputError, printable


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _wrote(what: str, out: str) -> None:
    _say(f"Wrote {what} to {out}. For TensorBoard, run: tensorboard --logdir {shlex.quote(out)}")


def _show(results: torch_ope.Results, out: str | None) -> None:
    torch_ope.print_results(results)
    if out is not None:
        _wrote("report.html, results.json and estimates.png", out)


def _watch(data: Any, folder: str, out: str | None, **arguments: Any) -> None:
    from torch_ope.report.terminal import print_point

    if out is None:
        raise InputError("--watch", "it has nowhere to keep its estimates", "Give --out")
    _say(f"Watching {folder}; Ctrl-C ends it. For the curves, run: tensorboard --logdir {shlex.quote(out)}")
    shown = set()
    for results in torch_ope.watch(data, folder, out=out, progress=True, **arguments):
        for policy in results:
            if (policy.name, policy.value) not in shown:
                shown.add((policy.name, policy.value))
                print_point(results, policy)
    _show(results, out)


def _evaluate(policies: Any, watch: str | None, idle: float | None, **arguments: Any) -> None:
    if (policies is None) == (watch is None):
        cause = "none were given" if watch is None else "--watch finds its own"
        raise InputError("--policies", cause, "Give either --policies or --watch")
    if watch is not None:
        return _watch(folder=watch, idle=idle, **arguments)
    if idle is not None:
        raise InputError("--idle", "it ends a watch", "Give --watch, or leave it out")
    with torch_ope.distributed(arguments["device"]):
        results = torch_ope.evaluate(policies=policies, progress=True, **arguments)
    _show(results, arguments["out"])


def _compare(**arguments: Any) -> None:
    torch_ope.print_comparison(torch_ope.compare(progress=True, **arguments))
    if arguments["out"] is not None:
        _wrote("comparison.csv, comparison.json and plots", arguments["out"])


def _train(**arguments: Any) -> None:
    with torch_ope.distributed(arguments["device"]):
        features = torch_ope.train(progress=True, **arguments)
    steps, out = features.training["steps_kept"]["features"], shlex.quote(arguments["out"])
    _say(f"Kept the network of step {steps:,}, which did best on held-out episodes.")
    _say(f"To use it, add to torch-ope evaluate: --features {out}")
    _say(f"For the losses and running estimates, run: tensorboard --logdir {out}")


def _collect(**arguments: Any) -> None:
    log = torch_ope.collect(progress=True, **arguments)
    _say(f"Wrote {len(log):,} transitions in {len(log.first_rows):,} episodes to {arguments['out']}")


def _inspect(paths: Any, **arguments: Any) -> None:
    for summary in torch_ope.inspect(paths, **arguments):
        _say(summary.source)
        for label, text in summary.lines:
            _say(f"  {label + ':':<16}{text}")


def _demo(out: str | None, **arguments: Any) -> None:
    from torch_ope.demo.job import run_demo

    out = out or DEMO_OUT
    _show(run_demo(out, **arguments), out)


def _check(results: str, baseline: str | float, candidate: str | None, margin: float | None, **_: Any) -> int:
    loaded = torch_ope.load_results(results)
    found = torch_ope.check(loaded, candidate, baseline=baseline, margin=margin or 0.0)
    torch_ope.print_check(loaded, found)
    return 0 if found else 1


_COMMANDS: dict[str, Callable[..., int | None]] = {
    "demo": _demo,
    "collect": _collect,
    "train": _train,
    "evaluate": _evaluate,
    "compare": _compare,
    "check": _check,
    "inspect": _inspect,
}


def _run(command: str, arguments: dict[str, Any]) -> int:
    """Under torchrun only the first rank speaks, and it alone runs a command that cannot be shared."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or os.environ.get("RANK", "0") == "0":
        return _COMMANDS[command](**arguments) or 0
    if command in ("train", "evaluate") and not arguments.get("watch"):
        with redirect_stdout(io.StringIO()):
            _COMMANDS[command](**arguments)
    return 0


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    try:
        return build_parser().parse_args(argv).as_dict()
    except UnicodeDecodeError as error:
        named = [word for before, word in pairwise(argv) if before == "--config" or "--config=" in word]
        raise InputError(
            ", ".join(named) or "--config", "it is not UTF-8 text", "Save it as UTF-8"
        ) from error


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0, 1 for a failed check, 2 for bad input, or 130 after an interrupt."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parsed = _parse(sys.argv[1:] if argv is None else argv)
        arguments = parsed[parsed["command"]]
        del arguments["config"]
        return _run(parsed["command"], arguments)
    except ArgumentError as error:
        lines = [*f"error: {error}".splitlines(), "Add --help to see the options."]
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return 2
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
