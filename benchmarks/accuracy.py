"""Error, ranking, intervals, verdicts and time, on the suite or on another group of tasks."""

from typing import Any

import numpy as np
from metrics import score, show, trustworthiness
from narrow import DOPE, QUICK
from stress import NARROW, RANDOM, SMALL
from suite import SUITE
from tasks import BaseTask, Places, begin, parser_for
from trials import trial
from untuned import UNTUNED

from torch_ope.linear.horizon import Horizon
from torch_ope.tuning import EFFORTS

GROUPS: dict[str, tuple[BaseTask, ...]] = {"suite": SUITE, "dope": DOPE, "quick": QUICK, "narrow": NARROW}
GROUPS |= {"untuned": UNTUNED, "small": SMALL, "random": RANDOM}
TASKS = {task.name: task for group in GROUPS.values() for task in group}
MEANS = ("error", "spearman", "regret", "pick regret", "seconds")
POOLED = ("covered", "half-width", "paired", "ok", "unsupported", "wrongly ok")


def measure(task: BaseTask, places: Places, seed: int, episode: bool, **options: Any) -> dict[str, Any]:
    span = Horizon.of(task.environment.time_limit, None) if episode else task.discounted
    truths, found = task.truths(places, span), trial(task, places, seed, span, **options)
    found["stderr"] = [truth["stderr"] for truth in task.rolled_out(places, span)]
    picked = min(truths) if found["pick"] is None else truths[found["pick"]]
    found |= {"truth": truths, "pick regret": (max(truths) - picked) / np.ptp(truths)}
    return found | score(found["value"], truths)


def summary(trials: list[dict[str, Any]]) -> list[float]:
    pooled = trustworthiness(trials)
    return [
        *(float(np.mean([each[name] for each in trials])) for name in MEANS),
        *map(pooled.__getitem__, POOLED),
    ]


def main() -> None:
    parser = parser_for(__doc__, list(TASKS.values()))
    parser.add_argument("--group", choices=GROUPS, default="suite")
    parser.add_argument(
        "--episode", action="store_true", help="the episode return, in place of the discounted one"
    )
    parser.add_argument("--features")
    parser.add_argument("--effort", choices=EFFORTS, default="default")
    parser.add_argument("--imagine", action="store_true", help="imagined rows for other features too")
    parser.add_argument("--terminates", action="store_true", help="give each task's own rule for ending")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    places = begin(arguments)
    options = {
        key: value
        for key in ("features", "effort", "imagine", "device")
        if (value := getattr(arguments, key))
    }

    show("task", MEANS + POOLED)
    table = []
    for name in arguments.tasks or [task.name for task in GROUPS[arguments.group]]:
        own = options | ({"terminates": TASKS[name].bounds} if arguments.terminates else {})
        table.append([measure(TASKS[name], places, s, arguments.episode, **own) for s in arguments.seeds])
        show(name, summary(table[-1]))
    show("all", summary([each for row in table for each in row]))
    if len(arguments.seeds) > 1:
        for seed, column in zip(arguments.seeds, zip(*table, strict=True), strict=True):
            show(f"seed {seed}", summary(list(column)))


if __name__ == "__main__":
    main()
