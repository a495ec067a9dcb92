"""The jobs that the command line and the Python API share: paths or objects in, results and files out."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from torch_ope.data.environment import Environment
from torch_ope.data.storage import check_log_path, load_log, save_log
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.evaluation import pipeline, simulation
from torch_ope.evaluation.results import Results
from torch_ope.features.choice import FeaturesLike
from torch_ope.files import check_folder
from torch_ope.modules import choose_device, seeded
from torch_ope.options import CommonOptions, EvaluateOptions, check_number
from torch_ope.policies.loading import PolicyLike, load_policies
from torch_ope.report.folder import save_results
from torch_ope.report.progress import progress_bars


def evaluate(
    data: str | PathLike[str] | Transitions,
    policies: PolicyLike | Iterable[PolicyLike],
    *,
    features: FeaturesLike = "agent",
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> Results:
    """Estimate what each policy would earn, from the log `data` alone.

    `features` is "agent", "agent:LAYER", "onehot" or a network. `out` is a folder for `results.json` and
    TensorBoard events. `options` are those of `EvaluateOptions`, such as `gamma`, `horizon` and `rollouts`.
    """
    settings = EvaluateOptions(**options)
    device = choose_device(settings.device)
    if out is not None:
        check_folder(Path(out).expanduser())
    if not isinstance(data, str | PathLike | Transitions):
        raise InputError(
            "data", f"a value of type {type(data).__name__} is not a log", "Give a path, or a Transitions"
        )
    environment = None if settings.env is None else Environment(settings.env)
    time_limit = None if environment is None else environment.time_limit
    log = data if isinstance(data, Transitions) else load_log(data, time_limit)
    targets = load_policies(policies, device, **settings.policy_defaults)
    with progress_bars(progress) as stage, seeded(settings.seed, device):
        results = pipeline.run(log, targets, features, environment, settings, device, stage)
    if out is not None:
        save_results(results, out)
    return results


def collect(
    env: str,
    policies: PolicyLike | Iterable[PolicyLike],
    steps: int,
    *,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> Transitions:
    """Record `steps` transitions in the Gymnasium environment `env`, an equal share from each policy.

    `out` is an `.npz` or `.hdf5` file. `options` are those of `CommonOptions`, such as `epsilon` and `seed`.
    """
    settings = CommonOptions(**options)
    check_number("steps", steps, 1, whole=True)
    device = choose_device(settings.device)
    if out is not None:
        check_log_path(Path(out).expanduser())
    environment = Environment(env)
    targets = load_policies(policies, device, **settings.policy_defaults)
    with progress_bars(progress) as stage:
        log = simulation.record(
            environment, targets, steps, settings.seed, device, stage("Collecting", steps)
        )
    if out is not None:
        save_log(log, out)
    return log
