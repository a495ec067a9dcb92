"""CSV files as people save them: any usual separator, a title above the header, and blank rows."""

import csv
from collections.abc import Mapping
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from torch_ope.data.names import candidates, roles, with_a_role
from torch_ope.errors import InputError
from torch_ope.limits import MOST_COLUMNS, Budget, check_limit

_SEPARATORS = ",;\t|"
_HEAD_LINES, _HEAD_BYTES = 30, 2**20


def _header(path: Path, mapping: Mapping[str, Any]) -> tuple[int, str, list[str], bool]:
    """The line with the most known names, its separator and cells, and whether a cell may span lines."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = file.read(_HEAD_BYTES)
    except UnicodeDecodeError as error:
        raise InputError(path, "it is not UTF-8 text", "Save it as CSV UTF-8") from error
    choices = []
    for (number, line), separator in product(enumerate(head.split("\n")[:_HEAD_LINES]), _SEPARATORS):
        check_limit(
            path, line.count(separator) + 1, MOST_COLUMNS, "columns", "Store wide rows in .npz or HDF5"
        )
        if separator not in line and any(other in line for other in _SEPARATORS):
            continue
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        known = sum(name is not None for found in candidates(cells, mapping).values() for name in found)
        choices.append(((known, len(cells) > 1, -number, len(cells)), number, separator, cells))
    return *max(choices)[1:], "[" in head or '"' in head


def read_csv(path: Path, mapping: Mapping[str, Any] | None) -> pa.Table:
    """Every column of the file, without the rows that are blank in all the columns that have a role."""
    line, separator, names, multiline = _header(path, mapping or {})
    if not (known := with_a_role(roles(names, mapping, path))):
        return pa.table([pa.nulls(0)] * len(names), names=names)
    Budget(path).take(path.stat().st_size)
    table = arrow_csv.read_csv(
        path,
        arrow_csv.ReadOptions(skip_rows=line + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=multiline,
            invalid_row_handler=lambda row: "error" if row.text.strip(f' \t"{separator}') else "skip",
        ),
        arrow_csv.ConvertOptions(null_values=[""], strings_can_be_null=True),
    )
    if all(table[name].null_count for name in known):
        table = table.filter(reduce(pc.or_, [table[name].is_valid() for name in known]))
    return table
