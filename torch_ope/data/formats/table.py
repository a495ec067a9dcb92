"""Tables with one row a transition: CSV, Parquet in one file or in parts, and data frames."""

from pathlib import Path
from typing import Any

from torch_ope.data.arrays import file_type, parts_in
from torch_ope.data.recording import Recording
from torch_ope.options.logs import LogOptions

NAME = "table"


def recognises(data: Any) -> bool:
    if isinstance(data, Path):
        return file_type(data) in ("CSV", "Parquet") or bool(parts_in(data, "Parquet"))
    return hasattr(data, "columns")


def read(data: Any, source: str, options: LogOptions) -> Recording:
    from torch_ope.data.tables.roles import recording

    return recording(data, options.columns, source)
