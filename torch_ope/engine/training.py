"""A whole training, from a loaded log and policies to `LearnedFeatures`."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from torch_ope import __version__, ranks
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.learner import ModelLearner
from torch_ope.dynamics.model import can_model
from torch_ope.errors import InputError
from torch_ope.features.agent_encoder import AgentEncoder
from torch_ope.features.learned import Architecture, LearnedFeatures, Networks
from torch_ope.features.learning.experience import Experience
from torch_ope.features.learning.learner import FeatureLearner
from torch_ope.features.learning.objectives import OBJECTIVES
from torch_ope.features.target_actions import Choices
from torch_ope.linear.horizon import Horizon
from torch_ope.modules import seeded
from torch_ope.options.jobs import TrainOptions
from torch_ope.policies.target import Target
from torch_ope.progress import Stage
from torch_ope.spaces import Spaces
from torch_ope.training.loop import Learner, Record, copied, run_loop
from torch_ope.training.stepping import own_stream
from torch_ope.tuning import RECIPES

FEWEST_ROWS = 100
# Each head costs a forward pass a round. The closed form serves the policies between them as well.
_MOST_HEADS = 16


def _check(log: Transitions, options: TrainOptions) -> None:
    for name in options.objective.split("+"):
        if name not in OBJECTIVES:
            remedy = f"Use {', '.join(OBJECTIVES)}, or several joined by +"
            raise InputError("--objective", f"'{name}' is not an objective", remedy)
    if len(log) < FEWEST_ROWS:
        cause = f"its {len(log)} transitions are too few to train on"
        raise InputError(log.source, cause, f"Log at least {FEWEST_ROWS}, or use --features agent")


def _fingerprint(experience: Experience, networks: Networks, settings: object) -> str:
    """Changes with anything that would change the training, so that only the same one resumes."""
    digest = hashlib.sha256(f"{settings} {experience.log.digest} {ranks.count()}".encode())
    for tensor in (*experience.choices, *networks.state_dict().values()):
        digest.update(tensor.cpu().double().contiguous().flatten().numpy().data)
    return digest.hexdigest()[:16]


@torch.inference_mode(False)
@torch.enable_grad()
def train_features(
    log: Transitions,
    spaces: Spaces,
    targets: list[Target],
    options: TrainOptions,
    device: torch.device,
    stage: Stage,
    record: Record,
    folder: Path | None,
    width: int | None,
) -> tuple[LearnedFeatures, list[Path]]:
    """`width` is the last layer's. Also returns the checkpoints in `folder`, to be removed afterwards."""
    _check(log, options)
    recipe, span = RECIPES[options.effort].for_log(len(log)), Horizon.of(options.horizon, options.gamma)
    recipe = replace(recipe, widths=(*recipe.widths[:-1], width or recipe.widths[-1]))
    modelled = can_model(spaces) and not log.terminated.all()
    shape = Architecture(spaces, recipe.widths, recipe.model_widths if modelled else (), options.encoder)
    heads = [targets[i] for i in np.linspace(0, len(targets) - 1, min(len(targets), _MOST_HEADS), dtype=int)]
    experience = Experience(Choices(log, spaces.action, heads, options.seed, device), modelled)

    with seeded(options.seed, device), torch.no_grad():
        networks = Networks(shape, targets[-1], device, options.finetune)
        learners: dict[str, tuple[Learner, int]] = {
            "features": (
                FeatureLearner(networks.features, experience, options.objective, span),
                recipe.rounds,
            )
        }
        if networks.model is not None:
            learners["model"] = ModelLearner(networks.model, experience), recipe.model_rounds

    names = ("effort", "objective", "finetune", "gamma", "horizon", "seed")
    training: dict[str, Any] = {name: np.asarray(getattr(options, name)).item() for name in names}
    training |= {"policies": [head.name for head in heads], "transitions": len(log), "torch_ope": __version__}
    checkpoints = {}
    if folder is not None:
        fingerprint = _fingerprint(experience, networks, (training, recipe, options.encoder))
        checkpoints = {name: folder / f"resume-{fingerprint}-{name}.safetensors" for name in learners}
    with own_stream(device):
        training["steps_kept"] = {
            name: run_loop(
                learner,
                rounds,
                options.seed,
                checkpoints.get(name),
                record,
                stage(f"Training {name}", rounds),
            )
            for name, (learner, rounds) in learners.items()
        }
    if isinstance(networks.features.encoder, AgentEncoder):
        networks.features.encoder.sign()
    # Ranks on unlike hardware round differently, and must still end with the same network.
    weights = safetensors.torch.load(ranks.from_first(safetensors.torch.save(copied(networks))))
    return LearnedFeatures(shape, training, weights), list(checkpoints.values())
