"""Training the transition model."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from torch_ope import ranks
from torch_ope.dynamics.model import Prediction, TransitionModel
from torch_ope.features.learning.experience import Experience
from torch_ope.observations import flat, thinned, to_device
from torch_ope.training.loop import STEPS_A_ROUND, Learner
from torch_ope.training.stepping import Named

_RATE = 1e-2
_PROBE_ROWS = 8192


class ModelLearner(Learner):
    network: TransitionModel
    replayable = True

    def __init__(self, model: TransitionModel, experience: Experience) -> None:
        super().__init__()
        self.network, self.device, self._experience = model, experience.device, experience
        log, rewards = experience.log, experience.rewards
        self._states, following = map(flat, experience.observed(np.arange(len(rewards))))
        model.adapt(self._states, experience.actions, rewards, following, experience.live)
        outcomes = model.outcomes(torch.cat([following - self._states, rewards[:, None]], 1))
        self._outcomes = torch.where(experience.live[:, None], outcomes, 0.0)
        self._last_rewards, self._live = (rewards / model.reward_unit).float(), experience.live.float()
        self._training_rows = torch.as_tensor(experience.own, device=self.device)
        self._size = max(min(len(log) // 32, 512) // ranks.count(), 128)

    def rates(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.parameters(), _RATE)

    def _errors(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The errors and predicted log noise where the episode goes on, and the loss on its endings."""
        predicted: Prediction = self.network(self._states[rows], self._experience.actions[rows])
        ends = 1 - self._live[rows]
        endings = binary_cross_entropy_with_logits(predicted.ending_logit, ends)
        endings += (ends * (predicted.last_reward - self._last_rewards[rows]).square()).mean()
        live = self._live[rows, None]
        return live * (predicted.mean - self._outcomes[rows]), live * predicted.log_noise, endings

    def round(self) -> Iterator[Named]:
        places = torch.randint(len(self._training_rows), (STEPS_A_ROUND, self._size))
        return ({"rows": rows} for rows in self._training_rows[to_device(places.numpy(), self.device)])

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        errors, log_noise, endings = self._errors(inputs["rows"])
        noise = log_noise.exp()
        # Weighting by the noise (Seitzer et al., 2022) keeps the likelihood from giving up on hard rows.
        loss = (noise.detach() * ((errors / noise).square() / 2 + log_noise)).mean() + endings
        return loss, {"model": loss}

    def probe(self) -> tuple[Tensor, dict[str, float]]:
        rows = torch.as_tensor(thinned(self._experience.held_out, _PROBE_ROWS), device=self.device)
        errors, _, endings = self._errors(rows)
        error = errors.abs().mean() + endings
        return error, {"held_out/model": error.item()}

    @staticmethod
    def choose(evidence: Tensor) -> int:
        return int(evidence.argmin())
