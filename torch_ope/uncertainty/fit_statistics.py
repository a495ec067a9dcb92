"""One more pass over the sample, which gathers the statistics that each finished fit is assessed on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.blocks import BLOCK_ROWS
from torch_ope.estimators.protocol import LinearFit, Problem
from torch_ope.features.one_hot import StateTable
from torch_ope.linear.influence import Influence
from torch_ope.linear.repair import relative_fit
from torch_ope.rows.chunks import Chunk

# If the policy itself would have logged fewer rows of a state's other actions, they may be missing by chance.
_TELLING_ROWS = 5


@dataclass(eq=False)
class FitStatistics:
    """What one policy's fit says of the log's rows.

    `chi2` is its occupancy's distance from the unweighted rows, whose moments are `logged`. Each indicator
    has its discounted `visits`, which make an episode's `steps`, and its logged `counts`. Each cluster of
    rows has its `influences` on the value. At `neighbours.rows` it keeps the fit's `weights`, the occupancy's
    `ratios` to the log, and the values `q` and TD `residuals` of Q̂ = φᵀ`q_weights` at the matching discount.
    """

    problem: Problem
    policy: int
    fitted: LinearFit

    def __post_init__(self) -> None:
        fit, span, rows = self.fitted.found.fit, self.problem.quantity.span, self.problem.rows
        self.nu0, self.logged = self.problem.nu0[self.policy], self.fitted.unweighted.total[self.policy]
        self._influence = Influence.of(fit, self.nu0, span)
        self._start_weights = fit.q_weights(horizon=span.steps, gamma=span.gamma)
        self.q_weights = fit.q_weights(gamma=span.matching_gamma) if span.steps else self._start_weights
        occupancy = fit.occupancy(self.nu0, horizon=span.steps, gamma=span.gamma)
        logged = fit
        if not self.fitted.weighting.uniform:
            logged = relative_fit(self.logged[None][[]], rows.basis.indicators, self.fitted.found.ridge)
        self.chi2 = fit.chi2(self.nu0, horizon=span.steps, gamma=span.gamma, data=logged).item()
        ratio = logged.covariance.apply(occupancy)
        self._ratio = ratio * logged.moments.weight / (ratio @ logged.moments.features)
        self.visits = occupancy[: rows.basis.indicators]
        self.steps = self.visits.sum().clamp(1, span.length).item()
        self.counts = self.logged.gram.diagonal()[: len(self.visits)]
        self.unlogged_visits, self.imputed_visits = self.visits[self.counts == 0].abs().sum().item(), 0.0
        if isinstance(rows.basis, StateTable):
            self._by_pair(rows.basis)
        weights = self.fitted.sums.cluster_weights
        self.episodes = (weights.sum() ** 2 / weights.square().sum()).item()
        self.influences = torch.zeros_like(weights)
        # A group of episodes from beyond the sample is as independent a term as one episode.
        for place, group in enumerate(self.fitted.sums.parts[1:]):
            self.influences[place] = self._influence.total(group)
        self.q, self.residuals, self.weights, self.ratios = self.nu0.new_zeros(4, len(rows.neighbours.rows))
        self.start_values = self.nu0.new_zeros(len(rows.log.starts))

    def _by_pair(self, table: StateTable) -> None:
        """Count actions too. An unlogged one is imputed, unless the log keeps to one other in its state."""
        rows, counts = self.problem.rows, table.counts
        choice = rows.targets[self.policy].choice(table.states, rows.actions.space, 1)
        visits, logged = table.by_pair(self.visits, choice), counts.sum(1, keepdim=True)
        due = table.by_pair(logged[:, 0], choice).mul(counts == 0).sum(1, keepdim=True)
        varied = (logged > 0) & ((counts.amax(1, keepdim=True) < logged) | (due < _TELLING_ROWS))
        self.unlogged_visits = visits[(counts == 0) & ~varied].sum().item()
        self.imputed_visits = visits[(counts == 0) & varied].sum().item()
        self.visits, self.counts = visits.flatten(), counts.flatten()
        shares = visits[counts > 0] / visits[counts > 0].sum()
        self.chi2 = max(len(rows.log) * (shares.square() / counts[counts > 0]).sum().item() - 1, 0.0)

    def add_rows(self, chunk: Chunk) -> None:
        rows, plain = self.problem.rows, chunk.plain(self.policy)
        q, following = (x @ self.q_weights.to(x.dtype) for x in (plain.phi, plain.next_phi))
        entered = self.fitted.weighting.rows(plain, chunk)
        weights = torch.ones_like(chunk.reward) if entered.weights is None else entered.weights.double()
        self.influences.index_add_(0, chunk.clusters, entered.influences(self._influence))
        wanted = rows.neighbours.rows
        places = np.isin(wanted, chunk.rows, kind="table").nonzero()[0]
        index, kept = rows.tensor(chunk.rows.searchsorted(wanted[places])), rows.tensor(places)
        residuals = chunk.reward + self.problem.quantity.span.matching_gamma * following - q
        self.residuals[kept], self.weights[kept] = residuals[index], weights[index]
        self.q[kept] = q[index].double()
        self.ratios[kept] = (plain.phi @ self._ratio.to(plain.phi.dtype))[index].double()

    def add_starts(self, first: int, phi: Tensor) -> None:
        self.start_values[first : first + len(phi)] = phi.double() @ self._start_weights

    @property
    def validation_weights(self) -> Tensor:
        """The fit's weights on the validation rows, scaled to sum to 1."""
        weights = self.problem.rows.neighbours.at_validation(self.weights)
        return weights / weights.sum()

    @property
    def q_moments(self) -> tuple[float, float]:
        """The mean square and the variance of Q̂ over the log."""
        q_weights, logged = self.q_weights, self.logged
        square = max((q_weights @ logged.gram @ q_weights / logged.weight).item(), 0.0)
        return square, max(square - (q_weights @ logged.features / logged.weight).item() ** 2, 0.0)


def fit_statistics(problem: Problem, fits: dict[int, LinearFit]) -> dict[int, FitStatistics]:
    rows, found = problem.rows, {k: FitStatistics(problem, k, fit) for k, fit in fits.items()}
    for chunk in rows.chunks(rows.sample if found else []):
        for statistics in found.values():
            statistics.add_rows(chunk)
    for block, starts in enumerate(rows.starts()):
        for statistics in found.values():
            statistics.add_starts(block * BLOCK_ROWS, starts.of(statistics.policy))
    return found
