"""Stable-Baselines3 and sb3-contrib agents, rebuilt as the library's own policy classes."""

from typing import Any

import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Normal

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.linear.kernels import fuse_
from torch_ope.observations import Observations, each, leaves
from torch_ope.policies.agent import Agent
from torch_ope.policies.formats.networks import to_bounds
from torch_ope.policies.formats.sb3.log_checks import check_stack_axis, check_unnormalised
from torch_ope.policies.formats.sb3.mujoco_versions import OldLayout
from torch_ope.policies.formats.sb3.normalizer_search import LastStep
from torch_ope.policies.formats.sb3.wrappers import Wrappers
from torch_ope.policies.normalizers import Statistics, normalizers
from torch_ope.policies.recurrent import Recurrent
from torch_ope.spaces import cases, describe, subspaces, upright

_HEADS = ("value_net", "q_net", "quantile_net", "critic.qf0", "action_net")


def _fits(statistics: Statistics | None, space: Any) -> bool:
    parts = subspaces(space)
    return all(
        key in parts and n.mean.shape == parts[key].shape for key, n in normalizers(statistics).items()
    )


class SB3Policy(Agent):
    """One of the library's policy modules, behind its wrappers and its normaliser. It takes `agent` over.

    `head` names the module whose last linear layer reads the agent's features: the critic, if there is one.
    `unproven` is the last step of an agent that is taken to have no normaliser, with nothing to confirm it.
    """

    unproven: LastStep | None = None

    def __init__(self, agent: Any, normalizer: Statistics | None, wrappers: Wrappers, source: str) -> None:
        super().__init__()
        space, self.action_space = agent.observation_space, agent.action_space
        self._frame, self.observation_space = wrappers.inner_spaces(space, source)
        self._parts, self.wrappers, self.history = subspaces(space), wrappers, wrappers.history
        self._normalizes_frames = _fits(normalizer, self._frame)
        if not (self._normalizes_frames or _fits(normalizer, space)):
            shapes = ", ".join(str(tuple(n.mean.shape)) for n in normalizers(normalizer).values())
            raise InputError(
                source,
                f"it takes {describe(space)}, but its normaliser has shape {shapes}",
                "Give its own with --normalizer; if it stacks frames, give it as {path: ..., frame_stack: N}",
            )
        self.normalizer = normalizer or nn.Identity()
        self.layout: OldLayout | None = None
        # VecNormalize works in float64, and rounding first would show in a coordinate that hardly varies.
        self.input_dtype = torch.float32 if normalizer is None else torch.float64
        self.agent: Any = agent
        fuse_(agent)
        modules = dict(agent.named_modules())
        self.head = next((name for name in _HEADS if name in modules), "")
        if getattr(self._actor, "use_sde", False):
            self.sampling_notes = (
                "its gSDE noise is drawn afresh at each step, where training kept it for longer",
            )
        self.is_distribution = hasattr(self._actor, "action_dist")
        if isinstance(space := self.action_space, Box):
            low, high = torch.tensor(space.low).float().flatten(), torch.tensor(space.high).float().flatten()
            self.middle, self.half_range = nn.Buffer((high + low) / 2), nn.Buffer((high - low) / 2)
        self.eval().requires_grad_(False)

    @property
    def _actor(self) -> Any:
        return getattr(self.agent, "actor", self.agent)

    def check_log(self, log: Transitions, source: str) -> None:
        check_stack_axis(log, self.wrappers.stack_axis, source)
        if self.unproven is not None and self.wrappers.frames == 1:
            check_unnormalised(log, self.unproven, source)

    def takes(self, shape: tuple[int, ...], part: Any) -> bool:
        sizes = self.layout.sizes if self.layout else ()
        return shape in [(size,) for size in sizes] or super().takes(shape, part)

    def _inputs(self, observations: Observations) -> Observations:
        if layout := self.layout:
            observations = each(lambda x: layout(x) if x.shape[1] in layout.sizes else x, observations)
        if isinstance(observations, Tensor):
            if self.wrappers.stack_axis == "last" and len(set(observations.shape[1:])) == 1:
                observations = observations.movedim(1, -1)
            return self.normalizer(upright(observations, self._parts[""]))
        if not self.history:
            return self.normalizer(
                {key: upright(observations[key], space) for key, space in self._parts.items()}
            )
        if self._normalizes_frames:
            return self.wrappers(observations, self._frame, self.normalizer)
        return self.normalizer(self.wrappers(observations, self._frame, nn.Identity()))

    def forward(self, observations: Observations) -> Tensor | Distribution | list[Categorical]:
        agent, inputs = self.agent, self._inputs(observations)
        discrete = not isinstance(self.action_space, Box)
        if not self.is_distribution:
            actions = agent._predict(inputs, deterministic=True)
            return (
                self.middle + self.half_range * actions if agent.squash_output and not discrete else actions
            )
        # The library's own distributions check their arguments, which waits for the device at every call.
        if hasattr(self._actor, "get_action_dist_params"):
            mean, log_std, more = self._actor.get_action_dist_params(inputs)
            return self._gaussian(mean, log_std, more.get("latent_sde"))
        if not type(agent).__module__.startswith(("stable_baselines3.", "sb3_contrib.")):
            # A user's subclass may have changed any step on the way to its distribution.
            own = agent.get_distribution(inputs).distribution
            return self._to_bounds(own) if isinstance(own, Normal) else own
        features = agent.extract_features(inputs)
        return self._distribution(features if agent.share_features_extractor else features[0])

    def _distribution(self, features: Tensor) -> Distribution | list[Categorical]:
        """An actor-critic's distribution over actions, from what its actor's layers take in."""
        latent = self.agent.mlp_extractor.forward_actor(features)
        scores = self.agent.action_net(latent)
        if isinstance(self.action_space, Box):
            return self._gaussian(scores, self.agent.log_std, latent if self.agent.use_sde else None)
        if isinstance(self.action_space, MultiBinary):
            return Bernoulli(logits=scores, validate_args=False)
        sizes = cases(self.action_space)[1].tolist()
        parts = [Categorical(logits=logits, validate_args=False) for logits in scores.split(sizes, 1)]
        return parts[0] if len(parts) == 1 else parts

    def _gaussian(self, mean: Tensor, log_std: Tensor, sde_latent: Tensor | None) -> Distribution:
        """The distribution of continuous actions. gSDE's noise is `sde_latent` times a Gaussian matrix."""
        if sde_latent is None:
            std = log_std.exp()
        else:
            std = (sde_latent.square() @ self._actor.action_dist.get_std(log_std).square()).sqrt()
        return self._to_bounds(Normal(mean, std, validate_args=False))

    def _to_bounds(self, gaussian: Normal) -> Distribution:
        return to_bounds(gaussian, self.middle, self.half_range) if self.agent.squash_output else gaussian

    def state_critic(self, observations: Observations) -> None:
        """Run the critic that sees only the state, if there is one, for the sake of hooks on its layers."""
        if hasattr(self.agent, "predict_values"):
            self.agent.predict_values(self._inputs(observations))

    def action_critic(self, observations: Observations, actions: Tensor) -> None:
        """Run the critic of state and action, if there is one. It takes actions scaled to [−1, 1]."""
        if hasattr(self.agent, "critic") and not isinstance(self.action_space, Discrete):
            scaled = (actions.flatten(1).float() - self.middle) / self.half_range
            self.agent.critic(self._inputs(observations), scaled)


class RecurrentSB3Policy(Recurrent, SB3Policy):
    """A RecurrentPPO agent. Its memory is its actor's LSTM state: each layer's h, and then each one's c."""

    def state_critic(self, observations: Observations) -> None:
        """Its critic is never run, since that has a memory of its own."""

    def first_memory(self, observations: Any) -> Tensor:
        lstm, given = self.agent.lstm_actor, next(iter(leaves(observations).values()))
        return torch.zeros(len(given), 2 * lstm.num_layers * lstm.hidden_size, device=given.device)

    def step(self, observations: Any, memory: Tensor) -> tuple[Any, Tensor]:
        from stable_baselines3.common.preprocessing import preprocess_obs

        agent, lstm = self.agent, self.agent.lstm_actor
        inputs = preprocess_obs(self._inputs(observations), agent.observation_space, agent.normalize_images)
        state = memory.unflatten(1, (2, lstm.num_layers, -1)).permute(1, 2, 0, 3).contiguous()
        hidden, following = lstm(agent.pi_features_extractor(inputs)[None], tuple(state))
        return self._distribution(hidden[0]), torch.stack(following).permute(2, 0, 1, 3).flatten(1)
