"""What a log or a checkpoint holds, and what was inferred in reading it."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from torch_ope.data.environment import Environment
from torch_ope.data.formats import is_log
from torch_ope.data.sources import read_log
from torch_ope.data.storage import check_log_path, save_arrays
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.files import check_free
from torch_ope.modules import usual_precision
from torch_ope.observations import Array
from torch_ope.observations import fields as parts_of
from torch_ope.options.jobs import CommonOptions
from torch_ope.options.logs import LogOptions
from torch_ope.options.signatures import takes
from torch_ope.policies import runs
from torch_ope.policies.agent import Agent
from torch_ope.policies.formats import action_table
from torch_ope.policies.formats.base import Checkpoint
from torch_ope.policies.formats.registry import format_of
from torch_ope.policies.formats.sb3.policy import SB3Policy
from torch_ope.policies.loading import load_policies
from torch_ope.policies.normalizers import normalizers
from torch_ope.policies.recurrent import Recurrent
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces, describe

Lines = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Summary:
    """Labelled lines about one log or checkpoint."""

    source: str
    lines: tuple[tuple[str, str], ...]


def _space_lines(spaces: Spaces, guessed: str = "") -> Lines:
    yield "observations", describe(spaces.observation) + guessed
    yield "actions", describe(spaces.action) + guessed
    if spaces.env:
        yield "environment", spaces.env


def _range(values: Array) -> str:
    return f"{values.min():.6g} to {values.max():.6g}, mean {values.mean():.6g}"


def _log_lines(log: Transitions, environment: Environment | None) -> Lines:
    yield "transitions", f"{len(log):,}"
    declared = environment.spaces if environment else log.spaces
    yield from _space_lines(declared or log.guess_spaces(), "" if declared else ", as the arrays suggest")
    if declared:
        log.conformed(declared, environment.id if environment else "the log itself")
    yield "action values", _range(log.actions)
    yield "rewards", _range(log.rewards)
    yield (
        "ends",
        f"{log.terminated.sum():,} terminated, {(log.truncated & ~log.terminated).sum():,} truncated",
    )
    if log.ordered:
        yield "episodes", f"{len(log.first_rows):,}, of lengths {_range(np.bincount(log.episodes))}"
        yield "returns", _range(np.bincount(log.episodes, log.rewards))
    if log.start_observations is not None or log.ordered:
        given = log.start_observations is not None
        yield "start states", f"{len(log.starts):,}, {'as given' if given else 'the first of each episode'}"
    else:
        yield "in doubt", "the rows are not in time order, so the start states are unknown. Give --starts."
    yield from (("inferred", note) for note in log.notes)
    yield from (("in doubt", f"{doubt.cause}. {doubt.remedy}.") for doubt in log.doubts or ())


def _policy_lines(target: Target) -> Lines:
    policy = target.policy
    if target.path and (found := format_of(Checkpoint(Path(target.path)))):
        yield "format", found.name
    if isinstance(policy, SB3Policy):
        yield "policy", type(policy.agent).__name__
    if target.step is not None:
        yield "step", f"{target.step:,}"
    if target.spaces:
        yield from _space_lines(target.spaces)
    if isinstance(policy, nn.Module) and (count := sum(weight.numel() for weight in policy.parameters())):
        yield "parameters", f"{count:,}"
    if isinstance(policy, Agent):
        yield "normaliser", target.normalizer or ("its own" if normalizers(policy.normalizer) else "none")
        samples = (
            "from its distribution" if policy.is_distribution else f"at epsilon {policy.exploration_rate:g}"
        )
        yield "--stochastic", f"samples {samples}"
    if isinstance(policy, SB3Policy) and policy.wrappers.frames > 1:
        yield "inferred", f"it sees a stack of {policy.wrappers.frames} frames"
    if isinstance(policy, SB3Policy) and policy.wrappers.time_limit is not None:
        yield "inferred", f"it sees the time left of {policy.wrappers.time_limit:,} steps"
    if isinstance(policy, Recurrent):
        yield "inferred", "it is recurrent, so each logged episode is replayed through it"
    yield from (("inferred", note) for note in target.notes)


def _is_log_folder(folder: Path) -> bool:
    checkpoints = any(file.suffix.lower() in runs.SUFFIXES for file in folder.iterdir())
    return is_log(folder) and not checkpoints


def _is_policy(entry: Any) -> bool:
    if not isinstance(entry, str | PathLike):
        return "path" in entry if isinstance(entry, Mapping) else callable(entry) or hasattr(entry, "predict")
    path = Path(entry).expanduser()
    if not path.is_file():
        return not _is_log_folder(path) if path.is_dir() else path.suffix.lower() in runs.SUFFIXES
    # A log may be far larger than any checkpoint is allowed to be.
    is_table = path.suffix.lower() in action_table.FILE.suffixes
    return not is_table and format_of(Checkpoint(path)) not in (None, action_table.FILE)


def _write_states(logs: list[Transitions], path: Path) -> int:
    """Every state at which an evaluation asks a policy for its action."""
    columns = [(log.observations, log.next_observations, log.start_observations) for log in logs]
    states = np.concatenate([column for each in columns for column in each if column is not None])
    _, first = np.unique(action_table.state_keys(list(parts_of(states).values())), return_index=True)
    save_arrays({"observations": states[np.sort(first)]}, path)
    return len(first)


@dataclass(frozen=True)
class InspectArguments(LogOptions, CommonOptions):
    """Those of `inspect`.

    Args:
        paths: Logs, checkpoints or runs.
        states: A file for the logs' distinct states, from which to make a table of a policy's actions.
        overwrite: Replace that file if it exists.
    """

    paths: Any
    _: KW_ONLY
    states: str | PathLike[str] | None = None
    overwrite: bool = False


@takes(InspectArguments)
@usual_precision()
def inspect(settings: InspectArguments) -> list[Summary]:
    """One summary for each log and each checkpoint."""
    entries = settings.paths if isinstance(settings.paths, list | tuple) else [settings.paths]
    environment = None if settings.env is None else Environment(settings.env)
    out = None if settings.states is None else Path(settings.states).expanduser()
    if out is not None:
        inputs = [
            Path(entry).expanduser().resolve() for entry in entries if isinstance(entry, str | PathLike)
        ]
        if not out.suffix or out.resolve() in inputs or all(map(_is_policy, entries)):
            raise InputError(
                "--states", "it needs a log, and a file of its own", "Give a new .npz or .hdf5 name"
            )
        check_log_path(out)
        check_free(out, settings.overwrite)
    summaries, logs = [], []
    for entry in entries:
        if _is_policy(entry):
            targets = load_policies(entry, **settings.policy_defaults)
            summaries += [Summary(target.source, tuple(_policy_lines(target))) for target in targets]
        else:
            logs.append(read_log(entry, settings, environment, settings.seed))
            summaries.append(Summary(logs[-1].source, tuple(_log_lines(logs[-1], environment))))
    if out is not None:
        summaries.append(Summary(str(out), (("states written", f"{_write_states(logs, out):,}"),)))
    return summaries
