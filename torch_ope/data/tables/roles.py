"""From a table's columns to a log's arrays, by the role that each column has."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torch_ope.data.arrays import file_type
from torch_ope.data.columns import probabilities
from torch_ope.data.names import CATEGORIES, LABELS, check_required, listed, roles, with_a_role
from torch_ope.data.recording import Recording
from torch_ope.data.tables.cells import check_filled, is_text, parsed, side_by_side, to_numpy
from torch_ope.data.tables.codebook import Codebook
from torch_ope.data.tables.files import read_table
from torch_ope.errors import InputError

_OBSERVATIONS = ("observations", "next_observations")
_STATE_ROLES = ("observations", "rewards", "policy_actions", "policy_probabilities")
_ACTIONS = ("actions", "policy_actions")


def _is_digits(text: Any) -> bool:
    return is_text(text) and bool(pc.all(pc.utf8_is_decimal(text)).as_py())


def _by_role(table: pa.Table, found: dict[str, list[str]], data: Any, source: object) -> dict[str, pa.Table]:
    """Each role's columns, with their text read as numbers or as labels."""
    if not found or not table.num_rows:
        unknown = f"none of its columns is known (it has {listed(table.column_names)})"
        remedy = "Give a table with a header, and name its columns with --columns"
        raise InputError(source, "it has no rows" if found else unknown, remedy)
    labels = {name for role in (*LABELS, CATEGORIES) for name in found.get(role, ())}
    either = {name for role in (*_OBSERVATIONS, *_ACTIONS) for name in found.get(role, ())}
    if not isinstance(data, Path) or file_type(data) != "CSV":
        # Where columns have types, digits that were stored as text are codes.
        labels |= {name for name in either if _is_digits(table[name])}
    cells = parsed(table.select(with_a_role(found)), labels, either, source)
    return {role: cells.select(names) for role, names in found.items() if role != CATEGORIES}


def _labels(actions: pa.Table, source: object) -> Any:
    """One label a row. Those of several columns are joined by commas."""
    for name in actions.column_names:
        check_filled(actions[name], name, source)
    if actions.num_columns == 1:
        return actions[0]
    return pc.binary_join_element_wise(*(column.cast(pa.string()) for column in actions.columns), ", ")


def _array(role: str, part: pa.Table, codebook: Codebook, source: object) -> Any:
    """The numbers that a log holds for one role's columns."""
    names = part.column_names
    if role in _OBSERVATIONS and codebook.variables:
        return codebook.encode(part, source)
    if role in _ACTIONS and codebook.actions:
        return codebook.action_indices(_labels(part, source), source, ", ".join(names))
    columns = part.columns
    if role in LABELS:
        columns = [
            x if pa.types.is_integer(x.type) or x.null_count else pc.rank(x, tiebreaker="dense")
            for x in columns
        ]
    array = side_by_side(
        [to_numpy(column, name, source) for name, column in zip(names, columns, strict=True)]
    )
    if role == "propensity":
        return probabilities(array, names[0], source, in_table=True)
    return array.astype(np.int64) if role == "step" and array.dtype.kind in "mM" else array


def _check_spelling(labels: tuple[Any, ...], name: str, source: object) -> None:
    """Refuse labels that a reader would take for one, which would split its rows between them."""
    plain = {
        label: unicodedata.normalize("NFKC", " ".join(str(label).casefold().split()))
        for label in labels
        if label is not None
    }
    counts = Counter(plain.values())
    if alike := [repr(label) for label in plain if counts[plain[label]] > 1]:
        remedy = "Spell them alike, or if they do differ, list the column as categories in --columns"
        raise InputError(
            source, f"'{name}' has {listed(alike)}, which differ only in case or spacing", remedy
        )


def _codebook(parts: dict[str, pa.Table], categorical: list[str], source: object) -> Codebook:
    """The codebook of the observations, the successors and the actions among `parts`."""
    seen = [parts[role] for role in _OBSERVATIONS if role in parts] or [pa.table({})]
    seen = [table for table in seen if table.num_columns == seen[0].num_columns]
    if seen[0].num_columns == 1 and _is_nested_twice(seen[0][0].type):
        seen = [pa.table({})]
    actions = parts.get("actions", parts.get("policy_actions", pa.table({})))
    named = any(is_text(actions[name]) or name in categorical for name in actions.column_names)
    codebook = Codebook.of(seen, _labels(actions, source) if named else None, categorical, source)
    columns = {each.name: each.categories for each in codebook.variables}
    for name, labels in (columns | dict.fromkeys(actions.column_names, codebook.actions)).items():
        if labels and name not in categorical:
            _check_spelling(labels, name, source)
    return codebook


def _is_nested_twice(kind: pa.DataType) -> bool:
    """Whether a cell holds named parts or a matrix, which stay as they are."""
    return pa.types.is_struct(kind) or (pa.types.is_nested(kind) and pa.types.is_nested(kind.value_type))


def _is_blank(table: pa.Table) -> Any:
    return reduce(pc.and_, [column.is_null(nan_is_null=True) for column in table.columns])


def _without_blank_successors(parts: dict[str, pa.Table], source: object) -> dict[str, pa.Table]:
    """Successors that were left blank where episodes end are not stored, rather than all missing."""
    if "next_observations" not in parts or not pc.any(blank := _is_blank(parts["next_observations"])).as_py():
        return parts
    now, following = (parts[role] for role in _OBSERVATIONS)
    if pc.any(_is_blank(now)).as_py() or now.num_columns != following.num_columns:
        return parts
    ended = parts.get("terminals")
    if ended is None or not to_numpy(ended[0], ended.column_names[0], source)[np.asarray(blank)].all():
        return {role: part for role, part in parts.items() if role != "next_observations"}
    filled = [pc.if_else(blank, *pair) for pair in zip(now.columns, following.columns, strict=True)]
    return parts | {"next_observations": pa.table(filled, names=following.column_names)}


def _notes(names: list[str], parts: dict[str, pa.Table], codebook: Codebook) -> Iterator[str]:
    """Which of the columns `names` took each role, and how the observations were encoded."""
    said = [f"{role}: {listed(part.column_names)}" for role, part in parts.items()]
    used = {name for part in parts.values() for name in part.column_names}
    if others := [name for name in names if name.strip() and name not in used]:
        said.append(f"no role: {listed(others)}")
    yield f"columns for {'; '.join(said)}"
    if text := [each.name for each in codebook.variables if each.categories]:
        yield f"categories: {listed(text)}"
    if gaps := [each.name for each in codebook.variables if each.fill is not None]:
        yield f"an empty cell is part of the state in {listed(gaps)}"


def recording(data: Any, mapping: Mapping[str, Any] | None, source: str) -> Recording:
    """The log in a table, with its codebook and its other columns."""
    table = read_table(data, mapping, source)
    found, names = roles(table.column_names, mapping, source), table.column_names
    parts = _by_role(table, found, data, source)
    check_required(found, filter(str.strip, names), source)
    # A policy's column may stand in the log's table, and is fetched by name.
    parts = {role: part for role, part in parts.items() if not role.startswith("policy_")}
    parts = _without_blank_successors(parts, source)
    codebook = _codebook(parts, found.get(CATEGORIES, []), source)
    arrays = {role: _array(role, part, codebook, source) for role, part in parts.items()}

    kind = f"{file_type(data) or 'Parquet'} table" if isinstance(data, Path) else "table in memory"
    held, counts = {name for role in _OBSERVATIONS for name in found.get(role, ())}, Counter(names)
    others = [name for name in names if counts[name] == 1 and name not in held]
    return Recording(
        arrays, (kind, *_notes(names, parts, codebook)), codebook=codebook, table=table.select(others)
    )


def state_columns(
    data: Any, mapping: Mapping[str, Any] | None, codebook: Codebook | None, skip_unknown: bool, source: str
) -> dict[str, Any]:
    """The arrays of a table of states by role, in the encoding of a log's `codebook` if there is one.

    With `skip_unknown`, rows that the codebook cannot encode are left out, and are no error.
    """
    table = read_table(data, mapping, source)
    if codebook and codebook.variables and set(codebook.names) <= set(table.column_names):
        mapping = {**(mapping or {}), "observations": codebook.names}
    parts = _by_role(table, roles(table.column_names, mapping, source), data, source)
    parts = {role: part for role, part in parts.items() if role in _STATE_ROLES}
    if codebook is None or not (codebook.encoded_names or codebook.actions):
        codebook = _codebook(parts, [], source)
        if codebook.encoded_names or codebook.actions:
            cause = "it has text or empty cells, but the log holds only numbers"
            raise InputError(source, cause, "Give the states and actions as the log has them")
    elif skip_unknown and "observations" in parts:
        # If no row is known, the error names a cell.
        known = codebook.knows(parts["observations"])
        parts = {role: part.filter(known | ~known.any()) for role, part in parts.items()}
    return {role: _array(role, part, codebook, source) for role, part in parts.items()}
