"""Write tests/written/onnx/: Stable-Baselines3 agents as torch exports them, and the actions of `predict`.

torch's exporter needs the onnxscript package.
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import onnx
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import DQN, PPO, SAC

OUT = Path(__file__).parent.parent / "tests" / "written" / "onnx"


class Deterministic(torch.nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observations: torch.Tensor) -> Any:
        return self.policy(observations, deterministic=True)


def main() -> None:
    OUT.mkdir(exist_ok=True)
    expected: dict[str, Any] = {"inputs": np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)}
    for algorithm in (SAC, PPO, DQN):
        env: Any = gymnasium.Env()
        env.observation_space = Box(-9, 9, (3,))
        env.action_space = Discrete(3) if algorithm is DQN else Box(-1, 3, (2,))
        model, name = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, seed=0), algorithm.__name__
        for weight in model.policy.parameters():
            torch.nn.init.normal_(weight, std=0.5)
        expected[name.lower()] = model.predict(expected["inputs"], deterministic=True)[0]
        torch.distributions.Distribution.set_default_validate_args(False)
        program = torch.onnx.export(Deterministic(model.policy).eval(), (torch.zeros(1, 3),), verbose=False)
        assert program is not None
        graph = program.model_proto
        # These hold stack traces, with the paths of the machine.
        for node in graph.graph.node:
            node.ClearField("metadata_props")
        onnx.save(graph, OUT / f"{name.lower()}.onnx")
    np.savez_compressed(OUT / "expected.npz", **expected)


if __name__ == "__main__":
    main()
