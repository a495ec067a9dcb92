"""What an evaluation returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

Trust = Literal["ok", "weak", "unsupported"]


@dataclass(frozen=True)
class Bound:
    """The paper's bound: `center` is its own estimator, and `paper` the half-width around that."""

    center: float
    paper: float


@dataclass(frozen=True)
class Truth:
    """The mean of Monte Carlo returns. A single episode has no `stderr`."""

    value: float
    stderr: float | None
    episodes: int


@dataclass(frozen=True, kw_only=True)
class PolicyResult:
    """One policy's estimate. An unsupported policy has no `value`, `interval` or `bound`."""

    name: str
    step: int | None
    value: float | None = None
    interval: tuple[float, float] | None = None
    trust: Trust
    reasons: tuple[str, ...]
    chi2: float | None = None
    bound: Bound | None = None
    truth: Truth | None = None
    ridge: float | None = None
    imagined: float = 0.0
    run: str
    path: str | None
    normalizer: str | None
    stochastic: bool
    epsilon: float
    action_noise: float


@dataclass(frozen=True)
class LogSummary:
    """`value_range` is the lowest and highest value that the log's rewards allow."""

    source: str
    env: str | None
    transitions: int
    episodes: int
    value_range: tuple[float, float]


@dataclass(frozen=True)
class Results:
    """The policies in the order given, with what produced them. Index it by position or by name."""

    policies: tuple[PolicyResult, ...]
    log: LogSummary
    settings: dict[str, Any]
    versions: dict[str, str]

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
    def quantity(self) -> str:
        """What the values are, in words."""
        gamma, horizon = self.settings["gamma"], self.settings["horizon"]
        if gamma == 1:
            return f"episode return over {horizon} steps"
        return f"discounted return, gamma {gamma}" + (f", over {horizon} steps" if horizon else "")
