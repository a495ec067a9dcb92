"""Train the small run that `torch-ope demo` evaluates, and store it in the package."""

import tempfile
import zipfile
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

from torch_ope.demo import ENV, RUN

ENVS, ROLLOUT, CHECKPOINTS = 4, 256, 8


def main() -> None:
    torch.set_num_threads(1)
    env, network = make_vec_env(ENV, ENVS, seed=0), {"activation_fn": torch.nn.ReLU}
    model = PPO("MlpPolicy", env, n_steps=ROLLOUT, policy_kwargs=network, seed=0, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        model.learn(ENVS * 2 * ROLLOUT * CHECKPOINTS, CheckpointCallback(2 * ROLLOUT, folder))
        RUN.mkdir(exist_ok=True)
        for old in RUN.glob("*.zip"):
            old.unlink()
        for path in Path(folder).iterdir():
            # The optimiser's state is two thirds of each file, and evaluation does not read it.
            with (
                zipfile.ZipFile(path) as full,
                zipfile.ZipFile(RUN / path.name, "w", zipfile.ZIP_DEFLATED) as slim,
            ):
                for name in ("data", "policy.pth", "_stable_baselines3_version"):
                    slim.writestr(name, full.read(name))


if __name__ == "__main__":
    main()
