"""Which representations win on the suite, which rule picks well, and which diagnostics predict the error."""

from itertools import product
from typing import NamedTuple

import numpy as np
from metrics import errors, show
from scipy.stats import spearmanr
from suite import SUITE, Task
from tasks import DISCOUNTED, Places, begin, parser_for, remembered
from trials import keyed

import torch_ope
from torch_ope.comparison.recommendation import CRITERIA, mean_ranks
from torch_ope.comparison.results import MEASURES, Row

TRAINED = ("learned", "learned:bellman", "learned:bcrl")
OF_AGENTS = ("agent", "actor", "untrained", "pca:16:agent", "agent+fourier")
FEATURES = (*TRAINED, *OF_AGENTS, "observations", "fourier:32", "fourier", "polynomial", "tiles")


class Study(NamedTuple):
    """One log's `rows` for each of `FEATURES`, and their `errors` [features, policies]."""

    seed: int
    rows: list[list[Row]]
    errors: np.ndarray

    def excess(self, measures: tuple[str, ...], first: int) -> float:
        """The error of the pick among the features from `first` on, over the least of theirs."""
        each = self.errors[first:].mean(1)
        return each[np.argmin(mean_ranks(self.rows[first:], measures))] / each.min()

    def correlations(self, measure: str) -> list[float]:
        """With the error: over the features that value a policy, for each policy."""
        table = np.array(
            [[row[measure] if row["value"] is not None else None for row in own] for own in self.rows], float
        )
        return [
            spearmanr(x, y, nan_policy="omit").statistic for x, y in zip(table.T, self.errors.T, strict=True)
        ]


def study(task: Task, places: Places, seed: int) -> Study:
    truths = task.truths(places, DISCOUNTED)

    def run() -> list[Row]:
        log, policies = task.log(places, seed), task.policies(places)
        return torch_ope.compare(log, policies, FEATURES, truths=truths, seed=seed).rows

    tidy = remembered(keyed(task, places, (FEATURES, seed), ".json"), run)
    rows = [[row for row in tidy if row["features"] == name] for name in FEATURES]
    return Study(seed, rows, np.array([errors([row["value"] for row in own], truths) for own in rows]))


def main() -> None:
    arguments = parser_for(__doc__, list(SUITE)).parse_args()
    places, seeds = begin(arguments), arguments.seeds
    tasks = [task for task in SUITE if task.name in (arguments.tasks or [task.name])]
    studies = [study(task, places, seed) for task, seed in product(tasks, seeds)]

    table = np.array([each.errors.mean(1) for each in studies])
    by_task, wins = table.reshape(len(tasks), len(seeds), -1).mean(1), table.argmin(1)
    show("error", [*(task.name for task in tasks), "mean", "wins", "seconds"])
    for place, name in enumerate(FEATURES):
        seconds = np.mean([each.rows[place][0]["seconds"] for each in studies])
        show(name, [*by_task[:, place], table[:, place].mean(), str((wins == place).sum()), seconds])

    groups = list(product({"all": 0, "fixed": len(TRAINED)}.items(), seeds))
    show("pick's error / least", [f"{name}, {seed}" for (name, _), seed in groups])
    for name, measures in ({"recommended": CRITERIA} | {voter: (voter,) for voter in CRITERIA}).items():
        excess = (
            [s.excess(measures, first) for s in studies if s.seed == seed] for (_, first), seed in groups
        )
        show(name, map(np.mean, excess))

    show("against the error", ["spearman"])
    for measure in (name for name in MEASURES if name not in ("error", "seconds")):
        show(measure, [float(np.nanmean([x for each in studies for x in each.correlations(measure)]))])


if __name__ == "__main__":
    main()
