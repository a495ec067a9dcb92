"""What users can set for a job."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from torch_ope.errors import InputError
from torch_ope.limits import MOST_FEATURES
from torch_ope.options.logs import LogOptions
from torch_ope.options.validation import Options, check_flag, check_number
from torch_ope.tuning import EFFORTS, Tuning

Bounds = Mapping[int, Sequence[float | None]]
"""The lowest and highest value of some of the observation's coordinates. None is no bound."""

OBJECTIVE_NAMES = ("td", "bellman", "bcrl")


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """What a job writes and shows.

    Args:
        out: A folder for what the job writes. The same job resumes there after an interrupt.
        overwrite: Replace an existing log, or another program's files.
        progress: Show progress bars.
    """

    out: str | PathLike[str] | None = None
    overwrite: bool = False
    progress: bool = False


@dataclass(frozen=True, kw_only=True)
class WatchOptions(Options):
    """How to watch a folder of checkpoints.

    Args:
        idle: End the watch after this many seconds with no new checkpoint. By default it never ends.
    """

    idle: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("idle", self.idle, 0)


@dataclass(frozen=True, kw_only=True)
class CommonOptions(Options):
    """What every job takes.

    Args:
        stochastic: Sample from each policy, instead of taking its deterministic action.
        epsilon: The probability of a uniformly random action.
        action_noise: The standard deviation, in half-ranges, of Gaussian noise added before clipping.
        normalizer: A VecNormalize file for every policy, or "none". By default each one's own is found.
        factory: module:name of what builds the network for a state dict, or an agent's custom extractor.
        allow_code: Load checkpoints in formats that can run code. Use it only on files that you trust.
        seed: Seeds training, sampled actions and environments.
        device: Such as cpu or cuda:0. By default CUDA, where there is one.
    """

    stochastic: bool = False
    epsilon: float = 0.0
    action_noise: float = 0.0
    normalizer: str | None = None
    factory: str | None = None
    allow_code: bool = False
    seed: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("seed", self.seed, 0, 2**32 - 1, whole=True)

    @property
    def policy_defaults(self) -> dict[str, Any]:
        """The options that apply to each policy that does not set its own."""
        keys = ("stochastic", "epsilon", "action_noise", "normalizer", "factory", "allow_code")
        return {key: getattr(self, key) for key in keys}


@dataclass(frozen=True, kw_only=True)
class CollectOptions(CommonOptions):
    """How to record a log.

    Args:
        num_envs: Run Gymnasium's vector environment of this many.
    """

    num_envs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("num_envs", self.num_envs, 1, 4096, whole=True)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(LogOptions, CommonOptions):
    """What to value, and how to train features for it.

    Args:
        gamma: The discount. With neither this nor a horizon, 0.99.
        horizon: The number of rewards to sum. Alone, it gives the plain episode return.
        effort: Trades time for accuracy: fast, default or thorough.
        objective: What features are trained for: td, bellman, bcrl, or several joined by +. From Python,
            also a subclass of Objective.
        encoder: Build on the last policy's own network: agent or agent:LAYER. By default, start from scratch.
            From Python, also a network of your own.
        finetune: Train a copy of that network too, instead of keeping it frozen.
        imagine: Add rows from a learned transition model. By default, only learned features get them.
    """

    gamma: float | None = None
    horizon: int | None = None
    effort: str | Tuning = "default"
    objective: str | type[Any] = "td"
    encoder: str | Callable[[Any], Any] | None = None
    finetune: bool = False
    imagine: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("horizon", self.horizon, 1, 100_000, whole=True)
        check_number("gamma", self.gamma, 0, 1)
        if self.horizon is None and self.gamma == 1:
            raise InputError(
                "--gamma", "an undiscounted sum needs an end", "Give --horizon, or a gamma below 1"
            )
        if self.gamma is None:
            object.__setattr__(self, "gamma", 0.99 if self.horizon is None else 1.0)
        check_flag("finetune", self.finetune)
        if not isinstance(self.effort, Tuning) and self.effort not in EFFORTS:
            raise InputError("--effort", f"{self.effort!r} is not an effort", f"Use {', '.join(EFFORTS)}")
        if not (self.encoder is None or callable(self.encoder) or str(self.encoder).split(":")[0] == "agent"):
            raise InputError("--encoder", f"{self.encoder!r} is not an encoder", "Use agent or agent:LAYER")
        if self.finetune and self.encoder is None:
            object.__setattr__(self, "encoder", "agent")
        if self.imagine is not None:
            check_flag("imagine", self.imagine)

    @property
    def has_own_code(self) -> bool:
        """Whether an option is a user's function or class. It can change unseen, so no work is saved."""
        return any(map(callable, vars(self).values()))

    @property
    def tuning(self) -> Tuning:
        return self.effort if isinstance(self.effort, Tuning) else EFFORTS[self.effort]


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Options):
    """What a comparison varies. Each is a number or several, and becomes a tuple.

    Args:
        dims: Numbers of features to try. A map with no size of its own is cut by PCA.
        ridges: Ridges to try, each as a share of the features' mean variance.
        sizes: Numbers of transitions to try, drawn from the log by the episode.
        seeds: Seeds to try, for the training, the random features and those draws.
    """

    dims: Iterable[int] = ()
    ridges: Iterable[float] = ()
    sizes: Iterable[int] = ()
    seeds: Iterable[int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges = {"dims": (1, MOST_FEATURES), "ridges": (0,), "sizes": (100,), "seeds": (0, 2**32 - 1)}
        for name, ends in ranges.items():
            given = getattr(self, name)
            values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
            for value in values:
                check_number(name, value, *ends, whole=name != "ridges", strict=name == "ridges")
            kind = float if name == "ridges" else int
            object.__setattr__(self, name, tuple(dict.fromkeys(kind(v) for v in values if v is not None)))


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(TrainOptions):
    """How to evaluate.

    Args:
        reweight: Weight the rows by each policy's occupancy. False gives the paper's unweighted estimator.
        terminates: When an episode ends: the bounds of the observation's coordinates, as in {0: [0.7, null]},
            or from Python a function that flags a batch of next observations. By default it is learned.
        estimator: From Python, an estimator to use in place of the built-in ones.
        ridge: The ridge, as a share of the features' mean variance. It is raised where a fit diverges.
            By default it is 0.01 for learned features, and 1e-7 for others.
        delta: Intervals and bounds are for a confidence of 1 - delta.
        bootstrap: Take the sampling noise from this many resamples of the episodes. 0 uses the closed form.
        rollouts: Also run each policy for this many episodes, to show its true value.
        by: Also give results for the groups of start states that this column of the table makes. Numbers are
            cut at their quartiles, or as in age:65,75.
    """

    reweight: bool = True
    terminates: Bounds | Callable[[Any], Any] | None = None
    estimator: Callable[[Any], Any] | None = None
    ridge: float | None = None
    delta: float = 0.05
    bootstrap: int = 0
    rollouts: int = 0
    by: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("reweight", self.reweight)
        if not isinstance(self.by, str | None):
            raise InputError("--by", f"{self.by!r} is not the name of a column", "Give one name")
        if self.estimator is not None and not callable(self.estimator):
            raise InputError(
                "estimator", f"{self.estimator!r} is not a function", "Give one that takes a Problem"
            )
        if self.terminates is not None and not callable(self.terminates):
            object.__setattr__(self, "terminates", _bounds(self.terminates))
        check_number("ridge", self.ridge, 0, strict=True)
        check_number("delta", self.delta, 0, 1, strict=True)
        check_number("bootstrap", self.bootstrap or None, 20, 100_000, whole=True)
        check_number("rollouts", self.rollouts, 0, whole=True)


def _bounds(given: Any) -> Bounds:
    """With whole numbers for keys, which a JSON file gives as text."""
    remedy = "Give each coordinate's lowest and highest value, such as {0: [0.7, null], 1: [-0.2, 0.2]}"
    try:
        bounds = {
            int(key): [None if end is None else float(end) for end in ends] for key, ends in given.items()
        }
        ordered = all(low is None or high is None or low < high for low, high in bounds.values())
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError("--terminates", f"{given!r} is not a set of bounds", remedy) from error
    if not bounds or not ordered:
        raise InputError(
            "--terminates", f"{given!r} leaves no state in which an episode goes on, or bounds none", remedy
        )
    return bounds
