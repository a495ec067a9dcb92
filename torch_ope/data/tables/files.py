"""A CSV file, Parquet files or a data frame, as one Arrow table."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import parquet

from torch_ope.data.arrays import file_type, parts_in
from torch_ope.data.names import listed, roles, with_a_role
from torch_ope.data.tables.csv_file import read_csv
from torch_ope.errors import InputError, reading, summary
from torch_ope.limits import MOST_COLUMNS, Budget, check_limit


def _known(names: list[str], mapping: Mapping[str, Any] | None, source: object) -> list[str]:
    check_limit(source, len(names), MOST_COLUMNS, "columns", "Store each vector as one column of lists")
    return with_a_role(roles(names, mapping, source))


def _is_plain(kind: pa.DataType) -> bool:
    """Whether a cell is one value, and not a list or an image that would be read for nothing."""
    return not pa.types.is_nested(kind) and kind not in (pa.binary(), pa.large_binary())


def read_parquet(source: Any, known: Iterable[str] | None, budget: Budget) -> pa.Table:
    """The `known` columns of a file or a buffer, and all others that hold one value a cell. None is all."""
    with parquet.ParquetFile(source) as file:
        known = set(file.schema_arrow.names if known is None else known)
        kept = {
            field.name: None for field in file.schema_arrow if field.name in known or _is_plain(field.type)
        }
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for part in map(group.column, range(group.num_columns)):
                if part.path_in_schema in kept or part.path_in_schema.partition(".")[0] in kept:
                    budget.take(max(8 * part.num_values, part.total_uncompressed_size))
        return file.read(list(kept))


def parquet_bytes(table: pa.Table) -> memoryview:
    parquet.write_table(table, content := pa.BufferOutputStream())
    return memoryview(content.getvalue())


def _parquet_parts(path: Path, mapping: Mapping[str, Any] | None) -> pa.Table:
    """One file, or a folder's in the order of their names. A folder named `key=value` stands for a column."""
    tables: list[pa.Table] = []
    budget = Budget(path)
    for file in parts_in(path, "Parquet") if path.is_dir() else [path]:
        with reading(file, "a table"):
            keys = dict(name.split("=", 1) for name in file.relative_to(path).parent.parts if "=" in name)
            names = parquet.read_schema(file).names
            keys = {key: unquote(value) for key, value in keys.items() if key not in names}
            table = read_parquet(file, _known([*names, *keys], mapping, file), budget)
        for key, value in keys.items():
            cell = (
                None if value == "__HIVE_DEFAULT_PARTITION__" else int(value) if value.isdecimal() else value
            )
            table = table.append_column(key, pa.repeat(cell, len(table)))
        if tables and (odd := set(table.column_names) ^ set(tables[0].column_names)):
            raise InputError(
                file, f"only some parts have {listed(sorted(odd))}", "Give the parts of one table"
            )
        tables.append(table)
    return pa.concat_tables(tables, promote_options="permissive") if len(tables) > 1 else tables[0]


def _from_frame(frame: Any, mapping: Mapping[str, Any] | None, source: object) -> pa.Table:
    if isinstance(frame, pa.Table):
        return frame
    if levels := [name for name in getattr(getattr(frame, "index", None), "names", ()) if name]:
        frame = frame.reset_index([name for name in levels if name not in frame.columns])
    known, columns = _known(list(map(str, frame.columns)), mapping, source), {}
    for name in frame.columns:
        try:
            column = pa.table({"cells": frame[name]})[0]
            # The bands that pandas.cut makes are labels.
            is_bands = isinstance(getattr(column.type, "value_type", None), pa.ExtensionType)
            columns[str(name)] = pa.array(frame[name].astype(str)) if is_bands else column
        except (pa.ArrowException, KeyError, TypeError, ValueError) as error:
            if str(name) in known:
                cause = f"'{name}' is not a column of numbers, of text or of vectors ({summary(error)})"
                raise InputError(source, cause, "Give its cells one type") from error
    return pa.table({name: x for name, x in columns.items() if name in known or _is_plain(x.type)})


def _in_a_usual_type(column: Any) -> Any:
    """Categories as their values, decimals as floats, and Polars' text as plain text."""
    if pa.types.is_dictionary(kind := column.type):
        return pa.chunked_array(
            [_in_a_usual_type(x.dictionary).take(x.indices) for x in column.chunks] or [[]]
        )
    if pa.types.is_decimal(kind):
        return column.cast(pa.float64())
    return column.cast(pa.large_string()) if pa.types.is_string_view(kind) else column


def read_table(data: Any, mapping: Mapping[str, Any] | None, source: object) -> pa.Table:
    """From a path, a pandas or Polars data frame, or an Arrow table. `mapping` is that of `--columns`."""
    if not isinstance(data, Path):
        table = _from_frame(data, mapping, source)
    else:
        table = read_csv(data, mapping) if file_type(data) == "CSV" else _parquet_parts(data, mapping)
    return pa.table(list(map(_in_a_usual_type, table.columns)), names=table.column_names)
