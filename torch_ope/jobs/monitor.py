"""Estimates from inside a training loop."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from torch_ope.data.sources import LogLike
from torch_ope.errors import InputError
from torch_ope.files import writing
from torch_ope.jobs.arguments import FeatureChoice
from torch_ope.jobs.series import Series
from torch_ope.modules import unnoticed
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.options.signatures import method_takes
from torch_ope.options.validation import check_number
from torch_ope.policies.loading import PolicyLike, distinct
from torch_ope.policies.target import Target
from torch_ope.report import tensorboard
from torch_ope.report.progress import progress_bars
from torch_ope.results import PolicyResult, Results
from torch_ope.uncertainty.assessment import Estimate


@dataclass(frozen=True)
class MonitorArguments(EvaluateOptions, FeatureChoice):
    """Those of `Monitor`.

    Args:
        data: A log, as in `evaluate`.
        writer: The run's own `SummaryWriter`, or a folder for one.
    """

    data: LogLike
    writer: SummaryWriter | str | PathLike[str] | None = None


class Monitor:
    """Evaluates a policy as it trains. It changes neither its weights and mode, nor any random state."""

    @method_takes(MonitorArguments)
    def __init__(self, given: MonitorArguments) -> None:
        with unnoticed():
            self._series = Series(given.data, given.features, given.only(EvaluateOptions), None)
        writer = given.writer
        if isinstance(writer, str | PathLike):
            with writing(folder := Path(writer).expanduser()):
                writer = SummaryWriter(str(folder))
        self.writer = writer
        self._banded: SummaryWriter | None = None
        self._estimates: list[Estimate] = []

    def _target(self, policy: PolicyLike) -> Target:
        target, *others = self._series.inputs.load([policy])
        if others:
            raise InputError(target.run, "it holds several checkpoints", "Give one policy at each step")
        return target

    def check(self, policy: PolicyLike) -> None:
        """Raise an `InputError` now if `policy` does not fit the log or the features."""
        with unnoticed():
            self._series.check(self._target(policy))

    def evaluate(self, policy: PolicyLike, step: int) -> PolicyResult:
        """Estimate the policy's value, and log it at `step`."""
        check_number("step", step, 0, whole=True)
        names = [*(each.result.name for each in self._estimates), f"step {step}"]
        with unnoticed(), progress_bars(False) as stage:
            target = replace(self._target(policy), name=distinct(names)[-1], step=int(step), run="training")
            self._estimates += self._series.estimates([target], len(self._estimates), stage)
            self._write(step)
        return self._estimates[-1].result

    def _write(self, step: int) -> None:
        if self.writer is None:
            return
        if self._banded is not self.writer:
            tensorboard.add_band(self.writer)
        self._banded, found = self.writer, [each.result for each in self._estimates]
        tensorboard.add_point(self.writer, found[-1], step)
        tensorboard.add_overview(self.writer, found, self._series.quantity, step)
        self.writer.flush()

    @property
    def results(self) -> Results:
        """All the estimates so far."""
        if not self._estimates:
            raise InputError("Monitor", "it has no results yet", "Call evaluate first")
        return self._series.results(self._estimates)
