"""RLlib's offline data in JSON: files in which each line is a batch of steps."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torch_ope.data import inert_pickle
from torch_ope.data.arrays import file_type, parts_in
from torch_ope.data.columns import as_columns
from torch_ope.data.names import check_required
from torch_ope.data.recording import Recording
from torch_ope.data.transitions import Doubt
from torch_ope.errors import InputError, reading
from torch_ope.limits import Budget
from torch_ope.observations import packed
from torch_ope.options.logs import LogOptions

NAME = "RLlib JSON"
_ROLES = {
    "obs": "observations",
    "new_obs": "next_observations",
    "actions": "actions",
    "rewards": "rewards",
    "terminateds": "terminals",
    "truncateds": "timeouts",
    "dones": "dones",
    "eps_id": "episode",
    "t": "step",
    "action_prob": "propensity",
    "agent_index": "agent",
}
_UNITS = Doubt(
    "actions",
    "an RLlib policy wrote it, and by default those act in [-1, 1] and not in the environment's units",
    "Pass --actions scaled, or if normalize_actions was off, --actions clip",
)


def _files(path: Path) -> list[Path]:
    return parts_in(path, "JSON") if path.is_dir() else [path]


def recognises(data: Any) -> bool:
    if not isinstance(data, Path) or not data.is_dir():
        return isinstance(data, Path) and file_type(data) == "JSON"
    # A folder of checkpoints may hold JSON too.
    for path in _files(data)[:1]:
        with path.open("rb") as file:
            return b'Batch"' in file.read(256)
    return False


def _batches(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(filter(bytes.strip, file), 1):
            try:
                batch = json.loads(line)
            except ValueError as error:
                remedy = "Give RLlib's output, with one batch a line; if the file was cut, remove that line"
                raise InputError(path, f"line {number} is not whole JSON", remedy) from error
            if not isinstance(batch, dict) or batch.get("type") not in ("SampleBatch", "MultiAgentBatch"):
                cause = f"line {number} is no SampleBatch of RLlib's"
                raise InputError(path, cause, "Save other logs as a table or as arrays")
            policies = batch.get("policy_batches", {None: batch})
            yield from (each | {"policy": policy} for policy, each in policies.items())


def _unpacked(text: str, budget: Budget) -> Any:
    """An array that is packed as base64 of an LZ4 frame of a pickle."""
    import pyarrow as pa

    content = bytearray()
    with pa.input_stream(pa.py_buffer(base64.b64decode(text)), compression="lz4") as stream:
        while block := stream.read(2**20):
            budget.take(len(block))
            content += block
    return _arrays(inert_pickle.loads(bytes(content)))


def _arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays(part) for key, part in value.items()}
    return tuple(map(_arrays, value)) if isinstance(value, tuple) else inert_pickle.numbers(value)


def _column(value: Any, budget: Budget) -> Any:
    if isinstance(value, str):
        return packed(_unpacked(value, budget))
    if value and isinstance(value, list) and isinstance(value[0], dict):
        return np.array([packed(row, 0) for row in value])
    return packed(value)


def read(path: Path, source: str, options: LogOptions) -> Recording:
    budget, policies, sampled = Budget(source), set(), False
    parts: dict[str, list[Any]] = {role: [] for role in _ROLES.values()}
    for file in _files(path):
        budget.take(file.stat().st_size)
        with reading(file, NAME):
            for batch in _batches(file):
                policies.add(batch["policy"])
                sampled |= "action_dist_inputs" in batch
                for name in batch.keys() & _ROLES.keys():
                    parts[_ROLES[name]].append(_column(batch[name], budget))
    check_required(found := {role: each for role, each in parts.items() if each}, found, source)
    arrays = as_columns({role: np.concatenate(parts.pop(role)) for role in found}, source)
    if len(policies) > 1 or np.ptp(arrays.pop("agent", 0)):
        raise InputError(source, "it holds the steps of several agents", "Give one agent's batches")
    continuous = arrays["actions"].dtype.kind == "f"
    # With continuous actions these are densities, and epsilon-greedy exploration writes 1 throughout.
    if continuous or np.all(arrays.get("propensity", 1) == 1):
        arrays.pop("propensity", None)
    if continuous and options.actions == "scaled":
        arrays["actions"] = arrays["actions"].clip(-1, 1)
    unclear = continuous and sampled and not options.sets("actions")
    return Recording(arrays, (NAME,), doubts=(_UNITS,) * unclear)
