"""What a table's cells hold: numbers as people type them, vectors, labels, or nothing."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torch_ope.errors import InputError
from torch_ope.observations import Array

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_DOTTED = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+,\d+$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"
_NUMERAL = r"^[-+]?([.,]?\d[\d.,\x{a0}\x{202f}]*(e[-+]?\d+)?|inf|infinity)$"
_WITH_UNIT = r"^[^\w\s]?\s?[-+]?\d[\d.,]*\s?[^\d]{0,8}$"
_DATE = r"^\d{4}-\d\d-\d\d"
_VECTOR = r"^\[[\s\[]*[-+.\d]|^\([\s(]*[-+.\d].*[\s,].*\)$"
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "?", "."]


def refuse(source: object, name: str, column: Any, odd: Any, doubt: str, remedy: str) -> None:
    """Raise an error that names the first cell where `odd` is true, if there is one."""
    if (row := pc.index(odd, True).as_py()) >= 0:
        cell = repr(str(column[row])[:40]) if column[row].is_valid else "empty"
        raise InputError(source, f"'{name}' is {cell} in data row {row + 1}, {doubt}", remedy)


def check_filled(column: Any, name: str, source: object) -> None:
    if column.null_count:
        remedy = "Fill that cell, or remove the episode"
        refuse(source, name, column, column.is_null(), "where a value is needed", remedy)


def _ungrouped(text: Any) -> Any:
    """Without the digit groups that a cell shows by itself, as in 1.234,5 or with no-break spaces."""
    if pc.any(dotted := pc.match_substring_regex(text, _DOTTED)).as_py():
        text = pc.if_else(dotted, pc.replace_substring(text, ".", ""), text)
    return pc.replace_substring_regex(text, "[\xa0\u202f]", "")


def _with_points(texts: dict[str, Any], other_fractions: bool, source: object) -> dict[str, Any]:
    """Commas are decimal or they group digits, as the whole table shows. If it does not, they are refused."""
    texts = {name: _ungrouped(text) for name, text in texts.items()}
    commas = {name: pc.match_substring(text, ",") for name, text in texts.items()}
    commas = {name: marked for name, marked in commas.items() if pc.any(marked).as_py()}
    if not commas:
        return texts
    points = other_fractions or any(pc.any(pc.match_substring(text, ".")).as_py() for text in texts.values())
    grouped = all(
        pc.all(pc.match_substring_regex(texts[name].filter(at), _GROUPED)).as_py()
        for name, at in commas.items()
    )
    if points != grouped:
        name = next(iter(commas))
        doubt = "and it is unclear whether its commas are decimal"
        refuse(
            source, name, texts[name], commas[name], doubt, "Save it with decimal points and no digit groups"
        )
    return texts | {name: pc.replace_substring(texts[name], ",", "" if grouped else ".") for name in commas}


def _numbers(text: Any, name: str, source: object, remedy: str) -> Any:
    if pc.any(pc.is_in(text, pa.array(_WORDS))).as_py():
        text = pc.coalesce(pa.array(_WORDS.values()).take(pc.index_in(text, pa.array(_WORDS))), text)
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        odd = pc.invert(pc.match_substring_regex(text, _NUMBER))
        refuse(source, name, text, odd, "which is not a number", remedy)
        raise
    return (
        numbers.cast(pa.int64())
        if pc.all(pc.match_substring_regex(text, r"^[-+]?\d{1,15}$")).as_py()
        else numbers
    )


def _vectors(text: Any, name: str, source: object) -> Any:
    """Cells such as [0.1, 0.2] or [0.1 0.2], as a list or an array prints."""
    odd = pc.match_substring(text, "...")
    refuse(source, name, text, odd, "which is cut short", "Save one column a number, or use Parquet")
    words = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[\[\](),\s]+", " "))
    return pc.split_pattern(words, " ").cast(pa.list_(pa.float64()))


def is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def _normalised(text: Any) -> Any:
    return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(text)), "−", "-")


def _emptied(text: Any, words: list[str]) -> Any:
    return pc.if_else(pc.is_in(text, pa.array(words)), None, text)


def _holds_numbers(text: Any) -> bool:
    """Whether a column of text is meant as numbers, though some of its cells are mistyped or have a unit."""
    distinct, counts = pc.value_counts(_emptied(_normalised(text), _MISSING).drop_null()).flatten()
    if not len(distinct):
        return False
    numerals = np.asarray(pc.match_substring_regex(distinct, f"{_NUMERAL}|{_VECTOR}"))
    amounts = numerals | np.asarray(pc.match_substring_regex(distinct, _WITH_UNIT))
    return bool(
        np.average(numerals, weights=counts) >= 0.9 or (amounts.sum() >= 16 and amounts.mean() >= 0.8)
    )


def _labels(text: Any) -> Any:
    """Trimmed text, or booleans if that is all it spells."""
    text = _emptied(pc.utf8_trim_whitespace(text).cast(pa.string()), [""])
    words = {word.lower() for word in pc.unique(text).drop_null()[:16].to_pylist()}
    return pc.equal(pc.utf8_lower(text), "true") if words and words <= {"true", "false"} else text


def parsed(table: pa.Table, labels: Collection[str], either: Collection[str], source: object) -> pa.Table:
    """The table with its text read as numbers, but for `labels` and any of `either` that holds words."""
    columns, texts = dict(zip(table.column_names, table.columns, strict=True)), {}
    for name, column in columns.items():
        if not is_text(column):
            continue
        if name in labels or (name in either and not _holds_numbers(column)):
            columns[name] = _labels(column)
            continue
        if name not in either and pc.all(pc.match_substring_regex(column[:1], _DATE)).as_py():
            with suppress(pa.ArrowInvalid):
                columns[name] = column.cast(pa.timestamp("us"))
                continue
        text = _emptied(_normalised(column), _MISSING if name in either else [""])
        if pc.any(pc.match_substring_regex(text[:1], _VECTOR)).as_py():
            columns[name] = _vectors(text, name, source)
        else:
            texts[name] = text
    if texts:
        floats = [column for column in columns.values() if pa.types.is_floating(column.type)]
        fractions = any(pc.any(pc.not_equal(column, pc.floor(column))).as_py() for column in floats)
        for name, text in _with_points(texts, fractions, source).items():
            remedy = "Correct that cell" + ", or list the column as categories in --columns" * (
                name in either
            )
            columns[name] = _numbers(text, name, source, remedy)
    return pa.table(columns)


def series(table: pa.Table, name: str, rows: Array, source: object) -> Any:
    """Those rows of a column, as a pandas Series. A row of -1 is missing."""
    column = table[name]
    if is_text(column):
        column = _labels(column)
    return column.take(pa.array(rows, mask=rows < 0)).to_pandas().rename(name)


def to_numpy(column: Any, name: str, source: object) -> Any:
    """An Arrow column as an array [N, ...], or for a struct as a mapping of those."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    check_filled(column, name, source)
    if pa.types.is_struct(column.type):
        return {field.name: to_numpy(column.field(field.name), name, source) for field in column.type}
    if not pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False)
    lengths = np.asarray(pc.list_value_length(column))
    if (odd := lengths != lengths[0]).any():
        row = odd.argmax()
        cause = f"'{name}' has {lengths[row]} numbers in data row {row + 1}, but {lengths[0]} above"
        raise InputError(source, cause, "Give every row as many")
    values = to_numpy(column.flatten(), name, source)
    return values.reshape(len(column), -1, *values.shape[1:])


def side_by_side(columns: list[Any]) -> Any:
    """Several arrays as one of shape [N, size]. A single one stays as it is."""
    if len(columns) == 1:
        return columns[0]
    blocks = [column.reshape(len(column), -1) for column in columns]
    joined = np.empty((len(blocks[0]), sum(block.shape[1] for block in blocks)), np.result_type(*blocks))
    # In runs that stay in the cache: filling whole columns is several times slower.
    for first in range(0, len(joined), 2048):
        np.concatenate([block[first : first + 2048] for block in blocks], 1, out=joined[first : first + 2048])
    return joined
