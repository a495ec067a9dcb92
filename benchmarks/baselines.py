"""Error and time beside three other estimators, on the same logs, with a plot of one against the other."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accuracy import GROUPS, TASKS
from matplotlib.figure import Figure
from metrics import errors, show
from peers.d3rlpy_fqe import d3rlpy_fqe
from peers.dynamics_model import model_rollouts
from peers.tuned_fqe import tuned_fqe
from tasks import BaseTask, Places, begin, parser_for, remembered
from trials import trial

import torch_ope
from torch_ope import Transitions
from torch_ope.policies.target import Target
from torch_ope.tuning import EFFORTS

Peer = Callable[[Transitions, list[Target], float], dict[str, Any]]
Row = tuple[np.ndarray, float]
"""Each policy's error, NaN where it was not estimated, and the seconds that all the policies would take."""

# The slow peers value each task's first and fifth policy, or its fifth alone, which are deterministic.
_SUBSETS = {"tuned-fqe": (0, 4), "d3rlpy": (4,)}


def _timed(estimate: Callable[[Transitions, list[Target], float], list[float]]) -> Peer:
    def peer(log: Transitions, targets: list[Target], gamma: float) -> dict[str, Any]:
        began = time.perf_counter()
        return {"values": estimate(log, targets, gamma), "seconds": time.perf_counter() - began}

    return peer


def _d3rlpy(python: Path, log: Transitions, targets: list[Target], gamma: float) -> dict[str, Any]:
    value, seconds = d3rlpy_fqe(log, targets[0], gamma, python)
    return {"values": [value], "seconds": seconds}


def _peer_row(name: str, peer: Peer, task: BaseTask, places: Places, seed: int) -> Row:
    truths = task.truths(places, task.discounted)
    groups = [[index] for index in _SUBSETS[name]] if name in _SUBSETS else [list(range(len(truths)))]

    def run(group: list[int]) -> dict[str, Any]:
        targets = torch_ope.load_policies(task.policies(places))
        torch.manual_seed(seed)
        return peer(
            torch_ope.load_log(task.log(places, seed)),
            [targets[index] for index in group],
            task.discounted.gamma,
        )

    values, seconds = np.zeros(len(truths)), 0.0
    for group in groups:
        path = task.cached(places, f"{name}-{seed}-{'-'.join(map(str, group))}.json")
        found = remembered(path, partial(run, group))
        values[group], seconds = found["values"], seconds + found["seconds"]
    valued = np.isin(np.arange(len(truths)), groups)
    return np.where(valued, errors(values.tolist(), truths), np.nan), seconds / valued.mean()


def _our_row(effort: str, task: BaseTask, places: Places, seed: int) -> Row:
    found = trial(task, places, seed, task.discounted, effort=effort)
    return errors(found["value"], task.truths(places, task.discounted)), found["seconds"]


def _error(rows: list[Row], subset: tuple[int, ...] | None) -> float:
    return float(np.mean([(each if subset is None else each[list(subset)]).mean() for each, _ in rows]))


def _plot(points: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*(points[effort] for effort in EFFORTS), strict=True), "o-", label="torch_ope")
    others = (point for name, point in points.items() if name not in EFFORTS)
    axes.plot(*zip(*others, strict=True), "s", color="gray", label="baselines")
    for name, point in points.items():
        axes.annotate(name, point, xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Seconds for a task's policies", ylabel="Error, as a share of the spread")
    axes.margins(0.12)
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = parser_for(__doc__, list(TASKS.values()))
    parser.add_argument("--group", choices=GROUPS, default="suite")
    parser.add_argument("--d3rlpy", type=Path, help="a Python interpreter that has d3rlpy")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    arguments = parser.parse_args()
    places = begin(arguments)
    tasks = [TASKS[name] for name in arguments.tasks] if arguments.tasks else GROUPS[arguments.group]
    cases = list(product(tasks, [places], arguments.seeds))
    peers: dict[str, Peer] = {
        "tuned-fqe": _timed(lambda log, targets, gamma: [tuned_fqe(log, targets[0], gamma)]),
        "dynamics-model": _timed(model_rollouts),
    }
    if arguments.d3rlpy:
        peers["d3rlpy"] = partial(_d3rlpy, arguments.d3rlpy.absolute())
    rows = {effort: [_our_row(effort, *case) for case in cases] for effort in EFFORTS}
    rows |= {name: [_peer_row(name, peer, *case) for case in cases] for name, peer in peers.items()}

    show("error on the policies of", ["all", *_SUBSETS, "seconds"])
    points = {}
    for name, found in rows.items():
        seconds = float(np.mean([row[1] for row in found]))
        scores = [_error(found, subset) for subset in (None, *_SUBSETS.values())]
        show(name, [*scores, seconds])
        # The plot compares like with like: the policies that every estimator valued.
        points[name] = seconds, scores[-1]
    if arguments.plot:
        _plot(points, arguments.plot)


if __name__ == "__main__":
    main()
