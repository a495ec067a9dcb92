"""What a comparison of representations returns."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from torch_ope.results import LogSummary, PolicyResult, quantity_name

Row = dict[str, Any]

SWEPT = ("features", "imagine", "ridge", "transitions", "seed")
_DIAGNOSTICS = (
    "effective_rank",
    "condition_number",
    "spectral_radius",
    "reward_error",
    "incompleteness",
    "sampling_error",
    "feature_error",
)
MEASURES = ("error", "half_width", "chi2", *_DIAGNOSTICS, "pairwise", "tournament", "dim", "seconds")


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@dataclass(frozen=True)
class Trial:
    """One evaluation of all the policies. `family` names the features before `dims` resized them.

    `pairwise` and `tournament` are each policy's held-out losses against the other candidates.
    A `ridge` of None is the default. `imagine` is whether the shared transition model lent its rows.
    """

    features: str
    family: str
    ridge: float | None
    transitions: int
    seed: int
    seconds: float
    policies: tuple[PolicyResult, ...]
    pairwise: tuple[float | None, ...] = ()
    tournament: tuple[float | None, ...] = ()
    imagine: bool = False

    @property
    def rows(self) -> list[Row]:
        """The trial as tidy data, a row for each policy."""
        return [self._row(*each) for each in zip(self.policies, self.pairwise, self.tournament, strict=True)]

    def _row(self, policy: PolicyResult, pairwise: float | None, tournament: float | None) -> Row:
        found, bound = (asdict(part) if part else {} for part in (policy.diagnostics, policy.bound))
        value, truth = policy.value, policy.truth.value if policy.truth else None
        lower, upper = policy.interval or (None, None)
        return {
            **{name: getattr(self, name) for name in SWEPT},
            "family": self.family,
            "dim": found.get("features"),
            "policy": policy.name,
            "step": policy.step,
            "value": value,
            "lower": lower,
            "upper": upper,
            "half_width": policy.interval and (policy.interval[1] - policy.interval[0]) / 2,
            "trust": policy.trust,
            "truth": truth,
            "error": None if value is None or truth is None else abs(value - truth),
            **{f"bound_{name}": bound.get(name) for name in ("center", "tight", "paper")},
            "chi2": policy.chi2,
            **{name: found.get(name) for name in _DIAGNOSTICS},
            "fitted_ridge": policy.ridge,
            "imagined_share": policy.imagined,
            "pairwise": pairwise,
            "tournament": tournament,
            "seconds": self.seconds,
        }


def summarised(rows: list[Row]) -> Row:
    """The mean of each measure, and the shares of the rows that are `ok` and `unsupported`."""
    shares = {trust: fmean(row["trust"] == trust for row in rows) for trust in ("ok", "unsupported")}
    return {name: mean(row[name] for row in rows) for name in MEASURES} | shares


def _by(column: str, pairs: Iterable[tuple[Row, float | None]]) -> list[list[float]]:
    """The numbers that are not None, grouped by a `column` of their rows."""
    groups: dict[Any, list[float]] = {}
    for row, number in pairs:
        if number is not None:
            groups.setdefault(row[column], []).append(number)
    return list(groups.values())


def seed_spread(rows: list[Row]) -> float | None:
    """The standard deviation of a policy's value over the seeds, on average over the policies."""
    return mean(stdev(own) for own in _by("policy", ((row, row["value"]) for row in rows)) if len(own) > 1)


class Paired(NamedTuple):
    """The `mean` of a difference over policies and seeds, and with several seeds its standard error."""

    mean: float
    stderr: float | None


def paired(first: list[Row], second: list[Row], measure: str) -> Paired | None:
    """`first`'s `measure` minus `second`'s at the same policy and seed, wherever both have it."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if None not in (a[measure], b[measure])]
    seeds = [fmean(own) for own in _by("seed", ((a, a[measure] - b[measure]) for a, b in pairs))]
    stderr = stdev(seeds) / len(seeds) ** 0.5 if len(seeds) > 1 else None
    return Paired(fmean(seeds), stderr) if seeds else None


@dataclass(frozen=True)
class Candidate:
    """A representation at one ridge, on the largest log. `measures` are means over policies and seeds.

    The lowest `score`, a mean rank, is recommended. A candidate that values no policy has none. `imagine` is
    None in a comparison of format 1, where only learned features had imagined rows.
    """

    features: str
    ridge: float | None
    score: float | None
    measures: Row
    imagine: bool | None = None
    seed_spread: float | None = None

    @property
    def label(self) -> str:
        ridge = "" if self.ridge is None else f", ridge {self.ridge:g}"
        return self.features + ridge + ", imagined" * bool(self.imagine)


@dataclass(frozen=True)
class Comparison:
    """What `compare` found: tidy `rows`, one for each trial and policy, and the candidates, best first."""

    rows: list[Row]
    candidates: tuple[Candidate, ...]
    log: LogSummary
    settings: dict[str, Any]
    versions: dict[str, str]
    trials: tuple[Trial, ...] = ()

    @property
    def recommended(self) -> Candidate | None:
        """Chosen from the log alone. None if no candidate values any policy."""
        return next((candidate for candidate in self.candidates if candidate.score is not None), None)

    @property
    def outcome(self) -> str:
        """The measure to judge by: the true error, or without true values the interval's half-width."""
        return "error" if any(row["error"] is not None for row in self.rows) else "half_width"

    def rows_of(self, candidate: Candidate) -> list[Row]:
        """Its row for each seed and policy."""
        wanted = (
            candidate.features,
            candidate.ridge,
            candidate.imagine,
            max(r["transitions"] for r in self.rows),
        )
        return [
            r for r in self.rows if (r["features"], r["ridge"], r.get("imagine"), r["transitions"]) == wanted
        ]

    def difference(self, first: Candidate, second: Candidate, measure: str | None = None) -> Paired | None:
        """`first`'s `measure` minus `second`'s, paired by policy and seed. By default it is the `outcome`."""
        return paired(self.rows_of(first), self.rows_of(second), measure or self.outcome)

    @property
    def quantity(self) -> str:
        return quantity_name(self.settings)
