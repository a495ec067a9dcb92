"""Collecting a log, training features on it, and evaluating policies from it."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from torch_ope.data.environment import Environment
from torch_ope.data.sources import LogLike
from torch_ope.data.storage import check_log_path, save_log
from torch_ope.data.transitions import Transitions
from torch_ope.engine import simulation
from torch_ope.errors import InputError
from torch_ope.features.learned import FILE_NAME, LearnedFeatures, load_features
from torch_ope.features.representation import FeaturesLike
from torch_ope.files import check_free
from torch_ope.jobs.job import Inputs
from torch_ope.modules import choose_device, seeded, usual_precision
from torch_ope.options.jobs import CommonOptions, EvaluateOptions, TrainOptions
from torch_ope.options.validation import check_number
from torch_ope.policies.loading import PolicyLike, load_policies
from torch_ope.report.progress import progress_bars
from torch_ope.results import Results


def _check_features_file(path: Path, overwrite: bool) -> None:
    try:
        load_features(path)
    except InputError:
        check_free(path, overwrite, "it exists already, and is not a feature network of torch_ope")


@usual_precision()
def train(
    data: LogLike,
    policies: PolicyLike | Iterable[PolicyLike],
    *,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> LearnedFeatures:
    """Train one feature network for all the policies, to pass to `evaluate` as `features`.

    `out` is a folder for `features.safetensors` and TensorBoard events; the same call resumes there after an
    interrupt. `options` are those of `TrainOptions`, such as `effort`, `objective` and `horizon`.
    """
    inputs = Inputs(data, TrainOptions(**options), out)
    if inputs.folder is not None:
        _check_features_file(inputs.folder / FILE_NAME, overwrite)
    job = inputs.job(inputs.load(policies))
    with progress_bars(progress) as stage:
        return job.train(stage, inputs.folder)


@usual_precision()
def evaluate(
    data: LogLike,
    policies: PolicyLike | Iterable[PolicyLike],
    *,
    features: FeaturesLike = "auto",
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Results:
    """Estimate what each policy would earn, from the log `data` alone.

    `features` is a name such as "learned" or "agent", what `train` returned or saved, or a network.
    "auto" is "onehot" for a small tabular task, and otherwise "learned". `out` is a folder for the results.
    `options` are those of `EvaluateOptions`, such as `gamma`, `horizon` and `rollouts`.
    """
    settings = EvaluateOptions(**options)
    inputs = Inputs(data, settings, out)
    if inputs.folder is not None:
        # It draws, and Matplotlib is slow to import.
        from torch_ope.report.folder import check_results_folder, save_results

        check_results_folder(inputs.folder, overwrite)
    job, folder = inputs.job(inputs.load(policies)), inputs.folder
    [chosen], pipeline = job.resolve(features), job.pipeline(settings)
    if chosen.needs_training:
        job.check(chosen, pipeline)
    with progress_bars(progress) as stage, seeded(settings.seed, job.device):
        # A folder of its own, so that a network which `train` left in `out` is never replaced.
        chosen = job.trained(chosen, stage, folder and folder / "learned")
        estimates = pipeline.estimates(job.targets, chosen, stage, folder and folder / "cache")
    results = pipeline.results(estimates, chosen)
    if folder is not None:
        save_results(results, folder, overwrite=overwrite)
    return results


@usual_precision()
def collect(
    env: Any,
    policies: PolicyLike | Iterable[PolicyLike],
    steps: int,
    *,
    num_envs: int | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Transitions:
    """Record `steps` transitions in the Gymnasium environment `env`, an equal share from each policy.

    `env` is an id, which `num_envs` runs as a vector environment; or an `Env` or `VectorEnv` of your own.
    `out` is an `.npz` or `.hdf5` file, or a Minari folder. `options` are those of `CommonOptions`.
    """
    settings = CommonOptions(**options)
    check_number("steps", steps, 1, whole=True)
    check_number("num_envs", num_envs, 1, 4096, whole=True)
    device = choose_device(settings.device)
    if out is not None:
        check_log_path(Path(out).expanduser())
        check_free(Path(out).expanduser(), overwrite)
    environment = Environment(env, num_envs)
    targets = load_policies(policies, device, **settings.policy_defaults)
    with progress_bars(progress) as stage:
        log = simulation.record(
            environment, targets, steps, settings.seed, device, stage("Collecting", steps)
        )
    if out is not None:
        check_free(Path(out).expanduser(), overwrite)
        save_log(log, out)
    return log
