"""Nine tasks built on RL Zoo's pretrained agents.

The agents are from github.com/DLR-RM/rl-trained-agents (MIT licence, Antonin Raffin).
"""

from dataclasses import dataclass

from gymnasium.spaces import Discrete
from tasks import BaseTask, Places, Policies


@dataclass(frozen=True)
class Task(BaseTask):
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

    def agents(self, places: Places, algorithms: str, levels: tuple[float, ...]) -> Policies:
        noise = "epsilon" if isinstance(self.environment.spaces.action, Discrete) else "action_noise"
        trained_on = f"{self.env.rpartition('-')[0]}-{self.zoo_version}"
        paths = [places.zoo / name / f"{trained_on}_1" / f"{trained_on}.zip" for name in algorithms.split()]
        return [{"path": path, noise: level} for path in paths for level in levels]

    def policies(self, places: Places) -> Policies:
        return self.agents(places, self.algorithms, (0.0, self.target_noise))

    def behaviour(self, places: Places) -> Policies:
        return self.agents(places, self.algorithms, self.log_noise)


SUITE = (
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
