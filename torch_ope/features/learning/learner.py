"""Training the feature network on a mix of objectives, and judging it by its closed form."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torch_ope import ranks
from torch_ope.errors import InputError
from torch_ope.features.agent_encoder import CopiedEncoder
from torch_ope.features.learning.experience import SEGMENT, Experience
from torch_ope.features.learning.objectives import Objective, Step, TemporalDifference, ValueProblem
from torch_ope.features.network import FeatureNetwork
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, relative_fit
from torch_ope.linear.selection import bellman_regrets
from torch_ope.observations import keyed, thinned, to_device, to_tensors
from torch_ope.training.loop import STEPS_A_ROUND, Learner
from torch_ope.training.stepping import Named
from torch_ope.tuning import Tuning

_PROBE_RIDGE = 1e-2
_PROBE_STARTS = 512
# Held-out scores are noisy, and an early snapshot was taken at a high rate, so it must win by these ratios.
_WORSE_SCORE, _WORSE_ERROR = 3.0, 1.25


class FeatureLearner(Learner):
    network: FeatureNetwork

    def __init__(
        self,
        network: FeatureNetwork,
        experience: Experience,
        kinds: list[type[Objective]],
        span: Horizon,
        tuning: Tuning,
    ) -> None:
        super().__init__()
        self.network, self.device, self._experience = network, experience.device, experience
        self._tuning = tuning
        # The bounds use the held-out rows, so not even a scale is taken from those.
        seen = to_device(experience.seen, self.device)
        log, rewards = experience.log, experience.rewards[seen]
        sample = experience.batch(4096, experience.seen)
        network.encoder.adapt(sample.observations)
        network.actions.adapt(experience.actions[seen])

        self._quantity = Quantity.of(span, rewards)
        self._gamma = min(span.matching_gamma, tuning.training_gamma)
        discounted = Horizon(None, self._gamma)
        unit = 0.3 * discounted.length * rewards.square().mean().sqrt().item() or 1.0
        problem = ValueProblem(len(experience.policies.targets), Quantity.of(discounted, rewards), unit)
        self._objectives = [kind(network, problem) for kind in kinds]
        self.objectives = nn.ModuleList(self._objectives).to(self.device)

        # A closed form waits for the device, and so may a user's code.
        self._plain = kinds == [TemporalDifference]
        self.replayable = self._plain and not isinstance(network.encoder, CopiedEncoder)

        self._rows, self._own_rows = (
            max(min(len(log) // 16, 1024) // shares, 256) // (2 * SEGMENT) * 2 * SEGMENT
            for shares in (1, ranks.count())
        )
        self._starts = to_tensors(thinned(log.starts, _PROBE_STARTS), self.device)

    def rates(self) -> dict[nn.Parameter, float]:
        return {
            parameter: self._tuning.agent_rate
            if name.startswith("network.encoder.agent.")
            else self._tuning.rate
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def round(self) -> Iterator[Named]:
        self._batch = batch = self._experience.batch(self._own_rows, self._experience.own)
        columns = {f"observed {key}": part for key, part in keyed(batch.observations).items()}
        columns["actions"] = batch.actions
        with torch.no_grad():
            for objective in self._objectives:
                columns |= objective.prepare(self.network, batch)
        order = torch.cat([torch.randperm(self._own_rows) for _ in range(STEPS_A_ROUND // 2)])
        for rows in to_device(order.numpy(), self.device).chunk(STEPS_A_ROUND):
            inputs = {name: column.index_select(0, rows) for name, column in columns.items()}
            yield inputs | ({} if self._plain else {"policy": torch.randint(len(batch.choices), ())})

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        observed = {key: inputs[f"observed {key}"] for key in keyed(self._batch.observations)}
        step = Step(self.network, observed.get("", observed), inputs, self._batch)
        terms = {objective.name: objective.loss(step) for objective in self._objectives}
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim or not term.requires_grad:
                cause = "its loss is not one number with a gradient"
                raise InputError(f"objective {name}", cause, "Return a mean over step.features or step.pairs")
        return torch.stack([o.weight * terms[o.name] for o in self._objectives]).sum(), terms

    def probe(self) -> tuple[Tensor, dict[str, float]]:
        """Fit a sample of the training rows in closed form. The evidence is its held-out Q and TD errors."""
        experience, network = self._experience, self.network
        nu0 = network.expected(self._starts, experience.policies.at(self._starts, 4, 0)).mean(1)
        seen = experience.batch(4 * self._rows, experience.seen)
        held = experience.batch(2 * self._rows, experience.held_out)
        (phi, next_phi), (held_phi, held_next_phi) = seen.features(network), held.features(network)
        evidence, figures = [], {}
        for k, target in enumerate(experience.policies.targets):
            moments = Moments.of(phi, next_phi[k, None], seen.rewards, seen.links.weight[k])
            fit = relative_fit(moments, network.indicators, _PROBE_RIDGE)
            if (value := self._quantity.values(fit, nu0[k, None])[0]) is not None:
                figures[f"estimate/{target.name}"] = (
                    self._quantity.clip(value) + experience.offset * self._quantity.span.length
                )
            weights = fit.q_weights(gamma=self._gamma)[0].nan_to_num()
            q = held_phi.double() @ weights
            errors = q - held.rewards - self._gamma * held_next_phi[k].double() @ weights
            evidence.append(torch.stack([held.links.weight[k], q, errors]))
        return torch.stack(evidence), figures

    @staticmethod
    def choose(evidence: Tensor) -> int:
        """The latest snapshot that is not clearly worse than the best, in both its score and its TD error."""
        weights, q, errors = evidence.permute(2, 1, 0, 3)
        regrets = bellman_regrets(weights * q @ errors.mT).median(0).values
        sizes = (weights * errors.abs()).mean(-1).median(0).values
        passed_over = (regrets > _WORSE_SCORE * regrets.min()) & (sizes > _WORSE_ERROR * sizes.min())
        return int((~passed_over).nonzero().max())
