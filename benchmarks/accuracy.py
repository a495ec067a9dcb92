"""Error, rank correlation, regret and time on the suite. Logs and true values are built once and cached."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from metrics import score
from suite import TASKS, Task

import torch_ope
from torch_ope.linear.horizon import Horizon

COLUMNS = ("error", "spearman", "regret", "covered", "weak", "unsupported", "seconds")


def measure(task: Task, seed: int, arguments: argparse.Namespace) -> list[float]:
    policies = task.policies(arguments.zoo)
    torch_ope.load_policies(policies)  # A missing agent is reported here, and imports stay out of the time.
    span = Horizon.of(task.environment.time_limit, None) if arguments.episode else Horizon.of(None, 0.99)
    log = task.log(arguments.zoo, arguments.cache, seed)
    truths = [truth.value for truth in task.truths(arguments.zoo, arguments.cache, span)]

    began = time.perf_counter()
    results = torch_ope.evaluate(
        log,
        policies,
        features=arguments.features,
        gamma=span.gamma,
        horizon=span.steps,
        seed=seed,
        device=arguments.device,
    )
    row = {"seconds": time.perf_counter() - began} | score([policy.value for policy in results], truths)
    intervals = zip((policy.interval for policy in results), truths, strict=True)
    row["covered"] = sum(ends is not None and ends[0] <= truth <= ends[1] for ends, truth in intervals) / len(
        truths
    )
    for trust in ("weak", "unsupported"):
        row[trust] = sum(policy.trust == trust for policy in results) / len(results)
    return [row[column] for column in COLUMNS]


def show(name: str, row: np.ndarray) -> None:
    print(f"{name:<12}", *(f"{value:>11.3f}" for value in row), flush=True)


def main() -> None:
    names = [task.name for task in TASKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, required=True, help="a clone of DLR-RM/rl-trained-agents")
    parser.add_argument("--features", default="agent")
    parser.add_argument("--episode", action="store_true", help="the episode return, in place of gamma 0.99")
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0], help="one log a seed; scores are averaged"
    )
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "torch_ope")
    parser.add_argument("--device")
    arguments = parser.parse_args()

    print(f"{'task':<12}", *(f"{column:>11}" for column in COLUMNS))
    scores = []
    for task in TASKS:
        if task.name in arguments.tasks:
            scores.append([measure(task, seed, arguments) for seed in arguments.seeds])
            show(task.name, np.mean(scores[-1], 0))
    show("mean", np.mean(scores, (0, 1)))
    if len(arguments.seeds) > 1:
        print("error for each seed:", *(f"{error:.3f}" for error in np.mean(scores, 0)[:, 0]))


if __name__ == "__main__":
    try:
        main()
    except torch_ope.InputError as error:
        sys.exit(f"error: {error}")
