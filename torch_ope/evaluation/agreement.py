"""Settling which spaces a job has, and that its log, policies and environment all share them."""

from dataclasses import replace

import gymnasium
import torch
from gymnasium.spaces import Dict, Discrete
from torch import Tensor
from torch.distributions import Categorical

from torch_ope.data.environment import Environment
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import to_tensors
from torch_ope.policies.sb3 import SB3Policy, channels_last
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces, subspaces


def _facing(target: Target, spaces: Spaces, seen: Spaces | None) -> Spaces:
    """A Stable-Baselines3 agent's spaces, with its images' channels last where `seen` has them so."""
    if seen is None or not isinstance(target.policy, SB3Policy):
        return spaces
    parts, shown = subspaces(spaces.observation), subspaces(seen.observation)
    for key, part in parts.items():
        if (turned := channels_last(part)) is not None and key in shown and shown[key].shape == turned.shape:
            parts[key] = turned
    return replace(spaces, observation=parts[""] if "" in parts else Dict(list(parts.items())))


def declared_spaces(
    targets: list[Target], environment: Environment | None, log: Transitions | None = None
) -> tuple[Spaces, str] | None:
    """The spaces that the sources declare, with the first source's name. Refuses any that disagree."""
    sources = [(environment.spaces, environment.id)] if environment else []
    sources += [(log.spaces, log.source)] if log is not None and log.spaces else []
    seen = sources[0][0] if sources else log.guess_spaces() if log is not None else None
    sources += [(_facing(target, target.spaces, seen), target.source) for target in targets if target.spaces]
    if not sources:
        return None
    spaces, owner = sources[0]
    for other, source in sources[1:]:
        if difference := other.difference(spaces):
            remedy = "Use a log and policies from one environment, with the same wrappers"
            if not replace(other, env=None).difference(spaces) and (log is None or source != log.source):
                remedy += f"; if you mean it, give this policy as {{path: ..., env: {spaces.env}}}"
            raise InputError(source, f"it does not match {owner}: {difference}", remedy)
        if other.env and not spaces.env:
            spaces, owner = replace(spaces, env=other.env), source
    return spaces, owner


def conform(
    log: Transitions, targets: list[Target], environment: Environment | None, device: torch.device
) -> tuple[Transitions, Spaces]:
    """The log in the agreed spaces. Where nothing declares any, they are read off the arrays."""
    spaces, owner = declared_spaces(targets, environment, log) or _guess(log, targets, device)
    log = log.conformed(spaces, owner)
    for target in targets:
        # A policy that does not fit should fail now, and not after the others' work.
        target.sample(to_tensors(log.observations[:3], device), spaces.action)
    return log, spaces


def logged_environment(log: Transitions) -> Environment:
    # Only an id that is already registered is taken from a file: Gymnasium would import "module:id".
    if log.spaces is None or log.spaces.env is None or log.spaces.env not in gymnasium.registry:
        raise InputError("--rollouts", f"{log.source} names no environment to run", "Pass --env ID")
    return Environment(log.spaces.env)


def _guess(log: Transitions, targets: list[Target], device: torch.device) -> tuple[Spaces, str]:
    spaces = log.guess_spaces()
    if isinstance(spaces.action, Discrete):
        # The log may lack the last actions, which the policies' outputs reveal.
        observations = log.conformed(spaces, "the log").next_observations
        sample = to_tensors(observations[:: max(len(log) // 4096, 1)], device)
        counts = [_action_count(target.output(sample)) for target in targets]
        spaces = replace(spaces, action=Discrete(max(int(spaces.action.n), *counts)))
    return spaces, "the log"


def _action_count(output: object) -> int:
    scores = output.probs if isinstance(output, Categorical) else output
    if not isinstance(scores, Tensor):
        return 0
    if scores.is_floating_point():
        return scores.shape[1] if scores.ndim == 2 else 0
    return int(scores.max()) + 1
