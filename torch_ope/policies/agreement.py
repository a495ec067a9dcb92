"""Settling which spaces a job has, and that its log, policies and environment all share them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor
from torch.distributions import Categorical

from torch_ope.data.environment import Environment
from torch_ope.data.frame_history import FrameHistory
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import to_tensors
from torch_ope.options.jobs import TrainOptions
from torch_ope.policies.agent import Agent
from torch_ope.policies.formats.action_table import ActionTable
from torch_ope.policies.formats.data_frames import ColumnPolicy, FramePolicy
from torch_ope.policies.memory import HISTORY, with_memories
from torch_ope.policies.mistakes import check_raw, in_action_units, with_known_units
from torch_ope.policies.recurrent import Recurrent
from torch_ope.policies.target import Target
from torch_ope.spaces import Joint, ObservationSpace, Spaces, box, is_turned, subspaces


def _facing(spaces: Spaces, seen: ObservationSpace | None, takes: Callable[..., bool] = is_turned) -> Spaces:
    """`spaces`, in the shapes of `seen` where their owner `takes` those too: by default, turned images."""
    parts, shown = subspaces(spaces.observation), {} if seen is None else subspaces(seen)
    for key, part in parts.items():
        if key in shown and takes(shown[key].shape or (), part):
            parts[key] = box(shown[key].shape, key, part.dtype)
    return replace(spaces, observation=parts[""] if "" in parts else Dict(list(parts.items())))


def declared_spaces(
    targets: list[Target], environment: Environment | None, log: Transitions | None = None
) -> tuple[Spaces, str] | None:
    """The spaces that the sources declare, with the first source's name. Refuses any that disagree.

    Only the agents that were rebuilt from files take images in either order.
    """
    sources = [(environment.spaces, environment.id)] if environment else []
    sources += (
        [(_facing(log.spaces, environment.spaces.observation if environment else None), log.source)]
        if log and log.spaces
        else []
    )
    seen = sources[0][0].observation if sources else log.guess_observations() if log else None
    for target in targets:
        if own := target.spaces:
            own = _facing(own, seen, target.policy.takes) if isinstance(target.policy, Agent) else own
            sources.append((own, target.source))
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
    log: Transitions,
    targets: list[Target],
    environment: Environment | None,
    options: TrainOptions,
    device: torch.device,
) -> tuple[Transitions, Spaces, list[Target]]:
    """The log, the spaces and the targets, made to agree. Spaces that nothing declares are guessed."""
    for doubt in log.doubts or ():
        raise InputError(log.source, doubt.cause, doubt.remedy)
    for target in targets:
        if isinstance(target.policy, Agent):
            target.policy.check_log(log, target.source)
        if log.codebook and isinstance(target.policy, ActionTable):
            target.policy.read(log.codebook)
    targets = [
        t.policy.bound(t, log) if isinstance(t.policy, FramePolicy | ColumnPolicy) else t for t in targets
    ]
    spaces, owner = declared_spaces(targets, environment, log) or _guess(log, targets, device)
    declared, collected = log.spaces is not None, bool(log.spaces and log.spaces.env)
    log = log.conformed(spaces, owner)
    if isinstance(spaces.action, Box):
        log = in_action_units(log, spaces.action, owner, options.actions, declared)
        targets = [with_known_units(target, log, spaces.action, device) for target in targets]
    if not collected:
        check_raw(log, spaces, owner, targets, options)
    recurrent = any(isinstance(target.policy, Recurrent) for target in targets)
    if history := FrameHistory.of_all([*(target.history for target in targets), *[HISTORY] * recurrent]):
        log, spaces = history.added(log, spaces)
    if recurrent:
        log, spaces, targets = with_memories(log, spaces, targets, device)
    for target in targets:
        # A policy that does not fit should fail now, and not after the others' work.
        target.sample(to_tensors(log.observations[:3], device), spaces.action)
    return log, spaces, targets


def _guess(log: Transitions, targets: list[Target], device: torch.device) -> tuple[Spaces, str]:
    spaces = log.guess_spaces()
    if isinstance(spaces.action, Discrete) and not isinstance(spaces.action, Joint):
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
