"""A whole evaluation, from a loaded log and policies to results."""

from dataclasses import asdict, replace

import gymnasium
import torch

from torch_ope import __version__
from torch_ope.data.environment import Environment
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.evaluation.estimate import estimate
from torch_ope.evaluation.results import LogSummary, PolicyResult, Results
from torch_ope.evaluation.rows import FeatureRows, group_size
from torch_ope.evaluation.simulation import true_value
from torch_ope.evaluation.sums import Estimator
from torch_ope.features.choices import Choices
from torch_ope.features.learned import LearnedFeatures
from torch_ope.features.setting import FeaturesLike, bases, feature_name
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.repair import Quantity
from torch_ope.options import EvaluateOptions
from torch_ope.policies.target import Target
from torch_ope.progress import Stage
from torch_ope.spaces import Spaces
from torch_ope.training.recipe import RECIPES

# Fixed features are often few and nearly exact, and lose by any more ridge than stability needs.
_FIXED_FEATURES_RIDGE = 1e-7
_WIDEST_BASIS = 16_385


@torch.no_grad()
def run(
    log: Transitions,
    spaces: Spaces,
    targets: list[Target],
    features: FeaturesLike,
    environment: Environment | None,
    options: EvaluateOptions,
    device: torch.device,
    stage: Stage,
) -> Results:
    """`log` must be in `spaces` already."""
    span = Horizon.of(options.horizon, options.gamma)
    quantity = Quantity.of(span, torch.as_tensor(log.rewards))
    estimator = Estimator(
        quantity,
        ridge=options.ridge or (None if isinstance(features, LearnedFeatures) else _FIXED_FEATURES_RIDGE),
        delta=options.delta,
        # With a column for each state and action, weights cancel and the plain fit is exact.
        reweight=options.reweight and features != "onehot",
        imagined_rows=RECIPES[options.effort].imagined_rows,
    )
    summary = LogSummary(log.source, spaces.env, len(log), len(log.first_rows), quantity.range)

    found: dict[str, PolicyResult] = {}
    advance = stage("Evaluating", len(targets))
    for basis, model, group in bases(features, targets, log, spaces, device):
        if basis.dim > _WIDEST_BASIS:
            cause = (
                f"with the actions they make {basis.dim} columns, and at most {_WIDEST_BASIS} are supported"
            )
            raise InputError("--features", cause, "Choose a narrower network")
        size = group_size(basis, len(log), estimator.reweight)
        for first in range(0, len(group), size):
            rows = FeatureRows(
                Choices(log, spaces.action, group[first : first + size], options.seed, device), basis
            )
            found |= {
                r.name: r for r in estimate(rows, model if options.imagine else None, estimator, advance)
            }

    if options.rollouts and environment is not None:
        advance = stage("Rolling out", len(targets))
        for target in targets:
            truth = true_value(environment, target, span, options.rollouts, options.seed, device)
            found[target.name] = replace(found[target.name], truth=truth)
            advance(1)

    settings = asdict(replace(options, device=str(device))) | {"features": feature_name(features)}
    if isinstance(features, LearnedFeatures):
        settings["training"] = features.training
    versions = {"torch_ope": __version__, "torch": str(torch.__version__), "gymnasium": gymnasium.__version__}
    return Results(tuple(found[target.name] for target in targets), summary, settings, versions)
