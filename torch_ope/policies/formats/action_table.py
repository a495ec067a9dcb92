"""A policy from any framework, as a table of what it does in each state."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from torch_ope.data.arrays import holds_arrays
from torch_ope.data.sources import read_columns
from torch_ope.errors import InputError, reading
from torch_ope.observations import Array, fields, leaves
from torch_ope.options.logs import LogOptions
from torch_ope.policies.formats.base import Checkpoint, Format, Loaded

_EXPORT = "List every state that torch-ope inspect LOG --states FILE writes, with all its digits"


def state_keys(parts: list[Array]) -> Array:
    """Each row's float32 numbers as one sortable string of bytes."""
    # Adding 0 makes −0 the same as 0.
    rows = np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float32) + np.float32(
        0
    )
    return rows.view(f"V{4 * rows.shape[1]}")[:, 0]


class ActionTable(nn.Module):
    """A policy that looks states up. Of a state's several rows one is drawn, so rows may be samples."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._source, self._is_read = path, False
        if holds_arrays(path):
            self.read()

    def read(self, codebook: Any = None) -> None:
        """Read the file. A table's text waits for the `codebook` of the log, which gives it numbers."""
        path, self._is_read = self._source, True
        with reading(path, "a table of actions"):
            arrays = read_columns(path, LogOptions(), codebook, skip_unknown=True)
        outputs = [name for name in ("policy_actions", "policy_probabilities") if name in arrays]
        if "observations" not in arrays or len(outputs) != 1:
            cause = "as a policy it needs 'observations', and 'policy_actions' or 'policy_probabilities'"
            raise InputError(path, cause, "Add or rename those columns")
        keys = state_keys(list(fields(arrays["observations"]).values()))
        order = np.argsort(keys, kind="stable")
        self._keys, self._probabilities = keys[order], outputs == ["policy_probabilities"]
        values = torch.as_tensor(arrays[outputs[0]][order])
        self._outputs = values.float() if self._probabilities or values.is_floating_point() else values.long()
        if self._probabilities:
            rows = self._outputs.reshape(len(values), -1)
            if (odd := (rows < 0).any(1) | ((rows.sum(1) - 1).abs() > 1e-2)).any():
                row = order[odd.numpy()].min() + 1
                cause = f"the probabilities of data row {row} are negative or do not sum to 1"
                raise InputError(path, cause, "Give one column an action")

    def forward(self, observations: Any) -> Tensor | Categorical:
        if not self._is_read:
            self.read()
        given = list(leaves(observations).values())
        keys = state_keys([part.numpy(force=True) for part in given])
        if keys.dtype != self._keys.dtype:
            cause = f"its states have {self._keys.itemsize // 4} numbers, and the log's {keys.itemsize // 4}"
            raise InputError(self._source, cause, _EXPORT)
        first, end = (torch.as_tensor(np.searchsorted(self._keys, keys, side)) for side in ("left", "right"))
        if (missing := first == end).any():
            state = np.frombuffer(keys[int(missing.nonzero()[0])], np.float32)[:8]
            raise InputError(self._source, f"it lacks the state {state.tolist()}", _EXPORT)
        outputs = self._outputs[first + (torch.rand(len(keys), dtype=torch.float64) * (end - first)).long()]
        outputs = outputs.to(given[0].device)
        return Categorical(outputs, validate_args=False) if self._probabilities else outputs


def _recognises(checkpoint: Checkpoint) -> bool:
    arrays = any(name.endswith(".npy") for name in checkpoint.members)
    return arrays or checkpoint.head.startswith((b"\x89HDF", b"PAR1"))


FILE = Format(
    "a table of actions",
    _recognises,
    lambda checkpoint, _: Loaded(ActionTable(checkpoint.path)),
    (".npz", ".hdf5", ".h5", ".csv", ".tsv", ".parquet"),
)
