"""Whether the log can support an estimate, why not, and what would help: a table of rules."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch_ope.results import Diagnostics, Trust


class Verdict(NamedTuple):
    trust: Trust
    reasons: tuple[str, ...]


DIVERGED = Verdict("unsupported", ("the fit diverges at every ridge; try other --features",))


class Evidence(NamedTuple):
    """What the rules read. Features are `inexact` if they are learned, or shown to be incomplete.

    `missing` and `unlogged` name the rows and the actions that the log lacks. `hidden_risk` is the chance in
    an episode of an outcome that the log could have missed, if nothing else makes the interval as wide.
    The furthest cross-check is `disagreement` standard errors away, and `witness` says what it gives.
    """

    found: Diagnostics
    inexact: bool
    missing: str
    unlogged: str
    raised_ridge: float
    hidden_risk: float
    better_features: str
    disagreement: float = 0.0
    witness: str = ""


class Rule(NamedTuple):
    """A policy is weak, or unsupported, where `measure` is above that threshold. `sentence` calls it x."""

    measure: Callable[[Evidence], float]
    weak: float
    unsupported: float
    sentence: str


# By its definition, 1% of the steps of the logging policy itself are unseen.
_MOST_UNSEEN = 0.1

RULES = {
    "unlogged actions": Rule(
        lambda e: e.found.unlogged_visits,
        0.001,
        0.05,
        "about {x:.2g} times an episode it takes actions that the log never shows, which lacks {e.unlogged}",
    ),
    "far actions": Rule(
        lambda e: e.found.far_actions,
        0.01,
        0.25,
        "at {x:.0%} of the logged states it acts far beyond the range of the log, which lacks {e.unlogged}",
    ),
    "unseen steps": Rule(
        lambda e: e.found.unseen_steps,
        _MOST_UNSEEN,
        math.inf,
        "about {x:.0%} of its steps would be unlike any in the log, which lacks {e.missing}",
    ),
    "stray episodes": Rule(
        lambda e: e.found.stray_episodes * (e.found.unseen_steps <= _MOST_UNSEEN),
        0.2,
        math.inf,
        "about {x:.0%} of its episodes would soon take a step unlike any in the log, which lacks {e.missing}",
    ),
    "few transitions": Rule(
        lambda e: (
            max(100, 10 * (e.found.features or 0) * e.inexact) / max(e.found.effective_transitions, 1e-9)
        ),
        1,
        math.inf,
        "the log is worth about {e.found.effective_transitions:,.0f} of its own transitions; it needs "
        "{x:,.1f} times as many, or fewer features",
    ),
    "incompleteness": Rule(
        lambda e: e.found.incompleteness,
        0.15,
        math.inf,
        "the features miss how its value changes (held-out incompleteness {x:.2f}); {e.better_features}",
    ),
    "raised ridge": Rule(
        lambda e: e.raised_ridge,
        0,
        math.inf,
        "the fit diverged until the ridge was raised to {x:g}, which biases it; {e.better_features}",
    ),
    "hidden state": Rule(
        lambda e: e.found.history_share,
        0.01,
        math.inf,
        "the row before explains {x:.0%} or more of its errors, so the observation is not the whole state; "
        "add earlier values to it",
    ),
    "disagreement": Rule(
        lambda e: e.disagreement,
        3.0,
        math.inf,
        "the cross-check {e.witness}, which is {x:.1f} standard errors away",
    ),
    "rare outcomes": Rule(
        lambda e: e.hidden_risk,
        0.05,
        math.inf,
        "a log of this size could hide an outcome, such as a crash, that comes in up to {x:.0%} of episodes",
    ),
}


def judge(evidence: Evidence) -> Verdict:
    broken = [(rule, x) for rule in RULES.values() if (x := rule.measure(evidence)) > rule.weak]
    reasons = tuple(rule.sentence.format(x=x, e=evidence) for rule, x in broken)
    if any(x > rule.unsupported for rule, x in broken):
        return Verdict("unsupported", reasons)
    return Verdict("weak" if reasons else "ok", reasons)
