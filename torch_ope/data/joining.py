"""Several logs of one task, as one."""

from dataclasses import replace
from typing import Any

import numpy as np

from torch_ope.data import streaming
from torch_ope.data.streaming import STREAMED
from torch_ope.data.transitions import COLUMNS, Transitions
from torch_ope.errors import InputError
from torch_ope.limits import Budget
from torch_ope.observations import Array, thinned


def are_copies(log: Transitions, other: Transitions) -> bool:
    """Whether two logs are equal, and too long to be so by chance."""
    compared = {"rewards": len(log), "actions": len(log), **dict.fromkeys(STREAMED, 4096)}
    return (
        len(log) == len(other) >= 100
        and log.codebook == other.codebook
        and all(
            np.array_equal(thinned(getattr(log, name), most), thinned(getattr(other, name), most))
            for name, most in compared.items()
        )
    )


def shaped_like(part: Array, first: Array) -> Array:
    """`part` with its rows in the shape of those of `first`."""
    return part.reshape(len(part), *first.shape[1:])


def _one_column(parts: list[streaming.Column]) -> streaming.Column:
    like = np.concatenate([shaped_like(part[:1], parts[0][:1]) for part in parts])

    def alike(rows: Array) -> Array:
        return shaped_like(rows, like).astype(like.dtype, copy=False)

    return streaming.joined([streaming.mapped(part, alike) for part in parts])


def _in_one_encoding(logs: list[Transitions], source: str) -> list[Transitions]:
    """The logs under one codebook, since each table may have categories and gaps that the others lack."""
    books = [log.codebook for log in logs if log.codebook]
    if len(books) < len(logs) or len({(len(book.variables), not book.actions) for book in books}) > 1:
        for log in logs:
            if log.codebook and (log.codebook.encoded_names or log.codebook.actions):
                cause = "it has text or empty cells, and the other logs are not tables of the same columns"
                raise InputError(log.source, cause, "Give logs of one task")
        return [log.noting(codebook=None) for log in logs]
    if len(set(books)) == 1:
        return logs
    import pyarrow as pa

    first = books[0]
    tables: list[dict[str, Any]] = [{} for _ in logs]
    for log, book, decoded in zip(logs, books, tables, strict=True):
        order = first.names if set(book.names) == set(first.names) else book.names
        for name in (*STREAMED, "start_observations") if book.variables else ():
            if (observations := getattr(log, name)) is not None:
                decoded[name] = book.decode(observations).select(order)
    labels = first.actions and pa.array([label for book in books for label in book.actions or ()])
    # A column that is empty throughout one table may hold numbers in another.
    categorical = {x.name for book in books for x in book.variables if x.categories not in (None, (None,))}
    seen = [table for decoded in tables for table in decoded.values()] or [pa.table({})]
    shared = type(first).of(seen, labels, categorical, source)
    recoded = []
    for log, book, decoded in zip(logs, books, tables, strict=True):
        changes: dict[str, Any] = {name: shared.encode(table, log.source) for name, table in decoded.items()}
        if book.actions:
            changes["actions"] = shared.action_indices(book.actions, log.source)[log.actions]
        recoded.append(replace(log, codebook=shared, **changes))
    return recoded


def _one_table(logs: list[Transitions]) -> dict[str, Any]:
    """The `table` and `table_rows` of all the logs, with the columns that they share."""
    tables = [log.table for log in logs if log.table is not None]
    places = [log.table_rows for log in logs if log.table_rows is not None]
    if len(tables) < len(logs):
        return {}
    import pyarrow as pa

    shared = {}
    for name in tables[0].column_names:
        if all(name in table.column_names for table in tables):
            parts = [table.select([name]) for table in tables]
            try:
                shared[name] = pa.concat_tables(parts, promote_options="permissive")[0]
            except pa.ArrowTypeError:
                shared[name] = pa.concat_arrays(
                    [part[0].cast(pa.string()).combine_chunks() for part in parts]
                )
    firsts = np.cumsum([0, *map(len, tables[:-1])])
    rows = [np.where(own < 0, -1, own + first) for own, first in zip(places, firsts, strict=True)]
    return {"table": pa.table(shared), "table_rows": np.concatenate(rows)}


def joined(logs: list[Transitions]) -> Transitions:
    """One log after another. Each one's last row ends an episode."""
    source = f"{logs[0].source} and {len(logs) - 1} more"
    logs = _in_one_encoding(logs, source)
    declared = [log for log in logs if log.spaces]
    for log in logs[1:]:
        if difference := log.difference(declared[0] if log.spaces else logs[0]):
            cause = f"it does not match the other logs: {difference}"
            raise InputError(log.source, cause, "Give logs of one task")
    columns = {name: [getattr(log, name) for log in logs] for name in COLUMNS}
    held = (part for parts in columns.values() for part in parts if isinstance(part, np.ndarray))
    Budget(source).take(sum(part.nbytes for part in held))
    columns["truncated"] = [np.append(log.truncated[:-1], ~log.terminated[-1]) for log in logs]
    if any(log.start_observations is not None for log in logs):
        columns["start_observations"] = [log.starts for log in logs]
    notes = [f"{log.source}: {note}" for log in logs for note in log.notes]
    lacking = [log.source for log in logs if log.propensities is None]
    if not lacking:
        columns["propensities"] = [log.propensities for log in logs]
    elif len(lacking) < len(logs):
        notes.append(f"the propensities are not used, since {lacking[0]} has none")
    whole: dict[str, Any] = {name: _one_column(parts) for name, parts in columns.items()}
    return Transitions(
        **whole,
        **_one_table(logs),
        spaces=logs[0].spaces if len(declared) == len(logs) else None,
        source=source,
        notes=tuple(notes),
        doubts=tuple(
            d._replace(cause=f"in {log.source}, {d.cause}") for log in logs for d in log.doubts or ()
        ),
        codebook=logs[0].codebook,
    )
