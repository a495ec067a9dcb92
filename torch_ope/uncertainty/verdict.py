"""Whether the log can support an estimate, why not, and what would help."""

from collections.abc import Iterator
from typing import NamedTuple

from torch_ope.results import Diagnostics, Trust


class Verdict(NamedTuple):
    trust: Trust
    reasons: tuple[str, ...]


DIVERGED = Verdict(
    "unsupported", ("the fit diverges at every ridge; log data closer to this policy, or use other features",)
)


class Evidence(NamedTuple):
    """Features are `inexact` if learned or shown to be incomplete. `length` is Σγʰ, and `dim` is d."""

    found: Diagnostics
    chi2: float
    inexact: bool
    trained: bool
    dim: int
    length: float
    raised_ridge: float | None
    fell_back: bool


def _support(evidence: Evidence) -> str | None:
    """The gravest way in which the log fails to cover the policy."""
    found, inexact = evidence.found, evidence.inexact
    explore, closer = "log with more exploration", "log more data, closer to it"
    if (visits := found.unlogged_visits) > 0.001:
        return f"it takes actions that the log never shows, about {visits:.2g} times an episode; {explore}"
    if (far := found.far_actions) > 0.01:
        return f"at {far:.0%} of the logged states it acts far beyond the log's range of actions; {explore}"
    if found.unseen_steps > 0.2:
        return f"about {found.unseen_steps:.0%} of its steps would be unlike any in the log; {closer}"
    if (stray := found.stray_episodes) > 0.2:
        return f"about {stray:.0%} of its episodes would soon take a step unlike any in the log; {closer}"
    if (worth := found.effective_transitions) < (needed := max(100, 10 * evidence.dim * inexact)):
        return f"the log is worth about {worth:,.0f} of its own transitions, and needs {needed:,}; {closer}"
    # Complete features reach any distance, given rows enough. Others are right only where they were fitted.
    if inexact and evidence.chi2 > 15:
        return f"it is far from most of the log (chi2 {evidence.chi2:.3g}); {closer}"
    if inexact and found.effective_episodes < 10:
        return f"its estimate rests on about {found.effective_episodes:.0f} episodes; {closer}"
    return None


def _reasons(evidence: Evidence) -> Iterator[str]:
    found, radius = evidence.found, evidence.found.spectral_radius or 0.0
    remedy = "log more data, or raise --effort" if evidence.trained else "use learned features"
    if reason := _support(evidence):
        yield reason
    if (missed := found.incompleteness) > 0.15:
        yield f"the features miss how its value changes (held-out incompleteness {missed:.2f}); {remedy}"
    if evidence.fell_back:
        yield f"the reweighted fit diverged, so this is the unweighted one; {remedy}"
    if (ridge := evidence.raised_ridge) is not None:
        yield f"the fit diverged until the ridge was raised to {ridge:g}, which biases it; {remedy}"
    elif evidence.inexact and (radius - 1) * evidence.length > 0.5:
        yield f"the fit is close to diverging (spectral radius {radius:.4f}); {remedy}"


def judge(evidence: Evidence) -> Verdict:
    found, reasons = evidence.found, tuple(_reasons(evidence))
    off_the_log = found.unlogged_visits > 0.05 or found.far_actions > 0.25 or found.unseen_steps > 0.5
    if off_the_log or found.effective_transitions < 1:
        return Verdict("unsupported", reasons)
    return Verdict("weak" if reasons else "ok", reasons)
