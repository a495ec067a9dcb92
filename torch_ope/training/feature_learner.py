"""Training the feature network on a mix of objectives, and judging it by its closed form."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torch_ope.features.network import FeatureNetwork
from torch_ope.linear.horizon import Horizon
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, stable_fits
from torch_ope.linear.selection import bellman_regrets
from torch_ope.linear.traces import averaged
from torch_ope.observations import to_tensors
from torch_ope.training.experience import SEGMENT, Batch, Experience
from torch_ope.training.loop import STEPS_A_ROUND, Learner
from torch_ope.training.objectives import OBJECTIVES, Problem, Step

_RATE = 3e-3
_AGENT_RATE = 3e-4
# TD cannot settle at a longer horizon in so few rounds. The closed form carries the values further.
_LARGEST_GAMMA = 0.99
_PROBE_RIDGE = 1e-2
_PROBE_STARTS = 512


class FeatureLearner(Learner):
    network: FeatureNetwork

    def __init__(
        self, network: FeatureNetwork, experience: Experience, objective: str, span: Horizon
    ) -> None:
        super().__init__()
        self.network, self.device, self._experience = network, experience.device, experience
        log, rewards = experience.log, experience.rewards
        sample = experience.batch(4096)
        network.encoder.adapt(sample.observations)
        network.actions.adapt(experience.actions)

        self._quantity = Quantity.of(span, rewards)
        discounted = Horizon(None, min(span.matching_gamma, _LARGEST_GAMMA))
        unit = 0.3 * discounted.length * rewards.square().mean().sqrt().item() or 1.0
        problem = Problem(len(experience.targets), Quantity.of(discounted, rewards), unit)
        self._objectives = [
            kind(network, problem) for name in objective.split("+") for kind in OBJECTIVES[name]
        ]
        self.objectives = nn.ModuleList(self._objectives).to(self.device)

        self._rows = min(max(len(log) // 16, 256), 1024) // (2 * SEGMENT) * 2 * SEGMENT
        self._starts = to_tensors(log.starts[:: -(-len(log.starts) // _PROBE_STARTS)], self.device)

    def rates(self) -> dict[nn.Parameter, float]:
        return {
            parameter: _AGENT_RATE if name.startswith("network.encoder.agent.") else _RATE
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def round(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        batch = self._experience.batch(self._rows)
        with torch.no_grad():
            for objective in self._objectives:
                objective.prepare(self.network, batch)
        order = torch.cat([torch.randperm(self._rows) for _ in range(STEPS_A_ROUND // 2)]).to(self.device)
        for rows in order.chunk(STEPS_A_ROUND):
            step = Step(self.network, batch, rows, int(torch.randint(len(batch.choices), ())))
            terms = {objective.name: objective.loss(step) for objective in self._objectives}
            yield torch.stack([o.weight * terms[o.name] for o in self._objectives]).sum(), terms

    def _traced(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each policy's φ, φ′, reward and weights, as the estimator's first pass would take them."""
        phi = self.network.logged(batch.observations, batch.actions)
        following = self.network.expected(batch.next_observations, batch.choices).mul_(batch.live[:, None])
        ends = torch.arange(len(phi), device=self.device) % SEGMENT == SEGMENT - 1
        for next_phi, carry, weight in zip(following, *batch.links, strict=True):
            next_phi, rewards, lengths = averaged(
                phi, next_phi, batch.rewards, carry * ~ends, self._quantity.span
            )
            yield phi, next_phi, rewards, weight * lengths

    def probe(self) -> tuple[Tensor, dict[str, float]]:
        """Fit a sample of the training rows in closed form. The evidence is its held-out Q and TD errors."""
        experience, gamma = self._experience, self._quantity.span.matching_gamma
        choices = [target.choice(self._starts, experience.space, 2) for target in experience.targets]
        nu0 = self.network.expected(self._starts, choices).mean(1).double()
        fitted = self._traced(experience.batch(8 * self._rows))
        held_out = self._traced(experience.batch(4 * self._rows, held_out=True))
        evidence, figures = [], {}
        for target, start, rows, held in zip(experience.targets, nu0, fitted, held_out, strict=True):
            moments = Moments.of(rows[0], rows[1][None], *rows[2:])
            [found] = stable_fits(moments, start[None], self.network.indicators, _PROBE_RIDGE, self._quantity)
            weights = torch.zeros_like(start)
            if found is not None:
                figures[f"estimate/{target.name}"] = self._quantity.clip(found.value)
                weights = found.fit.q_weights(gamma=gamma).nan_to_num()
            phi, next_phi, rewards, weight = held
            q = phi.double() @ weights
            errors = q - rewards - gamma * next_phi.double() @ weights
            evidence.append(torch.stack([q * weight / weight.sum(), errors]))
        return torch.stack(evidence), figures

    def choose(self, evidence: Tensor) -> int:
        q, errors = evidence.permute(2, 1, 0, 3)
        regrets = bellman_regrets(q @ errors.mT).median(0).values

        return int((regrets <= 3 * regrets.min()).nonzero().max())
