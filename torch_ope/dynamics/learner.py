"""Training the transition model."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from torch_ope.dynamics.examples import Columns, Examples
from torch_ope.dynamics.likelihoods import censored, gaussian
from torch_ope.dynamics.model import Prediction, TransitionModel
from torch_ope.dynamics.priorities import Priorities
from torch_ope.training.loop import STEPS_A_ROUND, Learner
from torch_ope.training.stepping import Named
from torch_ope.tuning import Tuning

# On a noisy task an early snapshot, taken at a high rate, can win by this ratio through chance alone.
_WORSE = 1.03


def _beyond(errors: Tensor, slack: Tensor) -> Tensor:
    return (errors.abs() - slack).relu_()


class _PartLearner(Learner):
    """Trains the `network` that is part of a model. Each of its `members` has its own draws of rows."""

    name: str
    replayable = True

    def __init__(self, network: nn.Module, members: int, examples: Examples, tuning: Tuning) -> None:
        super().__init__()
        self.network, self._members, self._examples, self._tuning = network, members, examples, tuning
        self.device, self.decay = examples.table.device, tuning.model_decay
        self.priorities = Priorities(examples.own, len(examples.table), tuning.prioritised)

    def rates(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.parameters(), self._tuning.model_rate)

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        """Its generator is its own, so that it can train beside another learner."""
        return nullcontext(self.priorities.generator.manual_seed(int(seed)))

    def round(self) -> Iterator[Named]:
        drawn = self.priorities.draw(STEPS_A_ROUND, self._members, self._examples.batch)
        return ({"rows": rows, "weights": weights} for rows, weights in zip(*drawn, strict=True))

    def _held_out_error(self) -> Tensor:
        raise NotImplementedError

    def probe(self) -> tuple[Tensor, dict[str, float]]:
        # Only the first rank's state is saved, just after this.
        self.priorities.gather()
        error = self._held_out_error()
        return error.nan_to_num(math.inf), {f"held_out/{self.name}": error.item()}

    def has_settled(self, evidence: Tensor) -> bool:
        return bool(evidence < self._tuning.settled_error)

    @staticmethod
    def choose(evidence: Tensor) -> int:
        """The latest snapshot that is not clearly worse than the best."""
        return int((evidence <= _WORSE * evidence.min()).nonzero().max())


class ModelLearner(_PartLearner):
    """For the ensemble, which gives the next state and any ending."""

    name = "model"
    network: TransitionModel

    def __init__(self, model: TransitionModel, examples: Examples, tuning: Tuning) -> None:
        super().__init__(model, model.network.shape.members, examples, tuning)
        self._other_endings = bool(model.other_endings)

    def rates(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.network.network.parameters(), self._tuning.model_rate)

    def _errors(self, given: Columns) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's errors and predicted log noise on the known outcomes, and its loss on each ending."""
        predicted: Prediction = self.network(given.inputs)
        ended, unexplained, reward = given.endings.unbind(-1)
        endings = ended * (predicted.last_reward - reward).square()
        if self._other_endings:
            logits = predicted.ending_logit
            endings += binary_cross_entropy_with_logits(
                logits, unexplained.expand_as(logits), reduction="none"
            )
        return given.known * (predicted.mean - given.targets), given.known * predicted.log_noise, endings

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        given, columns = self._examples.at(inputs["rows"]), self._examples.censored
        (errors, log_noise, endings), slack = self._errors(given), given.slack
        each = gaussian(errors, log_noise)
        if len(columns):
            known_within = censored(*(x.index_select(-1, columns) for x in (errors, log_noise, slack)))
            each = (each * (slack == 0)).index_add(-1, columns, known_within)
        loss = (inputs["weights"] * (each.mean(-1) + endings)).mean()
        with torch.no_grad():
            self.priorities.update(inputs["rows"], _beyond(errors, slack).mean(-1) + endings)
        return loss, {self.name: loss}

    def _held_out_error(self) -> Tensor:
        """It also sets the model's noise."""
        given = self._examples.at(self._examples.held_out)
        errors, log_noise, endings = self._errors(given)
        errors = _beyond(errors.mean(0), given.slack).copysign(errors.mean(0))
        noise = log_noise.mean(0).exp().nan_to_num(1.0)
        self.network.calibrate_noise(errors.nan_to_num(), noise, self._tuning.noisy_error)
        return errors.abs().mean() + endings.mean()


class RewardLearner(_PartLearner):
    """For the networks that read the reward from the whole step."""

    name = "rewards"

    def __init__(self, model: TransitionModel, examples: Examples, tuning: Tuning) -> None:
        parts = {name: model.get_submodule(name) for name in ("rewards", "potential")}
        super().__init__(nn.ModuleDict(parts), 1, examples, tuning)
        self._reward = model.reward

    def _errors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        given = self._examples.at(rows)
        mean, log_noise = self._reward(given.inputs, given.outcomes[:, :-1])
        known = given.known[:, -1]
        return known * (mean - given.outcomes[:, -1]), known * log_noise

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        errors, log_noise = self._errors(inputs["rows"][0])
        self.priorities.update(inputs["rows"], errors.abs())
        loss = (inputs["weights"] * gaussian(errors, log_noise)).mean()
        return loss, {self.name: loss}

    def _held_out_error(self) -> Tensor:
        return self._errors(self._examples.held_out)[0].abs().mean()
