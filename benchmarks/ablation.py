"""A group of tasks' figures with one part of the default changed, and what each verdict rule catches."""

import re
from dataclasses import replace
from itertools import product
from typing import Any

from accuracy import GROUPS, MEANS, POOLED, TASKS, measure, summary
from metrics import are_covered, show
from tasks import begin, parser_for

from torch_ope.tuning import EFFORTS
from torch_ope.uncertainty.verdict import RULES

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-disputed-error": {"disputed_error": 0.0},
    "no-shared-error": {"shared_error": 0.0},
    "no-allowance-for-noise": {"hidden_by_noise": 0.0},
    "no-allowance-for-density": {"sparse_power": 0.0},
    "no-off-log-error": {"off_log_error": 0.0},
    "no-alternative-fits": {"learned_sensitivity": 0.0},
    "no-margin": {"margin": 1e9},
    "no-disagreement-noise": {"disagreement_noise": 0.0},
    "whole-noise": {"noisy_error": 1e-9},
    "even-draws": {"prioritised": 0.0},
    "no-traces": {"trace_steps": 1},
    "no-occupancy-weights": {"largest_ratio": 0.0},
    "one-member": {"members": 1},
    "plain-adam": {"whiten": False},
}


def _show_rules(trials: list[dict[str, Any]]) -> None:
    """How many policies each rule flags, how many no other does, and how many of those miss the truth."""
    judged = [pair for each in trials for pair in zip(each["reasons"], are_covered(each), strict=True)]
    show("rule", ["flags", "alone", "missed"])
    for name, rule in RULES.items():
        words = max(re.split(r"\{[^}]*\}", rule.sentence), key=len)
        flagged = [(reasons, covered) for reasons, covered in judged if any(words in r for r in reasons)]
        alone = [covered for reasons, covered in flagged if len(reasons) == 1]
        show(name, map(str, (len(flagged), len(alone), alone.count(False))))


def main() -> None:
    parser = parser_for(__doc__, list(TASKS.values()))
    parser.add_argument("--group", choices=GROUPS, default="suite")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--effort", choices=EFFORTS, default="default")
    arguments = parser.parse_args()
    places, usual = begin(arguments), EFFORTS[arguments.effort]
    tasks = [TASKS[name] for name in arguments.tasks] if arguments.tasks else GROUPS[arguments.group]

    def trials(variant: str) -> list[dict[str, Any]]:
        effort = replace(usual, **VARIANTS[variant])
        return [
            measure(task, places, seed, False, effort=effort)
            for task, seed in product(tasks, arguments.seeds)
        ]

    show("variant", MEANS + POOLED)
    for variant in arguments.variants:
        show(variant, summary(trials(variant)))
    _show_rules(trials("default"))


if __name__ == "__main__":
    main()
