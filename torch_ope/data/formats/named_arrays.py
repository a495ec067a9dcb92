"""Arrays with one row a transition, under names such as D4RL's. `save_log` writes these too."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from torch_ope.data.columns import as_columns
from torch_ope.data.names import D4RL, END_FLAGS, LABELS, NAME_THEM, check_required, listed, roles
from torch_ope.data.recording import Recording
from torch_ope.data.transitions import COLUMNS, Transitions
from torch_ope.errors import InputError
from torch_ope.limits import Budget
from torch_ope.options.logs import LogOptions
from torch_ope.spaces import Spaces

NAME = "named arrays"
# Version 2 adds propensities and what is known of a table. A log with neither is written as version 1.
FORMAT = 2


def recognises(data: Any) -> bool:
    return isinstance(data, Mapping)


def to_arrays(log: Transitions) -> dict[str, Any]:
    """The arrays that a saved log holds."""
    arrays = {name: getattr(log, column) for name, column in zip(D4RL, COLUMNS, strict=True)}
    arrays["torch_ope_format"] = np.array(1 if log.propensities is None and log.codebook is None else FORMAT)
    if log.start_observations is not None:
        arrays["start_observations"] = log.start_observations
    if log.spaces is not None:
        arrays["torch_ope_spaces"] = np.array(log.spaces.to_json().encode())
    if log.propensities is not None:
        arrays["propensities"] = log.propensities
    if log.codebook is not None:
        arrays["torch_ope_codebook"] = np.array(log.codebook.to_json().encode())
    if log.table is not None and log.table_rows is not None:
        from torch_ope.data.tables.files import parquet_bytes

        # Rows that are no longer in the log, as after taking a part of it, stay out of the file.
        used = np.unique(log.table_rows[log.table_rows >= 0])
        arrays["torch_ope_table"] = np.frombuffer(parquet_bytes(log.table.take(used)), np.uint8)
        arrays["torch_ope_table_rows"] = np.where(log.table_rows < 0, -1, used.searchsorted(log.table_rows))
    return arrays


def by_role(stored: Mapping[str, Any], mapping: Mapping[str, Any] | None, source: str) -> dict[str, Any]:
    """The arrays that have a role, under its name. Several for one role stand side by side."""
    found = roles(map(str, stored), mapping, source)
    if not found:
        cause = f"none of its arrays is known (it has {listed(map(str, stored))})"
        raise InputError(source, cause, NAME_THEM)
    # Beside end flags, arrays with such names often have another length or meaning.
    unasked = {*LABELS, "step"}.difference(mapping or ()) if found.keys() & set(END_FLAGS) else ()
    arrays = {
        role: stored[names[0]] if len(names) == 1 else np.column_stack([stored[name] for name in names])
        for role, names in found.items()
        if role not in unasked
    }
    return {role: as_columns({role: array}, source)[role] for role, array in arrays.items()}


def _table_fields(stored: Mapping[str, Any], arrays: dict[str, Any], source: str) -> dict[str, Any]:
    """The codebook and the other columns of a log that was saved from a table."""
    if "torch_ope_codebook" not in stored:
        return {}
    from torch_ope.data.tables.codebook import Codebook
    from torch_ope.data.tables.files import read_parquet

    codebook = Codebook.from_json(np.asarray(stored["torch_ope_codebook"]).item())
    if "torch_ope_table" not in stored:
        return {"codebook": codebook}
    arrays["table_rows"] = stored["torch_ope_table_rows"]
    table = read_parquet(io.BytesIO(np.asarray(stored["torch_ope_table"]).tobytes()), None, Budget(source))
    return {"codebook": codebook, "table": table}


def read(stored: Mapping[str, Any], source: str, options: LogOptions) -> Recording:
    own = "torch_ope_format" in stored
    if own and (version := int(np.asarray(stored["torch_ope_format"]))) > FORMAT:
        raise InputError(source, f"its format, {version}, is newer than this release", "Upgrade torch_ope")
    arrays = by_role(stored, None if own else options.columns, source)
    check_required(arrays, map(str, stored), source)
    text, starts = stored.get("torch_ope_spaces"), stored.get("start_observations")
    return Recording(
        arrays,
        () if own else (NAME,),
        spaces=None if text is None else Spaces.from_json(np.asarray(text).item(), source),
        start_observations=None
        if starts is None
        else as_columns({"observations": starts}, source)["observations"],
        real_successors=own,
        **_table_fields(stored, arrays, source),
    )
