"""A whole evaluation, from a loaded log and policies to results."""

from collections.abc import Callable
from dataclasses import asdict, replace

import gymnasium
import torch

from torch_ope import __version__
from torch_ope.data.environment import Environment
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.evaluation.agreement import conform
from torch_ope.evaluation.estimate import estimate
from torch_ope.evaluation.repair import Quantity
from torch_ope.evaluation.results import LogSummary, PolicyResult, Results
from torch_ope.evaluation.rows import FeatureRows
from torch_ope.evaluation.simulation import true_value
from torch_ope.features.choice import FeaturesLike, bases, feature_name
from torch_ope.linear.horizon import Horizon
from torch_ope.options import EvaluateOptions
from torch_ope.policies.target import Target

Stage = Callable[[str, float], Callable[[float], None]]
"""Opens a stage of work from its name and size, and returns a function that is told of each part done."""

_WIDEST_BASIS = 16_385


@torch.no_grad()
def run(
    log: Transitions,
    targets: list[Target],
    features: FeaturesLike,
    environment: Environment | None,
    options: EvaluateOptions,
    device: torch.device,
    stage: Stage,
) -> Results:
    if options.rollouts and environment is None:
        environment = _logged_environment(log)
    log, spaces = conform(log, targets, environment, device)
    span = Horizon.of(options.horizon, options.gamma)
    quantity = Quantity(span, min(float(log.rewards.min()), 0.0), max(float(log.rewards.max()), 0.0))
    summary = LogSummary(log.source, spaces.env, len(log), len(log.first_rows), quantity.range)

    found: dict[str, PolicyResult] = {}
    advance = stage("Evaluating", len(targets))
    for basis, group in bases(features, targets, log, spaces, device):
        if basis.dim > _WIDEST_BASIS:
            cause = (
                f"with the actions they make {basis.dim} columns, and at most {_WIDEST_BASIS} are supported"
            )
            raise InputError("--features", cause, "Choose a narrower network")
        # Policies share one pass and one factorisation, as far as their d×d matrices fit in memory.
        size = min(max(2**25 // basis.dim**2, 1), 32)
        for first in range(0, len(group), size):
            rows = FeatureRows(log, spaces.action, basis, group[first : first + size], options.seed, device)
            found |= {r.name: r for r in estimate(rows, quantity, options.ridge, options.delta, advance)}

    if options.rollouts and environment is not None:
        advance = stage("Rolling out", len(targets))
        for target in targets:
            truth = true_value(environment, target, span, options.rollouts, options.seed, device)
            found[target.name] = replace(found[target.name], truth=truth)
            advance(1)

    settings = asdict(replace(options, device=str(device))) | {"features": feature_name(features)}
    versions = {"torch_ope": __version__, "torch": str(torch.__version__), "gymnasium": gymnasium.__version__}
    return Results(tuple(found[target.name] for target in targets), summary, settings, versions)


def _logged_environment(log: Transitions) -> Environment:
    # Only an id that is already registered is taken from a file: Gymnasium would import "module:id".
    if log.spaces is None or log.spaces.env is None or log.spaces.env not in gymnasium.registry:
        raise InputError("--rollouts", f"{log.source} names no environment to run", "Pass --env ID")
    return Environment(log.spaces.env)
