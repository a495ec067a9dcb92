"""Training the two networks: the features, and the transition model."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn

from torch_ope import __version__, ranks
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.ensemble import EnsembleShape
from torch_ope.dynamics.examples import Examples
from torch_ope.dynamics.learner import ModelLearner, RewardLearner
from torch_ope.dynamics.model import TransitionModel, can_model
from torch_ope.dynamics.trained import TrainedModel
from torch_ope.errors import InputError
from torch_ope.features.agent_encoder import CopiedEncoder
from torch_ope.features.learned import OWN, Architecture, LearnedFeatures
from torch_ope.features.learning.experience import Experience
from torch_ope.features.learning.learner import FeatureLearner
from torch_ope.features.learning.objectives import objectives_of
from torch_ope.features.target_actions import TargetActions
from torch_ope.linear.horizon import Horizon
from torch_ope.modules import seeded
from torch_ope.options.jobs import TrainOptions
from torch_ope.pairing import paired, side_by_side
from torch_ope.policies.target import Target
from torch_ope.progress import Stage
from torch_ope.spaces import Spaces
from torch_ope.store import Saved, Store, digest
from torch_ope.training.loop import Learner, Record, copied, from_first_rank, run_loop
from torch_ope.training.stepping import own_stream

Weights = dict[str, Tensor]

FEWEST_ROWS = 100
# Each head costs a forward pass a round. The closed form serves the policies between them as well.
_MOST_HEADS = 16


class BegunModel(NamedTuple):
    """A transition model whose ensemble is trained. `finish` trains its reward too."""

    noisiness: float
    finish: Callable[[], TrainedModel]


class Trainer(NamedTuple):
    """Trains on one log. An interrupted training resumes from the `store`."""

    log: Transitions
    spaces: Spaces
    options: TrainOptions
    device: torch.device
    stage: Stage
    record: Record
    store: Store

    @property
    def can_model(self) -> bool:
        """Whether the log has steps between vectors to learn from."""
        return can_model(self.spaces) and not self.log.terminated.all() and len(self.log) >= FEWEST_ROWS

    @torch.inference_mode(False)
    @torch.enable_grad()
    def features(
        self,
        targets: list[Target],
        width: int | None,
        last: Weights,
        modelled: Callable[[], BegunModel | None],
        leaning: bool,
    ) -> LearnedFeatures:
        """The feature network for `targets`, continued from any `last` one.

        `width` is its last layer's. Once the inputs are checked, `modelled` gives any transition model.
        Features that are `leaning` on its rows are narrower, and train the less the better it is.
        """
        log, options, device = self.log, self.options, self.device
        objectives = objectives_of(options.objective)
        if len(log) < FEWEST_ROWS:
            cause = f"its {len(log)} transitions are too few to train on"
            raise InputError(log.source, cause, f"Log at least {FEWEST_ROWS}, or use --features agent")
        encoder = options.encoder if isinstance(options.encoder, str | None) else OWN
        own: Any = options.encoder if encoder == OWN else None
        tuning, span = options.tuning.for_log(len(log)), Horizon.of(options.horizon, options.gamma)
        *hidden, final = (
            round(each * (tuning.width_beside_model if leaning else 1)) for each in tuning.widths
        )
        shape = Architecture(self.spaces, (*hidden, width or final), encoder)
        heads = [
            targets[i] for i in np.linspace(0, len(targets) - 1, min(len(targets), _MOST_HEADS), dtype=int)
        ]
        # Every row has something to teach the network, even where the final fit will leave it out.
        tuning = replace(tuning, least_decision_weight=tuning.least_weight)
        experience = Experience(TargetActions(log, self.spaces.action, heads, options.seed, tuning, device))
        with seeded(options.seed, device), torch.no_grad():
            network = shape.network(targets[-1], device, options.finetune, own)
            learner = FeatureLearner(network, experience, objectives, span, tuning)

        names = ("finetune", "gamma", "horizon", "seed")
        training: dict[str, Any] = {name: np.asarray(getattr(options, name)).item() for name in names}
        training["objective"] = "+".join(objective.name for objective in objectives)
        training |= {"effort": str(options.effort), "policies": [head.name for head in heads]}
        training |= {"transitions": len(log), "torch_ope": __version__}
        begun = modelled()
        share = np.interp(begun.noisiness, (0, 1), tuning.rounds_beside_model) if begun and leaning else 1
        rounds = math.ceil(tuning.rounds * share)
        train = partial(self._run, "features", learner, rounds, last, training, *experience.choices)
        with paired(device, begun is not None):
            steps, model = side_by_side([train, begun.finish if begun else lambda: None])
        if isinstance(network.encoder, CopiedEncoder):
            network.encoder.sign()
        training["steps_kept"] = {"features": steps} | ({"model": model.steps} if model else {})
        return LearnedFeatures(shape, training, _weights(learner), model=model, encoder=own)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def model(self, last: Weights) -> BegunModel | None:
        """The transition model, where there can be one, continued from any `last` one."""
        if not self.can_model:
            return None
        log, size = self.log, flatdim(self.spaces.observation)
        tuning = self.options.tuning.for_log(len(log)).for_states(size)
        shape = EnsembleShape(tuning.members, tuning.model_widths)
        with seeded(self.options.seed, self.device), torch.no_grad():
            model = TransitionModel(self.spaces, shape).to(self.device)
            examples = Examples(model, log, self.device)
        learner, rewards = ModelLearner(model, examples, tuning), RewardLearner(model, examples, tuning)
        steps = self._run(learner.name, learner, tuning.model_rounds, last, self.options.seed)
        noisiness = TrainedModel(shape, model.state_dict()).noisiness
        rounds = math.ceil(np.interp(noisiness, (0, 1), tuning.reward_rounds) * tuning.model_rounds)

        @torch.inference_mode(False)
        @torch.enable_grad()
        def finish() -> TrainedModel:
            self._run(rewards.name, rewards, rounds, last, self.options.seed, examples.table)
            return TrainedModel(shape, _weights(learner), steps)

        return BegunModel(noisiness, finish)

    def _run(
        self, name: str, learner: Learner, rounds: int, last: Weights, settings: object, *inputs: Tensor
    ) -> int:
        """Its key changes with anything that would change the training, so that only the same one resumes."""
        if _continue(learner.network, last):
            rounds = math.ceil(self.options.tuning.continued_share * rounds)
        options, advance = self.options, self.stage(f"Training {name}", rounds)
        key = digest(
            (settings, options.tuning, ranks.count()), (*inputs, *learner.network.state_dict().values())
        )
        with own_stream(self.device):
            return run_loop(
                learner, rounds, options.tuning.whiten, options.seed, self.store, key, self.record, advance
            )


@torch.no_grad()
def _continue(network: nn.Module, last: Weights) -> bool:
    """Start `network` from the `last` weights, if they fit. Its scales and limits stay the new log's."""
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    if fit := all(name in last and last[name].shape == weight.shape for name, weight in trained.items()):
        for name, weight in trained.items():
            weight.copy_(last[name])
    return fit


def _weights(learner: Learner) -> Weights:
    return from_first_rank(Saved(None, copied(learner.network))).tensors
