"""A simulated clinic, as the table that an analyst would have: text, gaps, named actions and no end flag.

A patient leaves cured, which pays 1, or is transferred, which pays 0. The best drug varies by patient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

DRUGS = np.array(["wait", "antibiotic", "steroid"])
OBSERVED = ["age", "unit", "fever", "oxygen"]
COLUMNS = {
    "observations": OBSERVED,
    "actions": "drug",
    "rewards": "cured",
    "episode": "patient",
    "step": "day",
}


def doctors(patients: Any) -> Any:
    """The logging policy's probabilities."""
    scores = [0 * patients.fever, 0.4 * (patients.fever - 38.5), 0.15 * (93 - patients.oxygen.fillna(93))]
    odds = np.exp(np.column_stack(scores))
    return pd.DataFrame(0.06 + 0.82 * odds / odds.sum(1, keepdims=True), columns=DRUGS)


def protocol(patients: Any) -> Any:
    return np.where(patients.oxygen < 92, "steroid", np.where(patients.unit == "viral", "wait", "antibiotic"))


def cautious(patients: Any) -> Any:
    """The protocol for a third of the decisions, and the doctors for the rest."""
    return 2 / 3 * doctors(patients) + (protocol(patients)[:, None] == DRUGS) / 3


def _next_day(patients: Any, drugs: Any, rng: np.random.Generator) -> Any:
    viral, short = patients.unit == "viral", patients.oxygen < 92
    effects = {
        "wait": np.where(viral, -0.2, 0.05),
        "antibiotic": np.where(viral, 0.2, -0.35),
        "steroid": np.where(short, -0.55, 0.2),
    }
    drift = 0.05 + 0.004 * (patients.age - 55) + np.select([drugs == d for d in effects], [*effects.values()])
    fever = patients.fever + drift + rng.normal(0, 0.45, len(drugs))
    oxygen = 0.8 * patients.oxygen.fillna(93) + 18.6 + (drugs == "steroid") + rng.normal(0, 1.8, len(drugs))
    return patients.assign(fever=fever.round(2), oxygen=oxygen.round(1).mask(rng.random(len(drugs)) < 0.05))


def stays(policy: Callable[[Any], Any], count: int, seed: int, days: int = 200) -> Any:
    """The table of `count` patients under `policy`, with its propensities."""
    rng, rows = np.random.default_rng(seed), []
    patients = pd.DataFrame(
        {
            "age": rng.integers(20, 90, count),
            "unit": rng.choice(["viral", "surgical", "general"], count),
            "fever": rng.uniform(38, 40.5, count).round(2),
            "oxygen": rng.normal(93, 3, count).round(1),
        }
    )
    for day in range(days):
        chances = np.asarray(policy(patients))
        chances = chances if chances.ndim == 2 else 1.0 * (chances[:, None] == DRUGS)
        taken = (rng.random((len(patients), 1)) > chances.cumsum(1)[:, :-1]).sum(1)
        following = _next_day(patients, DRUGS[taken], rng)
        transferred = rng.random(len(taken)) < 1 / (1 + np.exp(42.5 - following.fever))
        cured = ~transferred & (following.fever < 37.5)
        step = {"patient": patients.index, "day": day, "drug": DRUGS[taken], "cured": 1.0 * cured}
        rows.append(patients.assign(**step, propensity=chances[np.arange(len(taken)), taken]))
        if not len(patients := following[~(transferred | cured)]):
            break
    return pd.concat(rows).sort_values(["patient", "day"], ignore_index=True)
