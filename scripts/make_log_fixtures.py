"""Write tests/stored/log_1.npz into tests/written/, with other tools' own code.

Run it on Python 3.11 with ray[rllib] 2.9.3, minari 0.4.3, imitation 1.0.1, datasets 2.16.1 and jsonpickle.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np
from imitation.data import serialize, types
from ray.rllib.evaluation.sample_batch_builder import SampleBatchBuilder
from ray.rllib.offline.json_writer import JsonWriter

OUT = Path(__file__).parent.parent / "tests" / "written"
Episode = dict[str, Any]


def episodes() -> list[Episode]:
    with np.load(OUT.parent / "stored" / "log_1.npz") as log:
        ends = np.flatnonzero(log["terminals"] | log["timeouts"]) + 1
        names = [name for name in log if log[name].ndim]
        found = [{name: log[name][a:b] for name in names} for a, b in zip([0, *ends], ends, strict=False)]
    return [
        each | {"seen": np.append(each["observations"], each["next_observations"][-1:], 0)} for each in found
    ]


def write_rllib(log: list[Episode], folder: str) -> None:
    """In batches of 10 steps, which episodes span."""
    builder, writer = SampleBatchBuilder(), JsonWriter(folder)
    names = {
        "obs": "observations",
        "new_obs": "next_observations",
        "actions": "actions",
        "rewards": "rewards",
    }
    names |= {"terminateds": "terminals", "truncateds": "timeouts"}
    for number, episode in enumerate(log):
        for t in range(len(episode["rewards"])):
            step = {name: episode[ours][t] for name, ours in names.items()}
            builder.add_values(t=t, eps_id=9 - number, agent_index=0, action_prob=0.5, infos={}, **step)
            if builder.count == 10:
                writer.write(builder.build_and_reset())
    if builder.count:
        writer.write(builder.build_and_reset())
    shutil.copy(next(Path(folder).glob("*.json")), OUT / "rllib.json")


def write_minari(log: list[Episode], folder: str) -> None:
    os.environ["MINARI_DATASETS_PATH"] = folder
    names = {"observations": "seen", "actions": "actions", "rewards": "rewards"}
    names |= {"terminations": "terminals", "truncations": "timeouts"}
    buffers = [{name: episode[ours] for name, ours in names.items()} for episode in log]
    old: Any = minari
    old.create_dataset_from_buffers("cartpole-old-v0", buffers, gymnasium.make("CartPole-v1"))
    shutil.copytree(Path(folder, "cartpole-old-v0"), OUT / "minari_0.4", dirs_exist_ok=True)


def main() -> None:
    log = episodes()
    for write in (write_rllib, write_minari):
        with tempfile.TemporaryDirectory() as folder:
            write(log, folder)
    trajectories = [
        types.TrajectoryWithRew(each["seen"], each["actions"], None, each["terminals"][-1], each["rewards"])
        for each in log
    ]
    serialize.save(OUT / "imitation", trajectories)


if __name__ == "__main__":
    main()
