"""Training the transition model."""

import math
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding

from torch_ope.dynamics.examples import Examples
from torch_ope.dynamics.likelihoods import censored, gaussian
from torch_ope.dynamics.model import Prediction, TransitionModel
from torch_ope.dynamics.priorities import Priorities
from torch_ope.training.loop import STEPS_A_ROUND, Learner
from torch_ope.training.stepping import Named
from torch_ope.tuning import Tuning


def _beyond(errors: Tensor, slack: Tensor) -> Tensor:
    return errors - errors.clamp(-slack, slack)


class _PartLearner(Learner):
    """Trains the `network` that is part of a model. Each of its `members` has its own draws of rows."""

    name: str
    replayable = True

    def __init__(self, network: nn.Module, members: int, examples: Examples, tuning: Tuning) -> None:
        super().__init__()
        self.network, self._members, self._examples, self._tuning = network, members, examples, tuning
        self.device, self.decay = examples.inputs.device, tuning.model_decay
        self.priorities = Priorities(examples.own, len(examples.inputs), tuning.prioritised)

    def rates(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.parameters(), self._tuning.model_rate)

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
        return int(evidence.argmin())


class ModelLearner(_PartLearner):
    """For the ensemble, which gives the next state and any ending."""

    name = "model"
    network: TransitionModel

    def __init__(self, model: TransitionModel, examples: Examples, tuning: Tuning) -> None:
        super().__init__(model, model.network.shape.members, examples, tuning)

    def rates(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.network.network.parameters(), self._tuning.model_rate)

    def _errors(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's errors and predicted log noise on the known outcomes, and its loss on each ending."""
        given = self._examples
        inputs, targets, known, ends = (
            embedding(rows, table) for table in (given.inputs, given.targets, given.known, given.endings)
        )
        predicted: Prediction = self.network(inputs)
        ended, unexplained, reward = ends.unbind(-1)
        logits = predicted.ending_logit
        endings = binary_cross_entropy_with_logits(logits, unexplained.expand_as(logits), reduction="none")
        endings = endings * self.network.other_endings + ended * (predicted.last_reward - reward).square()
        return known * (predicted.mean - targets), known * predicted.log_noise, endings

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        rows, columns = inputs["rows"], self._examples.censored
        (errors, log_noise, endings), slack = self._errors(rows), embedding(rows, self._examples.slack)
        self.priorities.update(rows, _beyond(errors.detach(), slack).abs().mean(-1) + endings)
        each = (gaussian(errors, log_noise) * (slack == 0)).sum(-1)
        if len(columns):
            each = each + censored(*(x.index_select(-1, columns) for x in (errors, log_noise, slack))).sum(-1)
        loss = (inputs["weights"] * (each / errors.shape[-1] + endings)).mean()
        return loss, {self.name: loss}

    def _held_out_error(self) -> Tensor:
        """It also sets the model's noise."""
        rows = self._examples.held_out
        errors, log_noise, endings = self._errors(rows)
        errors = _beyond(errors.mean(0), self._examples.slack[rows])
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
        given = self._examples
        inputs, outcomes, known = (embedding(rows, x) for x in (given.inputs, given.outcomes, given.known))
        mean, log_noise = self._reward(inputs, outcomes[:, :-1])
        return known[:, -1] * (mean - outcomes[:, -1]), known[:, -1] * log_noise

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        errors, log_noise = self._errors(inputs["rows"][0])
        self.priorities.update(inputs["rows"], errors.abs())
        loss = (inputs["weights"] * gaussian(errors, log_noise)).mean()
        return loss, {self.name: loss}

    def _held_out_error(self) -> Tensor:
        return self._errors(self._examples.held_out)[0].abs().mean()
