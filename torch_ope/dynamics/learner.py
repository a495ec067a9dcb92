"""Training the transition model."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding
from torch.special import log_ndtr

from torch_ope import ranks
from torch_ope.data.blocks import BLOCK_ROWS, rows_of, sampled_blocks
from torch_ope.data.transitions import Transitions
from torch_ope.dynamics.model import Prediction, TransitionModel
from torch_ope.dynamics.priorities import Priorities
from torch_ope.observations import flat, thinned, to_device, to_tensors
from torch_ope.training.loop import STEPS_A_ROUND, Learner
from torch_ope.training.stepping import Named
from torch_ope.tuning import Tuning

_PROBE_ROWS = 8192
_LEAST_MASS = 1e-6
# Training draws about a million rows in all, and holds their states in float64.
_MOST_BLOCKS, _FEWEST_BLOCKS, _RESIDENT_BYTES = 128, 25, 2**28


def _likelihood(errors: Tensor, log_noise: Tensor) -> Tensor:
    """A Gaussian's, weighted by the noise (Seitzer et al., 2022) so that it does not give up on hard rows."""
    noise = log_noise.exp()
    return noise.detach() * ((errors / noise).square() / 2 + log_noise)


def _censored_likelihood(errors: Tensor, log_noise: Tensor, slack: Tensor) -> Tensor:
    """The same for targets that are known only to within `slack`, as in a Tobit model. It is 0 for others."""
    noise = log_noise.exp()
    # In float32, its gradient overflows far out in the tail.
    near, far = (log_ndtr(((end - errors.abs()) / noise).double()) for end in (slack, -slack))
    return -noise.detach() * (near + (_LEAST_MASS - (far - near).expm1()).log()).float() * (slack > 0)


def _beyond(errors: Tensor, slack: Tensor) -> Tensor:
    return errors - errors.clamp(-slack, slack)


class ModelLearner(Learner):
    """Each member learns from its own draws of the log's rows, or of a sample of a large log's."""

    network: TransitionModel
    replayable = True

    def __init__(
        self, model: TransitionModel, log: Transitions, tuning: Tuning, device: torch.device
    ) -> None:
        super().__init__()
        self.network, self.device, self._tuning, self.decay = model, device, tuning, tuning.model_decay
        fitting = _RESIDENT_BYTES // (8 * model.states.dim * BLOCK_ROWS)
        rows = rows_of(sampled_blocks(log, min(max(fitting, _FEWEST_BLOCKS), _MOST_BLOCKS)), log)
        states, following = (
            flat(to_tensors(x[rows], device)) for x in (log.observations, log.next_observations)
        )
        actions, rewards, live = (
            to_device(x[rows], device) for x in (log.actions, log.rewards, ~log.terminated)
        )
        stepped = model.adapt(states, actions, rewards, following, live)

        self._inputs = model.inputs(states, actions)
        # An ending's reward is often unlike the others, so it has an output of its own.
        self._known = torch.cat([stepped[:, None].expand_as(states), live[:, None]], 1).float()
        outcomes = model.outcomes(torch.cat([following - states, rewards[:, None]], 1))
        self._outcomes = torch.where(self._known > 0, outcomes, 0.0)
        offsets, self._slack = (self._known * part for part in model.censoring(following))
        self._targets = self._outcomes + offsets
        self._censored = self._slack.any(0).nonzero()[:, 0]
        self._endings = torch.stack([~live, ~stepped, rewards / model.reward_unit], 1).float()
        seen, held_out = (np.flatnonzero(log.held_out[rows] == held) for held in (False, True))
        own = to_device(np.array_split(seen, ranks.count())[ranks.rank()], device)
        self.priorities = Priorities(own, len(rows), tuning.prioritised)
        self._held_out = to_device(thinned(held_out, _PROBE_ROWS).copy(), device)
        self._size = model.network.shape.members, max(min(len(log) // 32, 512) // ranks.count(), 128)

    def rates(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.parameters(), self._tuning.model_rate)

    def _errors(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's errors and predicted log noise on the known outcomes, and its loss on each ending."""
        inputs, outcomes, known, ends = (
            embedding(rows, table) for table in (self._inputs, self._targets, self._known, self._endings)
        )
        predicted: Prediction = self.network(inputs)
        ended, unexplained, reward = ends.unbind(-1)
        logits = predicted.ending_logit
        endings = binary_cross_entropy_with_logits(logits, unexplained.expand_as(logits), reduction="none")
        endings = endings * self.network.other_endings + ended * (predicted.last_reward - reward).square()
        return known * (predicted.mean - outcomes), known * predicted.log_noise, endings

    def _reward_errors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The same for the network that reads the reward from the whole step."""
        inputs, outcomes, known = (embedding(rows, x) for x in (self._inputs, self._outcomes, self._known))
        mean, log_noise = self.network.reward(inputs, outcomes[:, :-1])
        return known[:, -1] * (mean - outcomes[:, -1]), known[:, -1] * log_noise

    def round(self) -> Iterator[Named]:
        drawn = self.priorities.draw(STEPS_A_ROUND, *self._size)
        return ({"rows": rows, "weights": weights} for rows, weights in zip(*drawn, strict=True))

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        rows, weights = inputs["rows"], inputs["weights"]
        (errors, log_noise, endings), slack = self._errors(rows), embedding(rows, self._slack)
        self.priorities.update(rows, _beyond(errors.detach(), slack).abs().mean(-1) + endings)
        each = (_likelihood(errors, log_noise) * (slack == 0)).sum(-1)
        if len(self._censored):
            censored = [x.index_select(-1, self._censored) for x in (errors, log_noise, slack)]
            each = each + _censored_likelihood(*censored).sum(-1)
        of_rewards = weights[0] * _likelihood(*self._reward_errors(rows[0]))
        loss = (weights * (each / errors.shape[-1] + endings)).mean() + of_rewards.mean()
        return loss, {"model": loss}

    def probe(self) -> tuple[Tensor, dict[str, float]]:
        # Only the first rank's state is saved, just after this.
        self.priorities.gather()
        errors, log_noise, endings = self._errors(self._held_out)
        errors = _beyond(errors.mean(0), self._slack[self._held_out])
        noise = log_noise.mean(0).exp().nan_to_num(1.0)
        self.network.calibrate_noise(errors.nan_to_num(), noise, self._tuning.noisy_error)
        of_rewards = self._reward_errors(self._held_out)[0]
        error = torch.column_stack([errors, of_rewards]).abs().mean() + endings.mean()
        return error.nan_to_num(math.inf), {"held_out/model": error.item()}

    def has_settled(self, evidence: Tensor) -> bool:
        return bool(evidence < self._tuning.settled_error)

    @staticmethod
    def choose(evidence: Tensor) -> int:
        return int(evidence.argmin())
