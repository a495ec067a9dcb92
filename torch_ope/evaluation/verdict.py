"""Whether the log can support an estimate, and why not."""

from typing import NamedTuple

from torch_ope.evaluation.results import Trust


class Verdict(NamedTuple):
    trust: Trust
    reasons: tuple[str, ...]


DIVERGED = Verdict(
    "unsupported", ("the fit diverges at every ridge; log data closer to this policy, or use other features",)
)


def judge(
    *,
    unlogged_visits: float,
    far_actions: float,
    unseen: float,
    effective_rows: float,
    ridge: float,
    repaired: bool,
    fell_back: bool,
) -> Verdict:
    """`unlogged_visits` is how often, discounted, the policy takes an action of which the log has no case.

    `far_actions` is the share of logged states at which its continuous action is far beyond all of the log's.
    `unseen` is the share of its imagined steps that are unlike any in the log.
    """
    reasons = []
    if unlogged_visits > 0.001:
        reasons.append(
            f"it takes actions that the log never shows, about {unlogged_visits:.2g} times an episode; "
            "log with more exploration"
        )
    elif far_actions > 0.01:
        reasons.append(
            f"at {far_actions:.0%} of the logged states it acts far beyond the log's range of actions; "
            "log with more exploration"
        )
    elif unseen > 0.2:
        reasons.append(
            f"about {unseen:.0%} of its steps would be unlike any in the log; log data closer to it"
        )
    elif not effective_rows >= 100:
        reasons.append(
            f"the log is worth about {effective_rows:.2g} transitions of this policy; log data closer to it"
        )
    if fell_back:
        reasons.append("the reweighted fit diverged, so this is the unweighted one")
    if repaired:
        reasons.append(f"the fit diverged until the ridge was raised to {ridge:g}, which biases it")
    if unlogged_visits > 0.05 or far_actions > 0.25 or unseen > 0.5 or not effective_rows >= 1:
        return Verdict("unsupported", tuple(reasons))
    return Verdict("weak" if reasons else "ok", tuple(reasons))
