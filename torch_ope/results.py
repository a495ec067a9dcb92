"""What an evaluation returns."""

from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch_ope.engine.fits import PolicyFit

Trust = Literal["ok", "weak", "unsupported"]
LOGGED = "logged"


def plain(value: Any) -> Any:
    """For JSON: a NumPy number as a plain one, and anything else, such as a path, as text."""
    return value.item() if hasattr(value, "item") else str(value)


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: _tupled(value) for key, value in fields.items()}


def quantity_name(settings: dict[str, Any]) -> str:
    """What the values are, in words."""
    gamma, horizon = settings["gamma"], settings["horizon"]
    if gamma == 1:
        return f"episode return over {horizon} steps"
    return f"discounted return, gamma {gamma}" + (f", over {horizon} steps" if horizon else "")


@dataclass(frozen=True)
class Bound:
    """`center` is the paper's own estimator at λ = `ridge`, and `paper` and `tight` are half-widths."""

    center: float
    paper: float
    tight: float | None = None
    ridge: float = 1.0


@dataclass(frozen=True)
class Diagnostics:
    """What the verdict and the interval rest on, and the shape of the features. See docs/results.md."""

    effective_transitions: float
    effective_episodes: float
    transitions_to_halve: int
    spectral_radius: float | None
    incompleteness: float
    unlogged_visits: float
    far_actions: float
    unseen_steps: float
    stray_episodes: float
    sampling_error: float
    feature_error: float
    features: int | None = None
    effective_rank: float | None = None
    condition_number: float | None = None
    reward_error: float | None = None
    eigenvalues: tuple[tuple[float, float], ...] = ()
    occupancy_weights: tuple[float, ...] = ()
    history_share: float = 0.0


@dataclass(frozen=True)
class Truth:
    """The mean of Monte Carlo returns. A single episode has no `stderr`."""

    value: float
    stderr: float | None
    episodes: int


@dataclass(frozen=True)
class CrossCheck:
    """Another estimator's value. `effective_sample_size` is how many episodes its weights leave."""

    value: float
    interval: tuple[float, float]
    effective_sample_size: float
    estimated_propensities: bool


@dataclass(frozen=True)
class Risk:
    """At each of the `levels`, a quantile of the return and the mean below it, and how they were found."""

    levels: tuple[float, ...]
    quantiles: tuple[float, ...]
    cvar: tuple[float, ...]
    method: str


@dataclass(frozen=True, kw_only=True)
class PolicyResult:
    """One policy's estimate. An unsupported policy has no `value`, `interval`, `p_best`, `bound` or `fit`.

    `logged_covariance` is that of its error with the error of `Results.logged`.
    """

    name: str
    step: int | None
    value: float | None = None
    interval: tuple[float, float] | None = None
    trust: Trust
    reasons: tuple[str, ...]
    p_best: float | None = None
    chi2: float | None = None
    diagnostics: Diagnostics | None = None
    bound: Bound | None = None
    truth: Truth | None = None
    ridge: float | None = None
    imagined: float = 0.0
    cross_checks: dict[str, CrossCheck] = field(default_factory=dict, hash=False)
    risk: Risk | None = None
    logged_covariance: float = 0.0
    run: str
    path: str | None
    normalizer: str | None
    stochastic: bool
    epsilon: float
    action_noise: float
    # As an `InitVar` it survives `replace`, while `==` and `asdict` see only the plain data.
    if TYPE_CHECKING:
        fit: PolicyFit | None = None
    else:
        fit: InitVar[Any] = None

        def __post_init__(self, fit: Any) -> None:
            object.__setattr__(self, "fit", fit)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> PolicyResult:
        """Undo `asdict` and a trip through JSON."""
        kinds = {"bound": Bound, "truth": Truth, "diagnostics": Diagnostics, "risk": Risk}
        nested = {key: kind(**with_tuples(fields[key])) for key, kind in kinds.items() if fields.get(key)}
        checks = fields.get("cross_checks", {}).items()
        nested["cross_checks"] = {name: CrossCheck(**with_tuples(check)) for name, check in checks}
        return cls(**with_tuples(fields) | nested)


@dataclass(frozen=True)
class LogSummary:
    """`value_range` is the lowest and highest value that its rewards allow. `notes` are from reading it."""

    source: str
    env: str | None
    transitions: int
    episodes: int
    value_range: tuple[float, float]
    notes: tuple[str, ...] = ()
    has_propensities: bool = False


@dataclass(frozen=True)
class Results:
    """The policies in the order given, with what produced them. Index it by position or by name.

    `covariance` [K, K] is that of the normal errors which give the intervals, and 0 for a policy without one.
    `logged` is the logging policy's own value, where policies start as its episodes did. `subgroups` are the
    same results for each group of start states that the option `by` makes.
    """

    policies: tuple[PolicyResult, ...]
    log: LogSummary
    settings: dict[str, Any]
    versions: dict[str, str]
    covariance: tuple[tuple[float, ...], ...] | None = None
    logged: PolicyResult | None = None
    subgroups: dict[str, Results] = field(default_factory=dict)

    def __iter__(self) -> Iterator[PolicyResult]:
        return iter(self.policies)

    def __len__(self) -> int:
        return len(self.policies)

    def __getitem__(self, key: int | str) -> PolicyResult:
        return {policy.name: policy for policy in self}[key] if isinstance(key, str) else self.policies[key]

    @property
    def ranked(self) -> list[PolicyResult]:
        """The best estimate first, and the unsupported policies last."""
        return sorted(self, key=lambda policy: (policy.value is None, -(policy.value or 0.0)))

    @property
    def pick(self) -> PolicyResult | None:
        """The highest estimate. One whose interval is the whole range of possible values comes last."""
        valued = [policy for policy in self.ranked if policy.interval]
        return min(valued, key=lambda policy: policy.interval == self.log.value_range, default=None)

    @property
    def assumption(self) -> str:
        """What the values rest on, and no log can show."""
        if self.log.has_propensities:
            return "The values assume that the logged propensities are right, which no log can show."
        return (
            "The values assume that nothing hidden from the observations drove both the logged actions and "
            "their outcomes, which no log can show."
        )

    @property
    def quantity(self) -> str:
        return quantity_name(self.settings)
