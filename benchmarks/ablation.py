"""The suite's error with one part of the default taken out or changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
from metrics import score, show
from suite import SUITE, Task
from tasks import DISCOUNTED, Places, begin, parser_for, remembered
from trials import keyed, network

import torch_ope
from torch_ope import LearnedFeatures
from torch_ope.tuning import EFFORTS


@dataclass(frozen=True)
class Variant:
    """Options for `train`, where the variant needs its own features; options for `evaluate`; and patches."""

    train: dict[str, Any] | None = None
    evaluate: dict[str, Any] = field(default_factory=dict)
    patches: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def patched(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in self.patches.items():
                stack.enter_context(mock.patch(f"torch_ope.{name}", value))
            yield


VARIANTS = {
    "default": Variant(),
    "fixed-ridge": Variant(evaluate={"ridge": 1e-2}),
    "no-traces": Variant(patches={"linear.traces._LONGEST": 1}),
    "no-occupancy-weights": Variant(patches={"rows.weighting._LARGEST_RATIO": 0.0}),
    "unweighted": Variant(evaluate={"reweight": False}),
    "no-dynamics-term": Variant({}, patches={"features.learning.objectives.Dynamics.weight": 0.0}),
    "one-step-td": Variant({}, patches={"features.learning.objectives.SEGMENT": 1}),
    "plain-adam": Variant({}, patches={"training.optimizer._WIDEST": 0}),
    "bellman": Variant({"objective": "bellman"}),
    "bcrl": Variant({"objective": "bcrl"}),
    "td+bellman": Variant({"objective": "td+bellman"}),
    "td+bcrl": Variant({"objective": "td+bcrl"}),
}


def _features(name: str, task: Task, places: Places, seed: int, effort: str) -> LearnedFeatures:
    """The variant's feature network, with the default's transition model unless the optimiser differs."""
    train = partial(torch_ope.train, task.log(places, seed), task.policies(places), seed=seed, effort=effort)
    default, variant = torch_ope.load_features(network(task, places, seed, effort, None)[0]), VARIANTS[name]
    if variant.train is None:
        return default
    with variant.patched():
        if name == "plain-adam":
            return train()
        with mock.patch.dict(EFFORTS, {effort: replace(EFFORTS[effort], model_rounds=1)}):
            own = train(**variant.train)
    model = {key: weight for key, weight in default.weights.items() if key.startswith("model.")}
    return replace(own, weights=own.weights | model)


def _errors(name: str, task: Task, places: Places, seed: int, effort: str) -> list[float]:
    """With imagined rows and without."""
    options: dict[str, Any] = VARIANTS[name].evaluate | {"seed": seed, "effort": effort}
    options["features"] = _features(name, task, places, seed, effort)
    evaluate = partial(torch_ope.evaluate, task.log(places, seed), task.policies(places), **options)
    with VARIANTS[name].patched():
        estimates = [[policy.value for policy in evaluate(imagine=imagine)] for imagine in (True, False)]
    return [score(values, task.truths(places, DISCOUNTED))["error"] for values in estimates]


def main() -> None:
    parser = parser_for(__doc__, list(SUITE))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--effort", choices=EFFORTS, default="default")
    arguments = parser.parse_args()
    places, effort = begin(arguments), arguments.effort
    tasks = [task for task in SUITE if task.name in (arguments.tasks or [task.name])]

    show("variant", ["error", "log alone"])
    for name in arguments.variants:
        errors = []
        for task, seed in product(tasks, arguments.seeds):
            path = keyed(task, places, (VARIANTS[name], seed, effort), ".json")
            errors.append(remembered(path, partial(_errors, name, task, places, seed, effort)))
        show(name, np.mean(errors, 0))


if __name__ == "__main__":
    main()
