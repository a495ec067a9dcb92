"""The arguments of the public jobs: their inputs, and the options that they share with the command line."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

from torch_ope.data.sources import LogLike
from torch_ope.errors import printable
from torch_ope.features.representation import FeaturesLike
from torch_ope.options.jobs import (
    CollectOptions,
    EvaluateOptions,
    OutputOptions,
    TrainOptions,
    WatchOptions,
)
from torch_ope.policies.loading import PolicyLike


@dataclass(frozen=True)
class LogAndPolicies:
    """What is evaluated.

    Args:
        data: A log: a path, `Transitions`, arrays, a data frame or a replay buffer, or a list of those.
        policies: Checkpoints, folders of them, live models, networks, or mappings with a policy's options.
    """

    data: LogLike
    policies: PolicyLike | Iterable[PolicyLike]


@dataclass(frozen=True, kw_only=True)
class FeatureChoice:
    """How states and actions are represented.

    Args:
        features: A name such as "learned" or "agent", what `train` returned or saved, or a network.
            "auto" is "onehot" or "states" where an exact table serves, and otherwise "learned".
    """

    features: FeaturesLike = "auto"


@dataclass(frozen=True)
class TrainArguments(OutputOptions, TrainOptions, LogAndPolicies):
    """Those of `train`."""


@dataclass(frozen=True)
class EvaluateArguments(OutputOptions, EvaluateOptions, FeatureChoice, LogAndPolicies):
    """Those of `evaluate`."""


@dataclass(frozen=True)
class CollectArguments(OutputOptions, CollectOptions):
    """Those of `collect`.

    Args:
        env: A Gymnasium id, or an `Env` or `VectorEnv` of your own.
        steps: The number of transitions.
        out: An `.npz` or `.hdf5` file, or a Minari folder.
    """

    env: Any
    policies: PolicyLike | Iterable[PolicyLike]
    steps: int


def _say(text: str) -> None:
    print(printable(text), flush=True)


@dataclass(frozen=True)
class WatchArguments(OutputOptions, WatchOptions, EvaluateOptions, FeatureChoice):
    """Those of `watch`.

    Args:
        folder: Where the checkpoints appear. It need not exist yet.
        say: Is told what the watch is waiting for.
    """

    data: LogLike
    folder: str | PathLike[str]
    _: KW_ONLY
    say: Callable[[str], None] = _say
