"""Nine tasks built on RL Zoo's pretrained agents: their policies, logs and true values.

The agents are from github.com/DLR-RM/rl-trained-agents (MIT licence, Antonin Raffin).
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Discrete

import torch_ope
from torch_ope.data.environment import Environment
from torch_ope.evaluation.results import Truth
from torch_ope.evaluation.simulation import true_value
from torch_ope.files import atomic
from torch_ope.linear.horizon import Horizon

TRANSITIONS = 100_000


@dataclass(frozen=True)
class Task:
    """Each agent is logged at both `log_noise` levels, and evaluated without noise and at `target_noise`.

    Noise is `epsilon` for discrete actions and `action_noise` for continuous ones.
    """

    name: str
    env: str
    zoo_version: str
    algorithms: str
    log_noise: tuple[float, float]
    target_noise: float
    rollouts: int

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.env)

    def _agents(self, zoo: Path, levels: tuple[float, float]) -> list[dict[str, Any]]:
        noise = "epsilon" if isinstance(self.environment.spaces.action, Discrete) else "action_noise"
        trained_on = f"{self.env.rpartition('-')[0]}-{self.zoo_version}"
        paths = [zoo / name / f"{trained_on}_1" / f"{trained_on}.zip" for name in self.algorithms.split()]
        return [{"path": path, noise: level} for path in paths for level in levels]

    def policies(self, zoo: Path) -> list[dict[str, Any]]:
        return self._agents(zoo, (0.0, self.target_noise))

    def _cached(self, zoo: Path, cache: Path, name: str) -> Path:
        """A path that changes with the task's definition and with its agents."""
        digest = hashlib.sha256(repr(self).encode())
        for policy in self.policies(zoo)[::2]:
            digest.update(policy["path"].read_bytes())
        return cache / f"{self.name}-{digest.hexdigest()[:8]}-{name}"

    def log(self, zoo: Path, cache: Path, seed: int) -> Path:
        path = self._cached(zoo, cache, f"log-{seed}.npz")
        if not path.exists():
            agents = self._agents(zoo, self.log_noise)
            torch_ope.collect(self.env, agents, TRANSITIONS, seed=seed, out=path, progress=True)
        return path

    def truths(self, zoo: Path, cache: Path, span: Horizon) -> list[Truth]:
        path = self._cached(zoo, cache, f"truth-{span.gamma}-{span.steps}.json")
        if not path.exists():
            truths = [
                asdict(true_value(self.environment, target, span, self.rollouts, 0, torch.device("cpu")))
                for target in torch_ope.load_policies(self.policies(zoo))
            ]
            with atomic(path) as partial:
                partial.write_text(json.dumps(truths))
        return [Truth(**fields) for fields in json.loads(path.read_text())]


TASKS = (
    Task("cartpole", "CartPole-v1", "v1", "a2c dqn ppo qrdqn trpo", (0.3, 0.8), 0.5, 600),
    Task("acrobot", "Acrobot-v1", "v1", "a2c dqn ppo qrdqn trpo", (0.2, 0.6), 0.4, 600),
    Task("mountaincar", "MountainCar-v0", "v0", "a2c dqn ppo qrdqn trpo", (0.2, 0.6), 0.4, 600),
    Task("pendulum", "Pendulum-v1", "v1", "a2c ppo sac tqc trpo", (0.3, 1.0), 0.8, 1200),
    Task("lunarlander", "LunarLander-v3", "v2", "a2c dqn ppo trpo", (0.2, 0.6), 0.4, 600),
    Task("hopper", "Hopper-v5", "v3", "a2c ars ppo sac trpo", (0.2, 0.5), 0.4, 200),
    Task("halfcheetah", "HalfCheetah-v5", "v3", "a2c ars ppo sac trpo", (0.2, 0.5), 0.4, 100),
    Task("walker", "Walker2d-v5", "v3", "a2c ars sac tqc trpo", (0.2, 0.5), 0.4, 200),
    Task("llcont", "LunarLanderContinuous-v3", "v2", "a2c ars ddpg ppo trpo", (0.3, 0.8), 0.6, 500),
)
