"""Stream stretches of row groups as Arrow tables of a bounded size."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from hvrun._data.parquet.catalog import Column, File

_FOOTERS_KEPT = 8
Tables = Generator[Any, None, None]
ORIGIN = "\0file"
"""A column that goes along with encoded cells, so that a bad one can be traced to its file."""


class Piece(NamedTuple):
    """Some rows of one row group."""

    file: File
    group: int
    rows: range


def pieces_of(files: Iterable[File]) -> list[Piece]:
    return [Piece(file, n, range(rows)) for file in files for n, rows in enumerate(file.groups)]


def select(pieces: Iterable[Piece], start: int, stop: int | None = None) -> list[Piece]:
    """Return the pieces that hold the given rows of them all."""
    selected, passed = [], 0
    for piece in pieces:
        if rows := piece.rows[max(0, start - passed) : stop and max(0, stop - passed)]:
            selected.append(piece._replace(rows=rows))
        passed += len(piece.rows)
    return selected


def scan(pieces: Sequence[Piece], columns: dict[str, Column], step: int) -> Tables:
    """Yield the rows in order, at most `step` at a time."""
    schema = pa.schema([column.field for column in columns.values()])
    traced = any(column.codec and column.codec.is_encoded for column in columns.values())
    # A shuffle comes back to the same files, and their footers are slow to parse.
    footers: dict[int, Any] = {}
    for key, group in itertools.groupby(pieces, lambda piece: id(piece.file)):
        own = list(group)
        file = own[0].file
        stored = [name for name in columns if name not in file.partition]
        with file.location.open(file.path, footers.get(key)) as reader:
            if len(footers) < _FOOTERS_KEPT:
                footers[key] = reader.metadata
            if reader.metadata.num_rows != sum(file.groups):
                raise pa.ArrowInvalid("it has changed since it was listed")
            for run in _runs(own):
                for batch in _read(reader, run, stored, step):
                    table = _complete(batch, file, schema)
                    yield (
                        table.append_column(ORIGIN, _origin(file, len(table))) if traced else table
                    )


def _runs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Join pieces with no gap between them, as one read can span many small row groups."""
    run = pieces[:1]
    for last, piece in itertools.pairwise(pieces):
        if piece.rows.start or last.rows.stop < last.file.groups[last.group]:
            yield run
            run = []
        run.append(piece)
    yield run


def _read(reader: Any, run: list[Piece], names: list[str], step: int) -> Iterator[Any]:
    # pyarrow can't seek within a row group, so the rows before the first are read and dropped.
    skip, wanted = run[0].rows.start, sum(len(piece.rows) for piece in run)
    groups = [piece.group for piece in run]
    for batch in reader.iter_batches(step, groups, names, use_threads=pa.cpu_count() > 1):
        if skip < batch.num_rows:
            yield batch.slice(skip, min(wanted, batch.num_rows - skip))
            wanted -= batch.num_rows - skip
            if wanted <= 0:
                return
        skip = max(0, skip - batch.num_rows)
    raise pa.ArrowInvalid("it has fewer rows than its footer says")


def _complete(batch: Any, file: File, schema: Any) -> Any:
    if batch.schema == schema:
        return pa.Table.from_batches([batch], schema)
    arrays = [
        pa.repeat(file.partition[name], batch.num_rows) if name in file.partition else batch[name]
        for name in schema.names
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def _origin(file: File, rows: int) -> Any:
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), rows), [file.name])


class Cursor(contextlib.AbstractContextManager["Cursor"]):
    """Takes any number of rows at a time from a scan."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._rest: Any = None

    def take(self, rows: int) -> Iterator[Any]:
        while rows:
            table = self._rest or next(self._tables)
            taken = min(rows, len(table))
            self._rest = table.slice(taken)
            rows -= taken
            yield table.slice(0, taken)

    def __exit__(self, *_: object) -> None:
        self._tables.close()
