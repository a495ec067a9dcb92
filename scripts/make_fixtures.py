"""Write tests/written/ with d3rlpy's and CleanRL's own code, along with the actions that those give.

Run it where d3rlpy 2.8.1 is installed, with the path of a clone of github.com/vwxyzjn/cleanrl.
"""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

OUT = Path(__file__).parent.parent / "tests" / "written"
RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(64, 3)).astype(np.float32)
IMAGES = RNG.integers(256, size=(32, 2, 10, 10), dtype=np.uint8)
SAMPLES = 4000


def shaken(network: torch.nn.Module) -> None:
    """Weights and running statistics that are far from their first values."""
    for name, weight in network.state_dict().items():
        if name.endswith(("weight", "bias", "logstd", "running_mean")) and "action_" not in name:
            weight.normal_(std=1.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.3)


def d3rlpy_configs() -> dict[str, Any]:
    from d3rlpy import algos, models, preprocessing

    plain = models.VectorEncoderFactory([8, 6])
    odd = models.VectorEncoderFactory([8, 6], "swish", True, True, 0.2, last_activation="tanh")
    pixels = models.PixelEncoderFactory([[3, 4, 2], [4, 2, 1]], 8, use_batch_norm=True)
    standard = {"observation_scaler": preprocessing.StandardObservationScaler([1, 0, -1], [2, 0.5, 0.01])}
    ranges = {"observation_scaler": preprocessing.MinMaxObservationScaler([-3, -2, -1], [1, 2, 3])}
    ranges["action_scaler"] = preprocessing.MinMaxActionScaler([-1, 0], [3, 1])
    both = {"actor_encoder_factory": plain, "critic_encoder_factory": plain}
    quantiles = {"q_func_factory": models.QRQFunctionFactory(n_quantiles=5), "n_critics": 2}
    return {
        "dqn": algos.DQNConfig(encoder_factory=odd),
        "discrete_cql": algos.DiscreteCQLConfig(encoder_factory=plain, **quantiles),
        "discrete_bcq": algos.DiscreteBCQConfig(encoder_factory=plain, action_flexibility=0.6),
        "discrete_bc": algos.DiscreteBCConfig(encoder_factory=plain),
        "discrete_sac": algos.DiscreteSACConfig(**both),
        "pixels": algos.DoubleDQNConfig(
            encoder_factory=pixels, observation_scaler=preprocessing.PixelObservationScaler()
        ),
        "bc": algos.BCConfig(encoder_factory=plain, policy_type="stochastic", **standard),
        "td3_plus_bc": algos.TD3PlusBCConfig(**both, **ranges),
        "cql": algos.CQLConfig(**both, **ranges),
        "iql": algos.IQLConfig(value_encoder_factory=plain, **both, **ranges),
        "awac": algos.AWACConfig(**both),
        "crr": algos.CRRConfig(**both),
    }


def write_d3rlpy(expected: dict[str, Any]) -> None:
    import d3rlpy

    d3rlpy.seed(0)
    for name, config in d3rlpy_configs().items():
        algo, inputs = config.create(), IMAGES if name == "pixels" else VECTORS
        algo.create_impl(inputs.shape[1:], 4 if algo.get_action_type() == d3rlpy.ActionSpace.DISCRETE else 2)
        # Random weights often choose one action everywhere, which would test little.
        for _ in range(1000):
            for network in algo.impl.modules.get_torch_modules().values():
                shaken(network)
            if len(np.unique(algo.predict(inputs))) > 2:
                break
        algo.save(str(OUT / f"{name}.d3"))
        expected[f"{name}.d3"] = algo.predict(inputs)
        if name in ("discrete_sac", "cql", "iql", "awac"):
            expected[f"{name}.d3 samples"] = quantiles(algo.sample_action(inputs[[0] * SAMPLES]))
        if name == "td3_plus_bc":
            algo.save_policy(str(OUT / "d3rlpy_policy.pt"))

    with np.load(OUT.parent / "stored" / "log_1.npz") as log:
        columns = [log[name] for name in ("observations", "actions", "rewards", "terminals", "timeouts")]
    with (OUT / "d3rlpy_log.h5").open("w+b") as file:
        d3rlpy.dataset.MDPDataset(*columns).dump(file)


def quantiles(samples: Any) -> Any:
    return np.quantile(
        np.asarray(samples).reshape(SAMPLES, -1), np.linspace(0.025, 0.975, 20), axis=0, method="lower"
    )


def classes(script: Path) -> dict[str, Any]:
    """The script's networks, with its wide layers narrowed to keep the files small."""
    tree = ast.parse(script.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value in (64, 84, 120, 256):
            node.value = 8
    wanted = ("QNetwork", "Actor", "Agent", "layer_init")
    tree.body = [node for node in tree.body if getattr(node, "name", "") in wanted]
    scope = {"torch": torch, "np": np, "nn": torch.nn, "F": torch.nn.functional} | vars(torch.distributions)
    exec(compile(tree, script, "exec"), scope)
    return scope


@torch.no_grad()
def write_cleanrl(clone: Path, expected: dict[str, Any]) -> None:
    inputs = torch.tensor(VECTORS)
    for name in (
        "dqn",
        "c51",
        "ppo",
        "ppo_continuous_action",
        "ddpg_continuous_action",
        "td3_continuous_action",
    ):
        actions = Box(np.array([-1, 0]), np.array([3, 1])) if "continuous" in name else Discrete(4)
        env = SimpleNamespace(
            single_observation_space=Box(-9, 9, (3,)), single_action_space=actions, action_space=actions
        )
        found = classes(clone / "cleanrl" / f"{name}.py")
        network = (found.get("Actor") or found.get("Agent") or found["QNetwork"])(env)
        shaken(network)
        saved, file = network.state_dict(), f"{name}.cleanrl_model"
        if name == "dqn":
            expected[file] = network(inputs).argmax(1)
        elif name == "c51":
            saved, expected[file] = (
                {"model_weights": saved, "args": {"n_atoms": 101}},
                network.get_action(inputs)[0],
            )
        elif "ppo" in name:
            expected[file] = network.actor(inputs).argmax(1) if name == "ppo" else network.actor_mean(inputs)
            expected[f"{file} samples"] = quantiles(network.get_action_and_value(inputs[[0] * SAMPLES])[0])
        else:
            critics = [found["QNetwork"](env).state_dict() for _ in range(1 + ("td3" in name))]
            saved, expected[file] = (saved, *critics), network(inputs)
        torch.save(saved, OUT / file)


def main() -> None:
    OUT.mkdir(exist_ok=True)
    expected: dict[str, Any] = {"vectors": VECTORS, "images": IMAGES}
    write_d3rlpy(expected)
    write_cleanrl(Path(sys.argv[1]), expected)
    np.savez_compressed(OUT / "expected.npz", allow_pickle=False, **expected)


if __name__ == "__main__":
    main()
