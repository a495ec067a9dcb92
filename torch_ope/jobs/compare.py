"""The same log and policies over many representations."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import product
from os import PathLike
from typing import Any

from torch import nn

from torch_ope.data.sources import LogLike
from torch_ope.engine.comparison import Comparison, Trial
from torch_ope.engine.pipeline import VERSIONS, Pipeline
from torch_ope.engine.recommendation import candidates, contested
from torch_ope.errors import InputError
from torch_ope.features.representation import FeaturesLike, Representation
from torch_ope.jobs.job import Inputs, Job
from torch_ope.jobs.table_support import is_small_table
from torch_ope.jobs.trials import Bench, shown_rows
from torch_ope.jobs.truths import TruthsLike, given_truths
from torch_ope.modules import usual_precision
from torch_ope.options.jobs import EvaluateOptions, SweepOptions
from torch_ope.policies.loading import PolicyLike, distinct
from torch_ope.report.comparison_files import Projection, check_comparison_folder, save_comparison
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
    job: Job, pipeline: Pipeline, features: Any, dims: tuple[int, ...]
) -> list[Representation]:
    """With no `features`, the usual ones that can serve this job."""

    def checked(given: list[Representation]) -> list[Representation]:
        sized = [each.resized(dim) for each in given for dim in dims] or given
        # The same words mean the same features, but two networks may share a name.
        found = list({(each.name, *(id(p.network) for p in each.parts)): each for each in sized}.values())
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


@usual_precision()
def compare(
    data: LogLike,
    policies: PolicyLike | Iterable[PolicyLike],
    features: Iterable[FeaturesLike] | Mapping[str, FeaturesLike] | None = None,
    *,
    dims: Iterable[int] | None = None,
    ridges: Iterable[float] | None = None,
    sizes: Iterable[int] | None = None,
    seeds: Iterable[int] | None = None,
    truths: TruthsLike | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Comparison:
    """Evaluate the policies with each of `features`, and recommend one from the log alone.

    Every combination of `dims`, `ridges`, `sizes` and `seeds` is tried. `truths`, or the `rollouts` among the
    `EvaluateOptions`, add true errors. `out` is a folder for the reports; the same call resumes there.
    """
    settings, sweep = (
        EvaluateOptions(**options),
        SweepOptions(dims=dims, ridges=ridges, sizes=sizes, seeds=seeds),
    )
    if truths is not None and settings.rollouts:
        raise InputError("--truths", "--rollouts would give other true values", "Give one of the two")
    inputs = Inputs(data, settings, out)
    if inputs.folder is not None:
        check_comparison_folder(inputs.folder, overwrite)
    job, folder = inputs.job(inputs.load(policies)), inputs.folder
    pipeline, rows = job.pipeline(settings), len(job.log)
    if max(sweep.sizes, default=0) > rows:
        raise InputError(
            "--sizes", f"{job.log.source} has only {rows:,} transitions", "Give at most that many"
        )
    known = [] if truths is None else given_truths(truths, [t.name for t in job.targets], pipeline.settings)
    chosen = _representations(job, pipeline, features, sweep.dims)
    logs = list(product(sorted(sweep.sizes or [rows]), sweep.seeds or [settings.seed]))
    cases = list(product(chosen, sweep.ridges or [settings.ridge]))

    trials: list[Trial] = []
    with progress_bars(progress) as stage:
        known = Bench(job, settings, folder).truths(stage) if settings.rollouts else known
        advance = stage("Comparing", len(logs) * len(cases))
        for size, seed in logs:
            own = job if size == rows else replace(job, log=job.log.sampled(size, seed))
            bench, done = Bench(own, replace(settings, seed=seed), folder), []
            for each, ridge in cases:
                done.append(bench.run(each, ridge, stage))
                advance(1)
            trials += contested(
                [_with_truths(trial, known) for trial, *_ in done], [held for _, held, _ in done]
            )
    described = pipeline.settings | asdict(sweep) | {"features": [each.name for each in chosen]}
    comparison = Comparison(
        tuple(trials), tuple(candidates(trials)), pipeline.summary, described, dict(VERSIONS)
    )
    if folder is not None:
        points = {trial.features: points for trial, _, points in done}
        save_comparison(comparison, folder, Projection(own.log, shown_rows(own), points))
    return comparison
