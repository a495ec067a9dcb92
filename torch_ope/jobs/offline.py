"""Collecting a log, training features on it, and evaluating policies from it."""

from pathlib import Path

from torch_ope.data.environment import Environment
from torch_ope.data.storage import check_log_path, save_log
from torch_ope.data.transitions import Transitions
from torch_ope.engine import simulation
from torch_ope.errors import InputError
from torch_ope.features.learned import FILE_NAME, LearnedFeatures, load_features
from torch_ope.files import check_free
from torch_ope.jobs.arguments import CollectArguments, EvaluateArguments, TrainArguments
from torch_ope.jobs.job import Inputs
from torch_ope.modules import choose_device, seeded, usual_precision
from torch_ope.options.jobs import EvaluateOptions, TrainOptions
from torch_ope.options.signatures import takes
from torch_ope.options.validation import check_number
from torch_ope.policies.loading import load_policies
from torch_ope.policies.memory import memory_groups
from torch_ope.policies.target import Target
from torch_ope.report.progress import progress_bars
from torch_ope.results import Results
from torch_ope.uncertainty.assessment import Estimate


def _check_features_file(path: Path, overwrite: bool) -> None:
    try:
        load_features(path)
    except InputError:
        check_free(path, overwrite, "it exists already, and is not a feature network of torch_ope")


@takes(TrainArguments)
@usual_precision()
def train(given: TrainArguments) -> LearnedFeatures:
    """Train one feature network for all the policies, to pass to `evaluate` as `features`."""
    inputs = Inputs(given.data, given.only(TrainOptions), given.out)
    if inputs.folder is not None:
        _check_features_file(inputs.folder / FILE_NAME, given.overwrite)
    job = inputs.job(inputs.load(given.policies))
    with progress_bars(given.progress) as stage:
        return job.train(stage, inputs.folder)


@takes(EvaluateArguments)
@usual_precision()
def evaluate(given: EvaluateArguments) -> Results:
    """Estimate what each policy would earn, from the log `data` alone."""
    settings = given.only(EvaluateOptions)
    inputs = Inputs(given.data, settings, given.out)
    if inputs.folder is not None:
        # It draws, and Matplotlib is slow to import.
        from torch_ope.report.folder import check_results_folder, save_results

        check_results_folder(inputs.folder, given.overwrite)
    targets, folder = inputs.load(given.policies), inputs.folder
    estimates: dict[Target, Estimate] = {}
    for group in memory_groups(targets):
        job = inputs.job(group)
        [chosen], pipeline = job.resolve(given.features), job.pipeline(settings)
        if chosen.needs_training:
            job.check(chosen, pipeline)
        with progress_bars(given.progress) as stage, seeded(settings.seed, job.device):
            # A folder of its own, so that a network which `train` left in `out` is never replaced.
            chosen = job.trained(chosen, stage, folder and folder / "learned")
            found = pipeline.estimates(job.targets, chosen, stage, folder and folder / "cache")
        estimates |= dict(zip(group, found, strict=True))
    results = pipeline.results([estimates[target] for target in targets], chosen)
    if folder is not None:
        save_results(results, folder, overwrite=given.overwrite)
    return results


@takes(CollectArguments)
@usual_precision()
def collect(given: CollectArguments) -> Transitions:
    """Record `steps` transitions in the Gymnasium environment `env`, an equal share from each policy."""
    check_number("steps", given.steps, 1, whole=True)
    device, out = choose_device(given.device), None if given.out is None else Path(given.out).expanduser()
    if out is not None:
        check_log_path(out)
        check_free(out, given.overwrite)
    environment = Environment(given.env, given.num_envs)
    targets = load_policies(given.policies, device, **given.policy_defaults)
    with progress_bars(given.progress) as stage:
        advance = stage("Collecting", given.steps)
        log = simulation.record(environment, targets, given.steps, given.seed, device, advance)
    if out is not None:
        # Another job may have taken the name meanwhile.
        check_free(out, given.overwrite)
        save_log(log, out)
    return log
