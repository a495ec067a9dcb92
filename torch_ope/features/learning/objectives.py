"""What the feature network is trained for: the interface of an objective, and the built-in ones."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeGuard

from torch import Tensor, nn

from torch_ope import ranks
from torch_ope.encoders import deviation
from torch_ope.errors import InputError
from torch_ope.features.learning.experience import SEGMENT, Batch
from torch_ope.features.network import FeatureNetwork
from torch_ope.linear.moments import Moments
from torch_ope.linear.repair import Quantity, relative_fit
from torch_ope.linear.traces import accumulate_
from torch_ope.observations import Observations
from torch_ope.training.stepping import Named


class ValueProblem(NamedTuple):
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
    """A loss for the feature network. Its own parameters train too. `name` is by default the class's."""

    name: ClassVar[str]
    weight: ClassVar[float] = 1.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self, network: FeatureNetwork, problem: ValueProblem) -> None:
        super().__init__()
        self.problem, self.gamma = problem, problem.quantity.span.gamma

    def prepare(self, network: FeatureNetwork, batch: Batch) -> Named:
        """A round's targets, one row each. A step finds those of its own rows among its `inputs`."""
        return {}

    def loss(self, step: Step) -> Tensor:
        """One number, to be made small."""
        raise NotImplementedError


class TemporalDifference(Objective):
    """One linear Q head a policy, regressed on returns that follow the log while the policy agrees."""

    name = "td"

    def __init__(self, network: FeatureNetwork, problem: ValueProblem) -> None:
        super().__init__(network, problem)
        self.heads = nn.Linear(network.dim, problem.policies, bias=False)
        nn.init.zeros_(self.heads.weight)

    def prepare(self, network: FeatureNetwork, batch: Batch) -> Named:
        low, high = (end / self.problem.unit for end in self.problem.quantity.range)
        q = self.heads(network.logged(batch.observations, batch.actions))
        next_q = network.values(batch.next_observations, batch.choices, self.heads.weight)
        backup = ((batch.rewards / self.problem.unit).float() + self.gamma * batch.live * next_q).T
        residuals = accumulate_(backup.clamp(low, high) - q, self.gamma * batch.links.carry.T, SEGMENT)
        return {"returns": (q + residuals).clamp(low, high), "weights": batch.links.weight.T.contiguous()}

    def loss(self, step: Step) -> Tensor:
        errors = self.heads(step.features) - step.inputs["returns"]
        return (step.inputs["weights"] * errors.square()).mean()


class HeldOutBellman(TemporalDifference):
    """TD with heads that the ridge layer fits: on half of the rows, to be judged on the other half.

    The gradient goes through one regression of Algorithm 1. Through its fixed point, (I − γM̂)⁻¹ would
    multiply a batch's noise by up to 1 / (1 − γ).
    """

    name = "bellman"
    # A round moves the heads by this share of their regression. A step's has a quarter of its rows.
    _PACE, _ROUND_RIDGE, _STEP_RIDGE = 0.5, 0.1, 1.0

    def __init__(self, network: FeatureNetwork, problem: ValueProblem) -> None:
        super().__init__(network, problem)
        self.heads.requires_grad_(False)
        self._indicators = network.indicators

    def _regressed(self, phi: Tensor, errors: Tensor, ridge: float) -> Tensor:
        """Σ̂⁻¹Φᵀ`errors`: each policy's ridge regression, [d, K], from one factorisation."""
        fit = relative_fit(
            Moments.of(phi, phi.new_empty(0, *phi.shape), errors[:, 0]), self._indicators, ridge
        )
        return fit.covariance.solve((phi.T @ errors).double()).float()

    def prepare(self, network: FeatureNetwork, batch: Batch) -> Named:
        targets, phi = super().prepare(network, batch), network.logged(batch.observations, batch.actions)
        errors = targets["weights"] * (targets["returns"] - self.heads(phi))
        change = self._regressed(phi, errors, self._ROUND_RIDGE).T.contiguous()
        ranks.add_([change])
        self.heads.weight.add_(change, alpha=self._PACE / ranks.count())
        return targets

    def loss(self, step: Step) -> Tensor:
        columns = step.features, step.inputs["returns"] - self.heads(step.features), step.inputs["weights"]
        (phi, held_phi), (errors, held_errors), (weights, held_weights) = (x.chunk(2) for x in columns)
        change = self._regressed(phi, weights * errors, self._STEP_RIDGE)
        return (held_weights * (held_errors - held_phi @ change).square()).mean()


class Completeness(Objective):
    """BCRL (Chang et al., 2022): φ′ and r should be linear in φ, and log det Σ̂ keeps φ from collapsing."""

    name = "bcrl"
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


def is_objective(given: object) -> TypeGuard[type[Objective]]:
    return isinstance(given, type) and issubclass(given, Objective)


def objectives_of(setting: object) -> list[type[Objective]]:
    """The classes that an `objective` option means: a user's own, or built-in ones joined by +."""
    if is_objective(setting):
        return [setting]
    names = setting.split("+") if isinstance(setting, str) else [getattr(setting, "__name__", repr(setting))]
    for name in names:
        if name not in OBJECTIVES or not isinstance(setting, str):
            remedy = f"Use {', '.join(OBJECTIVES)}, several joined by +, or a subclass of torch_ope.Objective"
            raise InputError("--objective", f"'{name}' is not an objective", remedy)
    return [OBJECTIVES[name] for name in names]
