"""What the feature network is trained for. A new objective is a class here and a line in `OBJECTIVES`."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from torch_ope.encoders import deviation
from torch_ope.features.learning.experience import SEGMENT, Batch
from torch_ope.features.network import FeatureNetwork
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, relative_fit
from torch_ope.linear.traces import accumulate_
from torch_ope.observations import Observations
from torch_ope.training.stepping import Named


class Problem(NamedTuple):
    """The discounted values that features are trained for. `unit` is about the size of one."""

    policies: int
    quantity: Quantity
    unit: float


@dataclass(frozen=True, eq=False)
class Step:
    """What the objectives share in one step, each part computed when first asked for."""

    network: FeatureNetwork
    observations: Observations
    inputs: Named
    batch: Batch

    @property
    def policy(self) -> int:
        return int(self.inputs["policy"])

    @cached_property
    def features(self) -> Tensor:
        """φ of this step's rows."""
        return self.network.logged(self.observations, self.inputs["actions"])

    @cached_property
    def pairs(self) -> tuple[Tensor, Tensor]:
        """φ and this step's policy's φ′ on the whole batch: a closed form needs many rows."""
        phi, next_phi = self.batch.features(self.network, slice(self.policy, self.policy + 1))
        return phi, next_phi[0]


class Objective(nn.Module):
    name: ClassVar[str]
    weight: ClassVar[float] = 1.0
    # A closed form needs the whole batch, and waits for the device.
    solves: ClassVar[bool] = False

    def __init__(self, network: FeatureNetwork, problem: Problem) -> None:
        super().__init__()
        self.problem, self.gamma = problem, problem.quantity.span.gamma

    def prepare(self, network: FeatureNetwork, batch: Batch) -> Named:
        """A round's targets, one row each. A step finds those of its own rows among its `inputs`."""
        return {}

    def loss(self, step: Step) -> Tensor:
        raise NotImplementedError


class TemporalDifference(Objective):
    """One linear Q head a policy, regressed on returns that follow the log while the policy agrees."""

    name = "td"

    def __init__(self, network: FeatureNetwork, problem: Problem) -> None:
        super().__init__(network, problem)
        self.heads = nn.Linear(network.dim, problem.policies, bias=False)
        nn.init.zeros_(self.heads.weight)

    def prepare(self, network: FeatureNetwork, batch: Batch) -> Named:
        low, high = (end / self.problem.unit for end in self.problem.quantity.range)
        q = self.heads(network.logged(batch.observations, batch.actions))
        next_q = (network.expected(batch.next_observations, batch.choices) @ self.heads.weight[..., None])[
            ..., 0
        ]
        backup = ((batch.rewards / self.problem.unit).float() + self.gamma * batch.live * next_q).T
        residuals = accumulate_(backup.clamp(low, high) - q, self.gamma * batch.links.carry.T, SEGMENT)
        return {"returns": (q + residuals).clamp(low, high), "weights": batch.links.weight.T.contiguous()}

    def loss(self, step: Step) -> Tensor:
        errors = self.heads(step.features) - step.inputs["returns"]
        return (step.inputs["weights"] * errors.square()).mean()


class HeldOutBellman(Objective):
    """The squared Bellman error, on half of the batch, of the closed-form Q that the other half gives."""

    name = "bellman"
    solves = True
    _RIDGE = 0.1

    def loss(self, step: Step) -> Tensor:
        columns = *step.pairs, step.batch.rewards / self.problem.unit, step.batch.links.weight[step.policy]
        fitted, (phi, next_phi, rewards, weights) = zip(*(column.chunk(2) for column in columns), strict=True)
        fit = relative_fit(Moments.of(*fitted), step.network.indicators, self._RIDGE)
        # A fit that diverges teaches nothing.
        q_weights = fit.q_weights(gamma=self.gamma).nan_to_num().float()
        # A gradient through the backup would flatten Q wherever transitions are noisy.
        backup = (rewards.float() + self.gamma * next_phi @ q_weights).detach()
        return (weights * (phi @ q_weights - backup).square()).mean()


class Completeness(Objective):
    """BCRL (Chang et al., 2022): φ′ and r should be linear in φ, and log det Σ̂ keeps φ from collapsing."""

    name = "bcrl"
    solves = True
    weight = 0.05
    _RIDGE = 1e-3
    _SPREAD = 0.02

    def loss(self, step: Step) -> Tensor:
        (phi, next_phi), rewards = step.pairs, step.batch.rewards
        next_phi, rewards = next_phi.detach(), (rewards / deviation(rewards)).float()
        moments = Moments.of(phi, next_phi, rewards)
        fit = relative_fit(moments, step.network.indicators, self._RIDGE)
        variance = moments.variance.mean().clamp(min=1e-12)
        incomplete = (phi @ fit.M.float() - next_phi).square().mean() / variance
        log_det = 2 * (fit.covariance.cholesky.diagonal() / (len(phi) * variance).sqrt()).log().mean()
        return (incomplete + (phi @ fit.R.float() - rewards).square().mean() - self._SPREAD * log_det).float()


OBJECTIVES = {kind.name: kind for kind in (TemporalDifference, HeldOutBellman, Completeness)}
