"""The same log and policies over many representations."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, replace
from itertools import product
from typing import Any

from torch import nn

from torch_ope.comparison.files import Projection, check_comparison_folder, save_comparison
from torch_ope.comparison.recommendation import candidates, with_validation_losses
from torch_ope.comparison.results import Comparison, Trial
from torch_ope.comparison.trials import TrialRunner, shown_rows
from torch_ope.comparison.truths import TruthsLike, given_truths
from torch_ope.engine.pipeline import VERSIONS, Pipeline
from torch_ope.errors import InputError
from torch_ope.features.representation import FeaturesLike, Representation
from torch_ope.jobs.arguments import LogAndPolicies
from torch_ope.jobs.job import Inputs, Job
from torch_ope.jobs.table_support import is_small_table
from torch_ope.modules import usual_precision
from torch_ope.options.jobs import EvaluateOptions, OutputOptions, SweepOptions
from torch_ope.options.signatures import takes
from torch_ope.policies.runs import distinct
from torch_ope.report.progress import progress_bars
from torch_ope.results import Truth

_USUAL = ("learned", "agent", "actor", "untrained", "fourier", "polynomial", "tiles")


def _named(job: Job, features: Any) -> list[Representation]:
    if isinstance(features, Mapping):
        pairs = zip(features, job.resolve(*features.values()), strict=True)
        return [replace(found, name=str(name)) for name, found in pairs]
    single = isinstance(features, str | nn.Module) or not isinstance(features, Iterable)
    return job.resolve(*([features] if single else features))


def _representations(
    job: Job, pipeline: Pipeline, features: Any, dims: Iterable[int]
) -> list[Representation]:
    """The representations to try, in each size. With no `features`, the usual ones that suit the job."""

    def checked(given: list[Representation]) -> list[Representation]:
        sized = [each.resized(dim) for each in given for dim in dims] or given
        # The same words mean the same features, but two networks may share a name.
        found = list(
            {(each.name, *((id(p.network), p.argument) for p in each.parts)): each for each in sized}.values()
        )
        for each in found:
            job.check(each, pipeline)
        return found

    if features is not None:
        found = checked(_named(job, features))
    else:
        found = checked(job.resolve("learned", *["onehot"] * is_small_table(job.log, job.spaces)))
        plain = replace(job, settings=replace(job.settings, objective="td", encoder=None, finetune=False))
        for name in _USUAL[1:]:
            with suppress(InputError):
                found += checked(plain.resolve(name))
    if not found:
        raise InputError("--features", "none were given", "Name some, or leave it out for the usual ones")
    return [
        replace(each, name=name) for each, name in zip(found, distinct([f.name for f in found]), strict=True)
    ]


def _with_truths(trial: Trial, truths: list[Truth]) -> Trial:
    pairs = zip(trial.policies, truths, strict=False)
    return replace(trial, policies=tuple(replace(p, truth=truth) for p, truth in pairs)) if truths else trial


@dataclass(frozen=True)
class CompareArguments(OutputOptions, SweepOptions, EvaluateOptions, LogAndPolicies):
    """Those of `compare`.

    Args:
        features: The representations to try, or a mapping that names them. By default, the usual ones.
        truths: The policies' true values, which add true errors, as `rollouts` would.
    """

    features: Iterable[FeaturesLike] | Mapping[str, FeaturesLike] | None = None
    _: KW_ONLY
    truths: TruthsLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.truths is not None and self.rollouts:
            raise InputError("--truths", "--rollouts would give other true values", "Give one of the two")


@takes(CompareArguments)
@usual_precision()
def compare(given: CompareArguments) -> Comparison:
    """Evaluate the policies with each of `features`, and recommend one from the log alone.

    Every combination of `dims`, `ridges`, `sizes` and `seeds` is tried, with and without imagined rows
    unless `imagine` says which.
    """
    settings, sweep = given.only(EvaluateOptions), given.only(SweepOptions)
    inputs = Inputs(given.data, settings, given.out)
    if inputs.folder is not None:
        check_comparison_folder(inputs.folder, given.overwrite)
    job, folder = inputs.job(inputs.load(given.policies)), inputs.folder
    pipeline, size_of_log, names = job.pipeline(settings), len(job.log), [t.name for t in job.targets]
    if max(sweep.sizes, default=0) > size_of_log:
        cause = f"{job.log.source} has only {size_of_log:,} transitions"
        raise InputError("--sizes", cause, "Give at most that many")
    truths = [] if given.truths is None else given_truths(given.truths, names, pipeline.settings)
    chosen = _representations(job, pipeline, given.features, sweep.dims)
    logs = list(product(sorted(sweep.sizes or [size_of_log]), sweep.seeds or [settings.seed]))
    ridges: Iterable[float | None] = sweep.ridges
    cases = list(product(chosen, ridges or [settings.ridge]))

    trials: list[Trial] = []
    with progress_bars(given.progress) as stage:
        truths = TrialRunner(job, settings, folder).truths(stage) if settings.rollouts else truths
        advance = stage("Comparing", len(logs) * len(cases))
        for size, seed in logs:
            own = job if size == size_of_log else replace(job, log=job.log.sampled(size, seed))
            runner, done = TrialRunner(own, replace(settings, seed=seed), folder), []
            for each, ridge in cases:
                done += [runner.run(each, ridge, way, stage) for way in runner.imagining(each, stage)]
                advance(1)
            found = [_with_truths(trial, truths) for trial, *_ in done]
            trials += with_validation_losses(found, [held_out for _, held_out, _ in done])
    described = pipeline.settings | asdict(sweep) | {"features": [each.name for each in chosen]}
    rows, ranked = [row for trial in trials for row in trial.rows], tuple(candidates(trials))
    comparison = Comparison(rows, ranked, pipeline.summary, described, dict(VERSIONS), tuple(trials))
    if folder is not None:
        points = {trial.features: points for trial, _, points in done}
        save_comparison(comparison, folder, Projection(own.log, shown_rows(own), points))
    return comparison
