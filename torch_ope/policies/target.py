"""A policy together with the way it is run: deterministic or sampled, with or without added noise."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, TransformedDistribution
from torch.nn.functional import one_hot

from torch_ope.data.frame_history import FrameHistory
from torch_ope.errors import InputError
from torch_ope.modules import Frozen
from torch_ope.observations import Observations, parts
from torch_ope.policies.protocol import Policy
from torch_ope.spaces import Space, Spaces, cases, describe, numbered, raw


def mode(distribution: Distribution) -> Tensor:
    """The deterministic action. For a squashed Gaussian, that is the squashed mean."""
    if not isinstance(distribution, TransformedDistribution):
        return distribution.mode
    action = mode(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action


def _joint_probabilities(output: Any, counts: list[int]) -> Tensor | None:
    """Of each combination, from one `Categorical` over those or from independent coordinates of `counts`."""
    while isinstance(output, Independent):
        output = output.base_dist
    if isinstance(output, Categorical) and len(output.batch_shape) == 1:
        # Its logits are normalised already, and a softmax over so few columns is slow.
        quick = type(output) is Categorical and "probs" not in vars(output)
        return output.logits.exp() if quick else output.probs
    if isinstance(output, Bernoulli):
        coordinates = list(
            torch.stack([1 - output.probs, output.probs], -1).reshape(len(output.probs), -1, 2).unbind(1)
        )
    elif isinstance(output, Categorical) and output.probs.ndim > 2:
        coordinates = list(output.probs.flatten(1, -2).unbind(1))
    else:
        coordinates = [] if isinstance(output, Distribution) else [each.probs for each in output]
    if [list(probabilities.shape[1:]) for probabilities in coordinates] != [[count] for count in counts]:
        return None
    return reduce(lambda joint, last: (joint[:, :, None] * last[:, None]).flatten(1), coordinates)


@dataclass(frozen=True, eq=False)
class Target:
    """One policy to evaluate. `run` names the curve that it is a point of.

    `scaled` is whether its continuous actions are in [−1, 1], to be rescaled; None where that is not known.
    """

    policy: Policy
    name: str
    run: str
    step: int | None = None
    stochastic: bool = False
    epsilon: float = 0.0
    action_noise: float = 0.0
    spaces: Spaces | None = None
    path: str | None = None
    normalizer: str | None = None
    notes: tuple[str, ...] = ()
    scaled: bool | None = False

    @property
    def source(self) -> str:
        return self.path or self.name

    @property
    def is_random(self) -> bool:
        return self.stochastic or self.epsilon > 0 or self.action_noise > 0

    @property
    def history(self) -> FrameHistory:
        history = getattr(self.policy, "history", None)
        return history if isinstance(history, FrameHistory) else FrameHistory()

    @cached_property
    def _network(self) -> Frozen:
        return Frozen(self.policy, self.source, default_device=torch.device("cpu"))

    def output(self, observations: Observations, known: Any = None) -> Any:
        """What the policy returns, before any noise: a tensor, a distribution, or several `Categorical`s.

        Here and below, `known` is that output where it has been computed already.
        """
        output = self._network(observations) if known is None else known
        several = (
            isinstance(output, list | tuple) and output and all(isinstance(x, Categorical) for x in output)
        )
        if not (isinstance(output, Tensor | Distribution) or several):
            cause = f"it returned a {type(output).__name__}"
            raise InputError(self.source, cause, "Return a tensor of actions or scores, or a Distribution")
        if self.stochastic and isinstance(output, Tensor):
            cause = "it is marked stochastic, but has no distribution to sample from"
            raise InputError(self.source, cause, "Use epsilon or action_noise, or return a Distribution")
        return output

    def _misfit(self, output: Any, space: Space) -> InputError:
        shown = f"{output.dtype} {list(output.shape)}" if isinstance(output, Tensor) else repr(output)
        cause = f"it returned {shown}, which does not fit the actions, {describe(space)}"
        return InputError(self.source, cause, "Check that it was made for this environment, or pass --env")

    def probabilities(self, observations: Observations, space: Discrete, known: Any = None) -> Tensor:
        """π(a | s) for discrete actions, [N, A]."""
        if self.action_noise:
            raise InputError(self.source, "action_noise needs continuous actions", "Use epsilon")
        given = parts(observations)[0]
        rows, n, (starts, counts) = len(given), int(space.n), cases(raw(space))
        output = self.output(observations, known)
        scores = output if isinstance(output, Tensor) else _joint_probabilities(output, counts.tolist())
        if scores is None:
            raise self._misfit(output, space)
        if scores.shape == (rows, n) and scores.is_floating_point():
            chosen = scores
            if not self.stochastic:
                # argmax would hide a NaN.
                chosen = torch.where(scores.isnan(), torch.nan, one_hot(scores.argmax(-1), n))
        elif scores is output and scores.shape[:1] == (rows,) and scores[0].numel() == len(counts):
            if scores.is_floating_point() and (scores.nan_to_num() % 1).any():
                raise self._misfit(scores, space)
            chosen = numbered(scores, starts, counts)[:, None] == torch.arange(n, device=scores.device)
            chosen = torch.where(chosen.any(-1, keepdim=True), chosen, torch.nan)
        else:
            raise self._misfit(scores, space)
        return (1 - self.epsilon) * chosen.to(given.device, torch.float32) + self.epsilon / n

    def _needs_rescaling(self, space: Box) -> bool:
        if self.scaled is False or ((space.low == -1).all() and (space.high == 1).all()):
            return False
        if self.scaled is None:
            cause = "its ONNX graph may act in [-1, 1] or in the environment's units, and nothing shows which"
            remedy = "Give it as {path: ..., action_units: scaled} for a SAC or TD3 actor, or else with as-is"
            raise InputError(self.source, cause, remedy)
        if not space.is_bounded():
            raise InputError(self.source, "scaled actions need the bounds to rescale them to", "Pass --env")
        return True

    def draws(self, observations: Observations, space: Box, count: int, known: Any = None) -> Tensor:
        """`count` continuous actions for each observation, [count, N, *shape]."""
        if (self.epsilon or self.action_noise) and not space.is_bounded():
            raise InputError(self.source, "epsilon and action_noise need bounded actions", "Pass --env")
        output = self.output(observations, known)
        if isinstance(output, Tensor):
            actions = output[None]
        elif not isinstance(output, Distribution):
            raise self._misfit(output, space)
        else:
            actions = output.sample((count,)) if self.stochastic else mode(output)[None]
        given = parts(observations)[0]
        shape = (len(given), *space.shape)
        if actions[0].numel() != torch.Size(shape).numel() or not actions.is_floating_point():
            raise self._misfit(actions[0], space)
        actions = actions.to(given.device, torch.float32).reshape(-1, *shape).expand(count, *shape)
        low, high = _bounds(
            space.low.astype("f4").tobytes(), space.high.astype("f4").tobytes(), space.shape, actions.device
        )
        if self._needs_rescaling(space):
            actions = low + (actions + 1) / 2 * (high - low)
        actions = actions.clamp(low, high)
        if self.action_noise:
            noise = torch.randn_like(actions) * (self.action_noise * (high - low) / 2)
            actions = (actions + noise).clamp(low, high)
        if self.epsilon:
            coins = torch.rand(*actions.shape[:2], *(1 for _ in space.shape), device=actions.device)
            actions = torch.where(
                coins < self.epsilon, low + torch.rand_like(actions) * (high - low), actions
            )
        return actions

    def unchecked_choice(
        self, observations: Observations, space: Space, draws: int, known: Any = None
    ) -> Tensor:
        """As `choice`, but with NaN where it fails, so that it need not wait for the device."""
        if isinstance(space, Discrete):
            return self.probabilities(observations, space, known)
        return self.draws(observations, space, draws if self.is_random else 1, known)

    def choice(self, observations: Observations, space: Space, draws: int, known: Any = None) -> Tensor:
        """Its probabilities of discrete actions, or `draws` continuous ones: only one if it is not random."""
        choice = self.unchecked_choice(observations, space, draws, known)
        if not choice.isfinite().all():
            cause = f"it returned NaN, or an action outside {describe(space)}"
            raise InputError(self.source, cause, "Check its weights, and that it suits this environment")
        return choice

    def sample(self, observations: Observations, space: Space) -> Tensor:
        """One action for each observation, as an environment takes it."""
        return drawn(self.choice(observations, space, 1), space)


@lru_cache(16)
@torch.inference_mode(False)
def _bounds(low: bytes, high: bytes, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A space's float32 bounds, kept on the device so that no step copies them there."""
    return torch.frombuffer(bytearray(low + high), dtype=torch.float32).view(2, *shape).to(device)


def drawn(choice: Tensor, space: Space) -> Tensor:
    """One action a row, from `Target.choice`."""
    return torch.multinomial(choice, 1)[:, 0] if isinstance(space, Discrete) else choice[0]
