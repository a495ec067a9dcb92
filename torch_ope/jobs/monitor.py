"""Estimates from inside a training loop."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from torch.utils.tensorboard import SummaryWriter

from torch_ope.data.sources import LogLike
from torch_ope.engine.training import FEWEST_ROWS
from torch_ope.errors import InputError
from torch_ope.files import writing
from torch_ope.jobs.arguments import FeatureChoice
from torch_ope.jobs.growing_log import current_parts, may_differ
from torch_ope.jobs.series import Series
from torch_ope.modules import unnoticed
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.options.signatures import method_takes
from torch_ope.options.validation import check_number
from torch_ope.policies.loading import PolicyLike
from torch_ope.policies.runs import distinct
from torch_ope.policies.target import Target
from torch_ope.report import tensorboard
from torch_ope.report.progress import progress_bars
from torch_ope.results import PolicyResult, Results
from torch_ope.uncertainty.assessment import Estimate
from torch_ope.uncertainty.decisions import best_probabilities


@dataclass(frozen=True)
class MonitorArguments(EvaluateOptions, FeatureChoice):
    """Those of `Monitor`.

    Args:
        data: A log, or a function that returns one. Each estimate uses the rows that it holds then.
        writer: The run's own `SummaryWriter`, or a folder for one.
    """

    data: LogLike
    writer: SummaryWriter | str | PathLike[str] | None = None


def _one_target(series: Series, policy: PolicyLike) -> Target:
    target, *others = series.inputs.load([policy])
    if others:
        raise InputError(target.run, "it holds several checkpoints", "Give one policy at each step")
    return target


def _side_by_side(earlier: Results | None, later: Results) -> Results:
    """Results from two states of a log, as one. Their errors count as independent, which widens a lead."""
    if earlier is None:
        return later
    policies = [*(replace(policy, logged_covariance=0.0) for policy in earlier), *later]
    covariance = block_diag(earlier.covariance, later.covariance)
    values = {i: policy.value for i, policy in enumerate(policies) if policy.value is not None}
    if values:
        ends = *earlier.log.value_range, *later.log.value_range
        among = covariance[np.ix_(list(values), list(values))]
        chances = best_probabilities(list(values.values()), among, (min(ends), max(ends)))
        for i, chance in zip(values, chances, strict=True):
            policies[i] = replace(policies[i], p_best=chance)
    return replace(later, policies=tuple(policies), covariance=tuple(map(tuple, covariance.tolist())))


class Monitor:
    """Evaluates a policy as it trains. It changes neither its weights and mode, nor any random state."""

    @method_takes(MonitorArguments)
    def __init__(self, given: MonitorArguments) -> None:
        self._given = given
        self._series: Series | None = None
        self._parts: list[Any] = []
        self._digest = ""
        # The estimates from the log as it is, the results from its earlier states, and both together.
        self._estimates: list[Estimate] = []
        self._earlier: Results | None = None
        self._results: Results | None = None
        with unnoticed():
            self._current_series()
        writer = given.writer
        if isinstance(writer, str | PathLike):
            with writing(folder := Path(writer).expanduser()):
                writer = SummaryWriter(str(folder))
        self.writer = writer
        self._banded: SummaryWriter | None = None

    def _current_series(self) -> Series | None:
        """The series on the rows that the log holds now. None while they are too few."""
        if (parts := current_parts(self._given.data)) is None:
            return None
        if may_differ(parts, self._parts):
            series = Series(parts, self._given.features, self._given.only(EvaluateOptions), None)
            if (digest := series.inputs.log.digest) != self._digest:
                if self._series is not None:
                    series.continue_from(self._series)
                self._series, self._digest, self._estimates, self._earlier = series, digest, [], self._results
            self._parts = parts
        return self._series

    def check(self, policy: PolicyLike) -> None:
        """Raise an `InputError` now if `policy` does not fit the log or the features."""
        with unnoticed():
            if series := self._current_series():
                series.check(_one_target(series, policy))

    def evaluate(self, policy: PolicyLike, step: int) -> PolicyResult | None:
        """Estimate the policy's value, and log it at `step`. None while a growing log has too few rows."""
        check_number("step", step, 0, whole=True)
        name = distinct([*(each.name for each in self._results or ()), f"step {step}"])[-1]
        with unnoticed(), progress_bars(False) as stage:
            if (series := self._current_series()) is None:
                return None
            target = replace(_one_target(series, policy), name=name, step=int(step), run="training")
            self._estimates += series.estimates([target], len(self._estimates), stage)
            self._results = _side_by_side(self._earlier, series.results(self._estimates))
            self._write(self._estimates[-1].result, step)
        return self._estimates[-1].result

    def _write(self, latest: PolicyResult, step: int) -> None:
        if self.writer is None:
            return
        if self._banded is not self.writer:
            tensorboard.add_band(self.writer)
        self._banded = self.writer
        tensorboard.add_point(self.writer, latest, step)
        tensorboard.add_overview(self.writer, self.results.policies, self.results.quantity, step)
        self.writer.flush()

    @property
    def results(self) -> Results:
        """All the estimates so far. Their `log` is the latest one's."""
        if self._results is None:
            remedy = f"Call evaluate, once the log has {FEWEST_ROWS} rows"
            raise InputError("Monitor", "it has no results yet", remedy)
        return self._results
