"""Each reader's CPU time and memory, beside the time of its format's own library. It runs on Linux."""

import argparse
import base64
import json
import multiprocessing
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box
from metrics import show
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pyarrow import csv, ipc, parquet
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import save_to_pkl

import torch_ope

_LENGTH, _STATES, _ACTIONS = 500, Box(-np.inf, np.inf, (11,)), Box(-2, 2, (3,))
Arrays = dict[str, Any]


def _arrays(rows: int) -> Arrays:
    rng = np.random.default_rng(0)
    paths = rng.standard_normal((rows // _LENGTH, _LENGTH + 1, 11), np.float32).cumsum(1)
    return {
        "observations": paths[:, :-1].reshape(rows, -1),
        "actions": rng.uniform(-2, 2, (rows, 3)).astype(np.float32),
        "rewards": rng.standard_normal(rows, np.float32),
        "next_observations": paths[:, 1:].reshape(rows, -1),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % _LENGTH == _LENGTH - 1,
    }


def _episodes(arrays: Arrays) -> list[Arrays]:
    firsts = range(0, len(arrays["rewards"]), _LENGTH)
    return [{name: array[first : first + _LENGTH] for name, array in arrays.items()} for first in firsts]


def _table(arrays: Arrays) -> Any:
    flat = {name: array for name, array in arrays.items() if array.ndim == 1}
    wide = (name for name in arrays if name not in flat)
    return pa.table(
        flat | {f"{name}_{i}": column for name in wide for i, column in enumerate(arrays[name].T)}
    )


def _write_hdf5(arrays: Arrays, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file.update(arrays)


def _read_hdf5(path: Path) -> Arrays:
    found: Arrays = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item[()]} if hasattr(item, "shape") else {}))
    return found


def _write_d3rlpy(arrays: Arrays, path: Path) -> None:
    names, episodes = [b"observations", b"actions", b"rewards"], _episodes(arrays)
    stored: Arrays = {"columns": [*names, b"terminated"], "num_episodes": len(episodes)}
    for number, episode in enumerate(episodes):
        stored |= {f"{name.decode()}_{number}": episode[name.decode()] for name in names}
        stored[f"terminated_{number}"] = False
    _write_hdf5(stored, path)


def _write_minari(arrays: Arrays, path: Path) -> None:
    path.mkdir()
    storage = MinariStorage.new(path / "data", _STATES, _ACTIONS, data_format=path.name)
    storage.update_metadata({"dataset_id": "log-v0", "minari_version": minari.__version__})
    storage.update_episodes(
        EpisodeBuffer(
            observations=seen,
            actions=each["actions"],
            rewards=each["rewards"],
            terminations=each["terminals"],
            truncations=each["timeouts"],
        )
        for each, seen in zip(_episodes(arrays), _with_last_observations(arrays), strict=True)
    )


def _write_buffer(arrays: Arrays, path: Path) -> None:
    rows = len(arrays["rewards"])
    buffer = ReplayBuffer(rows + 1, _STATES, _ACTIONS)
    stored = arrays | {"dones": arrays["timeouts"], "actions": arrays["actions"] / 2}
    for name in stored.keys() - {"terminals"}:
        getattr(buffer, name)[:rows, 0] = stored[name]
    buffer.pos = rows
    save_to_pkl(path, buffer)


def _write_rllib(arrays: Arrays, path: Path) -> None:
    names = {"actions": "actions", "rewards": "rewards", "terminateds": "terminals", "truncateds": "timeouts"}
    with path.open("w") as file:
        for number, each in enumerate(_episodes(arrays)):
            batch = {"type": "SampleBatch", "eps_id": [number] * _LENGTH, "t": list(range(_LENGTH))}
            for name, ours in (("obs", "observations"), ("new_obs", "next_observations")):
                batch[name] = base64.b64encode(pa.compress(pickle.dumps(each[ours]), "lz4")).decode()
            print(json.dumps(batch | {name: each[ours].tolist() for name, ours in names.items()}), file=file)


def _read_rllib(path: Path) -> None:
    with path.open() as file:
        for batch in map(json.loads, file):
            for name in ("obs", "new_obs"):
                pickle.loads(pa.input_stream(pa.py_buffer(base64.b64decode(batch[name])), "lz4").read())


def _with_last_observations(arrays: Arrays) -> list[Any]:
    return [
        np.concatenate([each["observations"], each["next_observations"][-1:]]) for each in _episodes(arrays)
    ]


def _write_imitation(arrays: Arrays, path: Path) -> None:
    def by_episode(steps: Any, length: int) -> Any:
        cells = pa.FixedSizeListArray.from_arrays(steps.ravel(), steps.shape[1]) if steps.ndim > 1 else steps
        return pa.ListArray.from_arrays(np.arange(0, len(steps) + 1, length), cells)

    columns = {
        "obs": by_episode(np.concatenate(_with_last_observations(arrays)), _LENGTH + 1),
        "acts": by_episode(arrays["actions"], _LENGTH),
        "rews": by_episode(arrays["rewards"], _LENGTH),
        "terminal": arrays["terminals"][::_LENGTH],
    }
    path.mkdir()
    (path / "dataset_info.json").write_text(json.dumps({"features": dict.fromkeys(columns)}))
    with ipc.new_stream(path / "data-0.arrow", (table := pa.table(columns)).schema) as file:
        file.write(table)


def _write_robomimic(arrays: Arrays, path: Path) -> None:
    names = {"obs/state": "observations", "next_obs/state": "next_observations", "dones": "terminals"}
    names |= {"actions": "actions", "rewards": "rewards"}
    episodes = enumerate(_episodes(arrays))
    _write_hdf5(
        {f"data/demo_{n}/{name}": each[ours] for n, each in episodes for name, ours in names.items()}, path
    )


def _write_parts(arrays: Arrays, path: Path) -> None:
    parquet.write_to_dataset(
        _table(arrays), path, max_rows_per_file=30_000, row_group_size=30_000, use_threads=False
    )


def _write_labelled(arrays: Arrays, path: Path) -> None:
    """With an observation and actions of text, an observation with gaps, and no successors."""
    rows, words = np.arange(len(arrays["rewards"])), np.array(["north", "south", "east"])
    table = _table({name: arrays[name] for name in ("observations", "rewards", "terminals")})
    added = {
        "observations_11": words[rows // _LENGTH % 3],
        "observations_12": pa.array(rows % 5, mask=rows % 7 == 0),
        "action": words[arrays["actions"].argmax(1)],
        "episode": rows // _LENGTH,
        "step": rows % _LENGTH,
    }
    csv.write_csv(pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added), path)


def _read_buffer(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _read_minari(path: Path) -> Any:
    return list(minari.MinariDataset(path / "data"))


def _columns(table: Any) -> Any:
    return [column.to_numpy() for column in table.columns]


FORMATS: dict[str, tuple[Callable[[Arrays, Path], Any], Callable[[Path], Any]]] = {
    "log.npz": (lambda arrays, path: np.savez(path, **arrays), lambda path: dict(np.load(path))),
    "d4rl.hdf5": (_write_hdf5, _read_hdf5),
    "d3rlpy.h5": (_write_d3rlpy, _read_hdf5),
    "minari/hdf5": (_write_minari, _read_minari),
    "minari/arrow": (_write_minari, _read_minari),
    "buffer.pkl": (_write_buffer, _read_buffer),
    "rllib.json": (_write_rllib, _read_rllib),
    "imitation": (
        _write_imitation,
        lambda path: ipc.open_stream((path / "data-0.arrow").read_bytes()).read_all(),
    ),
    "robomimic.hdf5": (_write_robomimic, _read_hdf5),
    "parts": (_write_parts, lambda path: _columns(parquet.read_table(path))),
    "labelled.csv": (_write_labelled, lambda path: _columns(csv.read_csv(path))),
    "log.csv": (
        lambda arrays, path: csv.write_csv(_table(arrays), path),
        lambda path: _columns(csv.read_csv(path)),
    ),
    "log.parquet": (
        lambda arrays, path: parquet.write_table(_table(arrays), path),
        lambda path: _columns(parquet.read_table(path)),
    ),
}


def _seconds(read: Callable[[Path], Any], path: Path) -> float:
    began = time.process_time()
    read(path)
    return time.process_time() - began


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _measure(name: str, path: Path) -> list[float]:
    """In a new process, so that the peak is this reader's, and includes what Arrow allocates."""
    load, before = torch_ope.load_log, _megabytes("VmRSS")
    load(path)
    peak = _megabytes("VmHWM") - before
    theirs, ours = np.min([[_seconds(each, path) for each in (FORMATS[name][1], load)] for _ in range(2)], 0)
    return [theirs, ours, ours / theirs, peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    for rows in arguments.rows:
        arrays = _arrays(rows)
        show(f"{rows:,} rows", ["library", "torch_ope", "ratio", "peak MB"])
        for name in arguments.formats:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, name)).parent.mkdir(exist_ok=True)
                FORMATS[name][0](arrays, path)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    show(name, pool.apply(_measure, (name, path)))


if __name__ == "__main__":
    main()
