"""Write tests/written/old/ with an old release of d3rlpy or Stable-Baselines3, and the actions that it gives.

Run it with Python 3.9 and torch 2.0, once beside each of d3rlpy 1.1.1, d3rlpy 2.0.4 and
stable-baselines3 1.6.2, naming that package as its argument.
"""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from make_fixtures import IMAGES, SAMPLES, VECTORS, quantiles, shaken

OUT = Path(__file__).parent.parent / "tests" / "written" / "old"


def d3rlpy_algorithms(d3rlpy: Any, first: bool) -> dict[str, Any]:
    encoders, scalers = d3rlpy.models.encoders, d3rlpy.preprocessing
    key, kind = ("scaler", "Scaler") if first else ("observation_scaler", "ObservationScaler")
    plain = encoders.VectorEncoderFactory([8, 6])
    odd = encoders.VectorEncoderFactory([8, 6], "swish", True, 0.2)
    pixels = encoders.PixelEncoderFactory([[3, 4, 2], [4, 2, 1]], 8, use_batch_norm=True)
    standard = getattr(scalers, f"Standard{kind}")(mean=np.array([1, 0, -1]), std=np.array([2, 0.5, 0.1]))
    ranges = getattr(scalers, f"MinMax{kind}")(minimum=np.array([-3, -2, -1]), maximum=np.array([1, 2, 3]))
    actions = scalers.MinMaxActionScaler(minimum=np.array([-1, 0]), maximum=np.array([3, 1]))
    actor = {"actor_encoder_factory": plain, "critic_encoder_factory": plain, "action_scaler": actions}
    options = {
        "DoubleDQN": {"encoder_factory": odd, key: standard, "n_critics": 2},
        "DiscreteBCQ": {"encoder_factory": pixels, key: getattr(scalers, f"Pixel{kind}")()},
        "TD3PlusBC": {**actor, key: ranges},
        "IQL": {**actor, "value_encoder_factory": plain},
    }
    if first:
        return {name: getattr(d3rlpy.algos, name)(**own) for name, own in options.items()}
    return {name: getattr(d3rlpy.algos, f"{name}Config")(**own).create() for name, own in options.items()}


def write_d3rlpy(d3rlpy: Any) -> None:
    first = d3rlpy.__version__ < "2"
    for name, algo in d3rlpy_algorithms(d3rlpy, first).items():
        inputs = IMAGES if name == "DiscreteBCQ" else VECTORS
        algo.create_impl(inputs.shape[1:], 4 if name.startswith("D") else 2)
        # Random weights often choose one action everywhere, which would test little.
        while True:
            for network in vars(algo.impl).values():
                if isinstance(network, torch.nn.Module):
                    shaken(network)
            if len(np.unique(algo.predict(inputs))) > 2:
                break
        folder = OUT / f"d3rlpy-{d3rlpy.__version__}-{name}"
        folder.mkdir(parents=True, exist_ok=True)
        if first:
            logger = d3rlpy.logger.D3RLPyLogger("run", root_dir=tempfile.mkdtemp(), verbose=False)
            algo.save_params(logger)
            logger.save_model(100, algo)
            shutil.copytree(logger.logdir, folder, dirs_exist_ok=True)
        else:
            algo.save(str(folder / "model_100.d3"))
        more = {"samples": quantiles(algo.sample_action(inputs[[0] * SAMPLES]))} if name == "IQL" else {}
        np.savez_compressed(folder / "expected.npz", inputs=inputs, actions=algo.predict(inputs), **more)


def write_stable_baselines(sb3: Any) -> None:
    gym = importlib.import_module("gym")
    images = np.random.default_rng(0).integers(2, size=(6, 1, 36, 36), dtype=np.uint8) * 255
    for name, inputs, options in (
        ("CnnPolicy", images, {"features_extractor_kwargs": {"features_dim": 8}}),
        ("MlpPolicy", VECTORS, {"net_arch": [8, 7, {"pi": [6], "vf": [5, 4]}]}),
    ):
        env = gym.Env()
        low, high = (0, 255) if name == "CnnPolicy" else (-9, 9)
        env.observation_space = gym.spaces.Box(low, high, inputs.shape[1:], inputs.dtype)
        env.action_space = gym.spaces.Box(-9, 9, (2,))
        model, folder = sb3.PPO(name, env, policy_kwargs=options, seed=0), OUT / f"sb3-1.6.2-{name}"
        shaken(model.policy)
        # The convolutions have a fixed size, so they are made to repeat, and the zip packed.
        for weight in model.policy.parameters():
            if weight.ndim == 4 and weight.shape[1] > 1:
                weight.data[:] = weight.data[:1].clone() * torch.sign(weight.data[:, :1, :1, :1])
        model.save(folder / "model.zip", exclude=["lr_schedule", "clip_range"])
        with tempfile.TemporaryDirectory() as unpacked:
            shutil.unpack_archive(folder / "model.zip", unpacked)
            Path(unpacked, "system_info.txt").unlink()
            shutil.make_archive(str(folder / "model"), "zip", unpacked)
        actions = model.predict(inputs, deterministic=True)[0]
        np.savez_compressed(folder / "expected.npz", inputs=inputs, actions=actions)


if __name__ == "__main__":
    torch.manual_seed(0)
    package = importlib.import_module(sys.argv[1])
    (write_d3rlpy if sys.argv[1] == "d3rlpy" else write_stable_baselines)(package)
