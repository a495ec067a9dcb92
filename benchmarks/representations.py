"""Which representations win like for like, how well `compare` picks, and what predicts the error."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from accuracy import GROUPS, TASKS
from metrics import errors, show
from scipy.stats import spearmanr
from tasks import BaseTask, Places, begin, parser_for, remembered
from trials import keyed

import torch_ope
from torch_ope.comparison.recommendation import CRITERIA, mean_ranks
from torch_ope.comparison.results import MEASURES, Row
from torch_ope.tuning import EFFORTS, Tuning

TRAINED = ("learned", "learned:bellman", "learned:bcrl")
FEATURES = (*TRAINED, "agent", "actor", "untrained", "observations", "fourier", "polynomial", "tiles")


class Study(NamedTuple):
    """One log's `rows` for each candidate, their `errors` [candidates, policies], and the possible range."""

    rows: list[list[Row]]
    errors: np.ndarray
    span: float

    def regret(self, measures: tuple[str, ...]) -> float:
        """The error of the pick by these `measures`, minus the least."""
        each = self.errors.mean(1)
        return each[np.argmin(mean_ranks(self.rows, measures))] - each.min()

    def correlations(self, measure: str) -> list[float]:
        """With the error: over the candidates that value a policy, for each policy."""
        table = np.array(
            [[row[measure] if row["value"] is not None else None for row in own] for own in self.rows], float
        )
        return [
            spearmanr(x, y, nan_policy="omit").statistic for x, y in zip(table.T, self.errors.T, strict=True)
        ]


def study(task: BaseTask, places: Places, seed: int, features: list[str], effort: Tuning) -> Study:
    truths = task.truths(places, task.discounted)

    def run() -> tuple[list[Row], float]:
        given = task.log(places, seed), task.policies(places), features
        found = torch_ope.compare(
            *given, truths=truths, seed=seed, gamma=task.discounted.gamma, effort=effort
        )
        return found.rows, float(np.ptp(found.log.value_range))

    tidy, span = remembered(keyed(task, places, (features, seed, effort), ".json"), run)
    ways = product(features, (True, False))
    rows = [[row for row in tidy if (row["features"], row["imagine"]) == way] for way in ways]
    return Study(rows, np.array([errors([row["value"] for row in own], truths) for own in rows]), span)


def main() -> None:
    parser = parser_for(__doc__, list(TASKS.values()))
    parser.add_argument("--group", choices=GROUPS, default="suite")
    parser.add_argument("--features", nargs="+", default=list(FEATURES))
    parser.add_argument("--effort", choices=EFFORTS, default="default")
    parser.add_argument("--imagined-rows", type=int, help="in place of the effort's")
    arguments = parser.parse_args()
    places, seeds, effort = begin(arguments), arguments.seeds, EFFORTS[arguments.effort]
    effort = replace(effort, imagined_rows=arguments.imagined_rows or effort.imagined_rows)
    tasks = [TASKS[name] for name in arguments.tasks] if arguments.tasks else GROUPS[arguments.group]
    studies = [study(task, places, seed, arguments.features, effort) for task, seed in product(tasks, seeds)]

    by_task = np.reshape([each.errors.mean(1) for each in studies], (len(tasks), len(seeds), -1)).mean(1)
    show("error", [*(task.name for task in tasks), "mean", "bound/range"])
    for place, (name, way) in enumerate(product(arguments.features, (", imagined", ""))):
        bounds = [2 * (row["bound_tight"] or np.inf) / s.span for s in studies for row in s.rows[place]]
        show(name + way, [*by_task[:, place], by_task[:, place].mean(), float(np.median(bounds))])

    show("pick's error - least", ["mean"])
    for name, measures in ({"recommended": CRITERIA} | {voter: (voter,) for voter in CRITERIA}).items():
        show(name, [float(np.mean([each.regret(measures) for each in studies]))])

    show("against the error", ["spearman"])
    for measure in (name for name in MEASURES if name not in ("error", "seconds")):
        show(measure, [float(np.nanmean([x for each in studies for x in each.correlations(measure)]))])


if __name__ == "__main__":
    main()
