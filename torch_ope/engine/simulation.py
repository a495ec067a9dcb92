"""Running targets in an environment: to collect a log, or to measure true values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_ope.data.environment import Actor, Environment
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.linear.horizon import Horizon
from torch_ope.modules import seeded
from torch_ope.observations import each, to_tensors
from torch_ope.policies.agreement import declared_spaces
from torch_ope.policies.memory import Runner
from torch_ope.policies.target import Target, drawn
from torch_ope.results import Truth
from torch_ope.spaces import Joint, raw

# A discounted rollout stops once less than this share of the weight is left.
_TAIL = 1e-4


def _as_in_a_log(part: torch.Tensor) -> torch.Tensor:
    return part if part.is_floating_point() or part.dtype == torch.uint8 else part.long()


def _actor(target: Target, environment: Environment, device: torch.device) -> Actor:
    space = environment.spaces.action

    runner = Runner.of(target)

    def act(observations: np.ndarray, kept: list[dict[str, Any]]) -> np.ndarray:
        seen = each(_as_in_a_log, to_tensors(observations, device))
        actions = drawn(target.choice(seen, space, 1, runner and runner.in_episodes(seen, kept)), space)
        actions = space.decode(actions) if isinstance(space, Joint) else actions
        return actions.cpu().numpy().astype(raw(space).dtype, copy=False)

    return Actor(act, target.history)


def record(
    environment: Environment,
    targets: list[Target],
    steps: int,
    seed: int,
    device: torch.device,
    advance: Callable[[float], None],
) -> Transitions:
    """A log of `steps` transitions, an equal share from each target. `advance` is told of each share."""
    declared_spaces(targets, environment)
    if steps < len(targets):
        raise InputError("--steps", f"{steps} is too few for {len(targets)} policies", "Give more steps")
    shares = []
    for index, target in enumerate(targets):
        share = steps // len(targets) + (index < steps % len(targets))
        own_seed = int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
        with seeded(own_seed, device):
            shares.append(environment.record(_actor(target, environment, device), share, own_seed))
        advance(share)
    observations, actions, rewards, following, terminated, truncated = map(
        np.concatenate, zip(*shares, strict=True)
    )
    return Transitions(
        observations,
        actions,
        rewards,
        following,
        terminated,
        truncated,
        spaces=environment.spaces,
        source=f"log of {environment.id}",
        doubts=(),
    )


def true_value(
    environment: Environment, target: Target, span: Horizon, episodes: int, seed: int, device: torch.device
) -> Truth:
    """Monte Carlo returns. The time limit is lifted, since the estimate too looks past truncations."""
    steps = span.steps or (math.ceil(math.log(_TAIL) / math.log(span.gamma)) if span.gamma else 1)
    with seeded(seed, device):
        rewards = environment.rewards(_actor(target, environment, device), episodes, steps, seed)
    returns = np.array([episode @ span.gamma ** np.arange(len(episode)) for episode in rewards])
    if not np.isfinite(returns).all():
        raise InputError(
            environment.id, f"it gave {target.name} NaN or infinite rewards", "Check its rewards"
        )
    stderr = float(returns.std(ddof=1) / math.sqrt(episodes)) if episodes > 1 else None
    return Truth(float(returns.mean()), stderr, episodes)
