"""Estimates of a run's policies, as they arrive."""

from dataclasses import replace
from os import PathLike

from torch_ope.data.sources import LogLike
from torch_ope.engine.pipeline import Pipeline, context
from torch_ope.features.representation import FeaturesLike, Representation, name_of
from torch_ope.jobs.job import Inputs, Job, kept_networks
from torch_ope.modules import seeded, usual_precision
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.policies.target import Target
from torch_ope.progress import Stage
from torch_ope.results import Results
from torch_ope.uncertainty.assessment import Estimate

_REMEMBERED = 16


class Series:
    """Evaluates policies on one log as they come.

    Learned features are trained again each time the count of policies doubles, on a spread of them.
    """

    @usual_precision()
    def __init__(
        self, data: LogLike, features: FeaturesLike, options: EvaluateOptions, out: str | PathLike[str] | None
    ) -> None:
        self.inputs, self._setting, self._options = Inputs(data, options, out), features, options
        self._earlier: list[Target] = []
        self._ready: tuple[Pipeline, Representation] | None = None
        self._generation = 0
        # The latest trained features, and those from an earlier state of the log that they continue.
        self.features: Representation | None = None
        self._last: Representation | None = None

    def continue_from(self, earlier: Series) -> None:
        """Begin the first training from the networks of a series on an earlier state of the log."""
        self.features = self._last = earlier.features

    @property
    def context(self) -> tuple[object, ...]:
        return context(self.inputs.log, self._options, self.inputs.device)

    @property
    def setting_key(self) -> str:
        """What the features are called. Estimates that were made under the same name stay as they are."""
        several = self._setting if isinstance(self._setting, list | tuple) else [self._setting]
        return "+".join(str(one) if isinstance(one, str | PathLike) else name_of(one) for one in several)

    @usual_precision()
    def check(self, target: Target) -> None:
        """Raise an `InputError` if `target` does not fit the log or the features."""
        job = self.inputs.job([target])
        job.check(job.resolve(self._setting)[0], job.pipeline(self._options))

    def _prepared(self, job: Job, generation: int, stage: Stage) -> tuple[Pipeline, Representation]:
        """The pipeline and the trained features. These are stored for a restart, in place of the last."""
        [features] = job.resolve(self._setting)
        folder, trained_for = (
            self.inputs.folder,
            (self.context, features.name, job.log.digest, generation),
        )
        kept = kept_networks(folder and folder / "cache" / "networks", trained_for)
        return job.pipeline(self._options), job.trained(features, stage, folder and folder / "learned", kept)

    @usual_precision()
    def estimates(self, targets: list[Target], done: int, stage: Stage) -> list[Estimate]:
        """The estimates of `targets`, which come after `done` other policies."""
        job, generation = self.inputs.job(targets), (done + len(targets)).bit_length()
        # The log's states hold whatever these policies remember.
        targets = job.targets
        if self._ready and self._ready[0].log.digest != job.log.digest:
            self._ready, self._earlier = None, []
        # A live network is the same object at every step, and has only its latest weights.
        known = list({id(target.policy): target for target in [*self._earlier, *targets]}.values())
        with seeded(self._options.seed, job.device):
            if self._ready is None or generation != self._generation:
                self._ready = self._prepared(replace(job, targets=known, last=self._last), generation, stage)
                self.features = self._ready[1]
            found = self._ready[0].estimates(targets, self._ready[1], stage)
        self._earlier, self._generation = known[:: -(-len(known) // _REMEMBERED)], generation
        # A run's fits would pile up, and a live network's weights move on from under them.
        return [each._replace(result=replace(each.result, fit=None)) for each in found]

    def results(self, estimates: list[Estimate]) -> Results:
        assert self._ready is not None
        return self._ready[0].results(estimates, self._ready[1])
