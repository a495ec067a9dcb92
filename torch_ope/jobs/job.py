"""What the jobs share: loading a log and policies that agree, and training features for them."""

from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from torch_ope import ranks
from torch_ope.data.environment import Environment
from torch_ope.data.sources import LogLike, read_log
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.ensemble import EnsembleShape
from torch_ope.dynamics.trained import TrainedModel
from torch_ope.engine.pipeline import Pipeline
from torch_ope.engine.training import FEWEST_ROWS, BegunModel, Trainer, Weights
from torch_ope.errors import InputError
from torch_ope.features.learned import FILE_NAME, LearnedFeatures, load_features, save_features
from torch_ope.features.representation import TABLES, Part, Representation, parse
from torch_ope.files import check_folder
from torch_ope.jobs.table_support import (
    has_many_actions_a_state,
    is_small_table,
    learned_features,
    table_covers,
)
from torch_ope.linear.horizon import Horizon
from torch_ope.modules import choose_device, seeded
from torch_ope.options.jobs import EvaluateOptions, TrainOptions
from torch_ope.policies.agreement import conform
from torch_ope.policies.loading import load_policies
from torch_ope.policies.target import Target
from torch_ope.progress import Stage
from torch_ope.report.training_curves import training_curves
from torch_ope.results import with_tuples
from torch_ope.spaces import Spaces
from torch_ope.store import Saved, Store

Networks = Store[LearnedFeatures]


def kept_networks(folder: Path | None, context: object) -> Networks:
    """The store in `folder` of the feature networks that were trained in `context`."""
    return Store(folder, context, load_features, save_features)


_LEARNED, _NONE_KEPT = Part("learned"), kept_networks(None, None)


@dataclass(frozen=True, eq=False)
class Job:
    """A log and policies that are loaded, and agree on their spaces."""

    log: Transitions
    spaces: Spaces
    targets: list[Target]
    environment: Environment | None
    settings: TrainOptions
    device: torch.device
    models: dict[object, TrainedModel] = field(default_factory=dict)
    # The networks from an earlier state of a growing log, which training continues.
    last: Representation | None = None
    # Whether learned features will be judged without imagined rows too, and so cannot lean on the model.
    in_full: bool = False

    def _lender(self, name: str | None) -> Target:
        named = [target for target in self.targets if name in (None, target.name, Path(target.source).stem)]
        options = {key: getattr(self.settings, key) for key in ("normalizer", "factory", "allow_code")}
        return (named or load_policies(name or "", self.device, **options))[-1]

    def resolve(self, *settings: object) -> list[Representation]:
        """What each `features` setting means for this job. Their learned parts are still to be trained."""
        trains = self.settings.encoder is not None or self.settings.objective != TrainOptions.objective

        def automatic() -> str:
            span = Horizon.of(self.settings.horizon, self.settings.gamma)
            if not trains and has_many_actions_a_state(self.log, self.spaces):
                return "states"
            tabular = not trains and is_small_table(self.log, self.spaces)
            covered = tabular and table_covers(self.log, self.spaces, self.targets, span, self.device)
            exact = covered or (tabular and len(self.log) < FEWEST_ROWS)
            return "onehot" if exact else learned_features(self.log, self.spaces)

        with seeded(self.settings.seed, self.device):
            found = [parse(automatic() if one in (None, "auto") else one, self._lender) for one in settings]
        if trains and not any(features.needs_training for features in found):
            cause = "--objective, --encoder and --finetune shape training, but these features are not trained"
            raise InputError("--features", cause, "Leave those out, or use --features learned")
        return found

    def check(self, features: Representation, pipeline: Pipeline) -> None:
        """Fail now if `features` cannot serve, and not after a long wait. A learned part always can."""
        if fixed := tuple(part for part in features.parts if not part.needs_training):
            with seeded(self.settings.seed, self.device):
                pipeline.basis(self.targets, replace(features, parts=fixed))

    def _wants_model(self, learned: bool) -> bool:
        wanted = learned if self.settings.imagine is None else self.settings.imagine
        return wanted and getattr(self.settings, "reweight", True)

    def _quiet_trainer(self, stage: Stage) -> Trainer:
        return Trainer(self.log, self.spaces, self.settings, self.device, stage, lambda *_: None, Store(None))

    def can_imagine(self, features: Representation, stage: Stage) -> bool:
        """Whether a transition model can be trained on this log, and its rows be fitted with `features`."""
        weighted = getattr(self.settings, "reweight", True) and features.alone != "onehot"
        return weighted and self._quiet_trainer(stage).can_model

    def shared_model(self, stage: Stage, kept: Store[Saved], key: str) -> TrainedModel:
        """The model that all this log's features get from now on. It is trained unless it is `kept`."""

        def train() -> Saved:
            model = self._model(stage)
            assert model is not None
            return Saved([model.shape._asdict(), model.steps], model.weights)

        (shape, steps), weights = kept.once(key, train)
        model = TrainedModel(EnsembleShape(**with_tuples(shape)), weights, steps)
        self.models[self.log, self.settings.seed, self.settings.tuning] = model
        return model

    def _begun(self, trainer: Trainer) -> BegunModel | None:
        """Trained once, for all the features that this log is given."""
        key = self.log, self.settings.seed, self.settings.tuning
        if model := self.models.get(key):
            return BegunModel(model.noisiness, lambda: model)
        begun = trainer.model(self.last.model.weights if self.last and self.last.model else {})
        return begun and BegunModel(begun.noisiness, lambda: self.models.setdefault(key, begun.finish()))

    def _model(self, stage: Stage) -> TrainedModel | None:
        begun = self._begun(self._quiet_trainer(stage))
        return begun and begun.finish()

    def _last_weights(self, part: Part) -> Weights:
        earlier = self.last.parts if self.last else ()
        alike = (p for p in earlier if (p.kind, p.argument, p.size) == (part.kind, part.argument, part.size))
        return next((each.network.weights for each in alike), {})

    def training(self, part: Part) -> TrainOptions:
        """The options that a learned part is trained with."""
        return replace(self.settings.only(TrainOptions), objective=part.argument or self.settings.objective)

    def train(self, stage: Stage, folder: Path | None, part: Part = _LEARNED) -> LearnedFeatures:
        settings = self.training(part)
        store = Store[Saved](None if settings.has_own_code else folder, folder and self.log.digest)
        with training_curves(folder) as record:
            trainer = Trainer(self.log, self.spaces, settings, self.device, stage, record, store)
            modelled = self._wants_model(True) and trainer.can_model
            features = trainer.features(
                self.targets,
                part.size,
                self._last_weights(part),
                lambda: self._begun(trainer) if modelled else None,
                leaning=modelled and not self.in_full,
            )
        if folder is not None:
            save_features(features, folder / FILE_NAME)
        store.drop(*store.keys())
        return features

    def trained(
        self, features: Representation, stage: Stage, folder: Path | None, kept: Networks = _NONE_KEPT
    ) -> Representation:
        """`features` with each learned part trained into `folder`, unless it is among those `kept`."""
        parts = list(features.parts)
        for number, place in enumerate(i for i, part in enumerate(parts) if part.needs_training):
            own = folder / str(number + 1) if folder and number else folder
            store = _NONE_KEPT if self.training(parts[place]).has_own_code else kept
            network = store.once(str(number), partial(self.train, stage, own, parts[place]))
            parts[place] = replace(parts[place], network=network)
        features = replace(features, parts=tuple(parts))
        model = next((learned.model for learned in features.learned if learned.model), None)
        if features.alone in TABLES or not self._wants_model(model is not None):
            return features
        return replace(features, model=model or self._model(stage))

    def pipeline(self, settings: EvaluateOptions) -> Pipeline:
        return Pipeline(self.log, self.spaces, self.environment, settings, self.device)


class Inputs:
    """A log as it was read, waiting for its policies. Only the first rank has a `folder` to write to."""

    def __init__(self, data: LogLike, settings: TrainOptions, out: str | PathLike[str] | None) -> None:
        self.settings, self.device = settings, choose_device(settings.device)
        self.folder = None if out is None or ranks.rank() else Path(out).expanduser()
        if self.folder is not None:
            check_folder(self.folder)
        self._environment = None if settings.env is None else Environment(settings.env)
        self.log = read_log(data, settings, self._environment, settings.seed)
        if getattr(settings, "rollouts", 0) and self._environment is None:
            self._environment = Environment.of_log(self.log, "--rollouts")

    def load(self, policies: Any) -> list[Target]:
        return load_policies(policies, self.device, **self.settings.policy_defaults)

    def job(self, targets: list[Target]) -> Job:
        with seeded(self.settings.seed, self.device):
            log, spaces, targets = conform(self.log, targets, self._environment, self.settings, self.device)
        if ranks.count() > 1:
            options = replace(self.settings, starts=None, factory=None, device=None, normalizer=None)
            ranks.check_alike((log.digest, options, [(target.name, target.step) for target in targets]))
        return Job(log, spaces, targets, self._environment, self.settings, self.device)
