"""Choosing among representations from the log alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from torch_ope.comparison.results import Candidate, Row, Trial, seed_spread, summarised
from torch_ope.linear.selection import bellman_regrets, tournament_losses

# Each of these alone picks badly on some task, but seldom on the same one.
CRITERIA = ("half_width", "pairwise", "tournament", "incompleteness")


def with_validation_losses(trials: list[Trial], held_out: list[dict[int, Tensor]]) -> list[Trial]:
    """The `trials` of one log, with the losses of each policy's Q̂ against its Q̂ in the other trials.

    `held_out` has each trial's Q̂ and TD errors on the validation rows, [2, n], by the policy's place.
    """
    losses: dict[tuple[int, int], tuple[float, float]] = {}
    for policy in range(len(trials[0].policies)):
        places = [place for place, own in enumerate(held_out) if policy in own and own[policy].numel()]
        if places:
            q, errors = torch.stack([held_out[place][policy] for place in places], 1).double()
            found = bellman_regrets(q @ errors.T / q.shape[1]), tournament_losses(q, errors)
            for place, pairwise, tournament in zip(places, *(loss.tolist() for loss in found), strict=True):
                losses[place, policy] = pairwise, tournament
    scored = []
    for place, trial in enumerate(trials):
        pairs = [losses.get((place, policy), (None, None)) for policy in range(len(trial.policies))]
        scored.append(
            replace(trial, pairwise=tuple(a for a, _ in pairs), tournament=tuple(b for _, b in pairs))
        )
    return scored


def _doubt(row: Row, rivalled: bool) -> int:
    """Its tier, from 0. `rivalled` is whether any candidate has imagined rows."""
    if row["value"] is None:
        return 4
    flattered = rivalled and not row["imagine"] and bool(row["incompleteness"])
    return 2 * flattered + (row["trust"] != "ok")


def mean_ranks(candidates: list[list[Row]], measures: Sequence[str] = CRITERIA) -> list[float]:
    """Each candidate's rank by each of `measures`, averaged over those and its rows. The best possible is 1.

    All have the same policies and seeds, in one order. The verdict comes first: an `ok` estimate ranks above
    a `weak` one, and that above one with no value. But all of those judge a fit on logged rows, which
    flatters one that was made from them alone. So where such a fit's features are shown to be incomplete,
    it ranks below every fit with imagined rows.
    """
    table = np.array(
        [
            [[row[name] if row["value"] is not None else None for name in measures] for row in rows]
            for rows in candidates
        ],
        float,
    )
    rivalled = any(rows[0]["imagine"] for rows in candidates)
    doubts = np.array([[_doubt(row, rivalled) for row in rows] for rows in candidates])
    ranks = rankdata(np.where(np.isnan(table), np.inf, table), axis=0)
    return rankdata(ranks + len(candidates) * doubts[..., None], axis=0).mean((1, 2)).tolist()


def candidates(trials: list[Trial]) -> list[Candidate]:
    """Each way in which a representation was tried on the largest log, with its score, the best first."""
    largest = max(trial.transitions for trial in trials)
    groups: dict[tuple[str, float | None, bool], list[Row]] = {}
    for trial in trials:
        if trial.transitions == largest:
            groups.setdefault((trial.features, trial.ridge, trial.imagine), []).extend(trial.rows)
    found = []
    for ((name, ridge, imagine), rows), rank in zip(
        groups.items(), mean_ranks([*groups.values()]), strict=True
    ):
        score = rank if any(row["value"] is not None for row in rows) else None
        found.append(Candidate(name, ridge, score, summarised(rows), imagine, seed_spread(rows)))
    return sorted(found, key=lambda each: (each.score is None, each.score, each.measures["half_width"] or 0))
