"""Tasks that played no part in choosing the defaults: training runs, narrow logs and images."""

from dataclasses import dataclass
from pathlib import Path

import catch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from stress import Narrow
from suite import SUITE
from tasks import BaseTask, Places, Policies

from torch_ope.files import scratch
from torch_ope.policies.formats.file_names import named_step
from torch_ope.policies.runs import checkpoints_in

_ENVS, _CHECKPOINTS = 8, 8


@dataclass(frozen=True)
class Run(BaseTask):
    """A PPO run, logged by its own sampling checkpoints. Each is valued both deterministic and sampling."""

    name: str
    env: str
    steps: int
    rollouts: int

    def _checkpoints(self, places: Places) -> list[Path]:
        folder = places.cache / f"{self.name}-{self.steps}"
        if not folder.exists():
            env = VecNormalize(make_vec_env(self.env, _ENVS, seed=0))
            model = PPO("MlpPolicy", env, n_steps=256, batch_size=128, seed=0, device="cpu")
            with scratch(places.cache) as partial:
                every = self.steps // _ENVS // _CHECKPOINTS
                model.learn(
                    self.steps, CheckpointCallback(every, str(partial / "run"), save_vecnormalize=True)
                )
                (partial / "run").rename(folder)
        return sorted(checkpoints_in(folder), key=lambda path: named_step(path) or 0)

    def policies(self, places: Places) -> Policies:
        return [
            {"path": path, "stochastic": how} for path in self._checkpoints(places) for how in (False, True)
        ]

    def behaviour(self, places: Places) -> Policies:
        return self.policies(places)[1::2]


@dataclass(frozen=True)
class Pixels(BaseTask):
    name: str = "pixels"
    env: str = catch.ENV
    sights: tuple[int, ...] = (4, 7, 9, 11, 15)
    rollouts: int = 1000

    def _chasers(self, *levels: float) -> Policies:
        return [
            {"policy": catch.Chaser(sight), "epsilon": level} for sight in self.sights for level in levels
        ]

    def policies(self, places: Places) -> Policies:
        return self._chasers(0.0, 0.3)

    def behaviour(self, places: Places) -> Policies:
        return self._chasers(0.2, 0.5)


_BY_NAME = {task.name: task for task in SUITE}
UNTUNED = (
    Run("run-invertedpendulum", "InvertedPendulum-v5", 32_768, 200),
    Run("run-lunarlander", "LunarLander-v3", 131_072, 300),
    Run("run-hopper", "Hopper-v5", 81_920, 100),
    Narrow("narrow-acrobot-ppo", _BY_NAME["acrobot"], "ppo"),
    Narrow("narrow-hopper-ppo", _BY_NAME["hopper"], "ppo"),
    Pixels(),
)
