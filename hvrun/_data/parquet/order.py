"""The order of an epoch's rows. It follows from the footers alone, so any start can be found."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from hvrun._data.parquet.catalog import Column
from hvrun._data.parquet.scan import Cursor, Piece, Tables, scan, select

_STEP_BYTES = 4 << 20
_STEP_ROWS = 1 << 16
_WINDOW_BYTES = 32 << 20
_WINDOW_ROWS = 1 << 17
_LANES = 4


def in_order(
    pieces: Sequence[Piece], columns: dict[str, Column], start: int, batch_size: int = 1
) -> Tables:
    step = min(_STEP_ROWS, _rows_in(_STEP_BYTES, columns))
    return scan(select(pieces, start), columns, max(batch_size, step - step % batch_size))


def shuffled(
    pieces: Sequence[Piece],
    columns: dict[str, Column],
    start: int,
    seed: Sequence[int],
    window_rows: int | None,
) -> Tables:
    """Deal the row groups at random into lanes, and shuffle windows that draw on every lane."""
    window_rows = window_rows or min(_WINDOW_ROWS, _rows_in(_WINDOW_BYTES, columns))
    dealt = [pieces[n] for n in np.random.default_rng([*seed, 0]).permutation(len(pieces))]
    lanes = [dealt[n::_LANES] for n in range(min(_LANES, len(dealt)))]
    lengths = [sum(len(piece.rows) for piece in lane) for lane in lanes]
    windows = math.ceil(sum(lengths) / window_rows)

    def offsets(window: int) -> list[int]:
        return [length * window // windows for length in lengths]

    first = next((n for n in range(windows) if sum(offsets(n + 1)) > start), None)
    if first is None:
        return
    skip = start - sum(offsets(first))
    step = max(1, min(_STEP_ROWS, _rows_in(_STEP_BYTES, columns)) // 2)
    with contextlib.ExitStack() as cleanup:
        cursors = [
            cleanup.enter_context(Cursor(scan(select(lane, offset), columns, step)))
            for lane, offset in zip(lanes, offsets(first), strict=True)
        ]
        for window in range(first, windows):
            spans = zip(cursors, offsets(window), offsets(window + 1), strict=True)
            if tables := [table for cursor, a, b in spans for table in cursor.take(b - a)]:
                rows = pa.concat_tables(tables).combine_chunks()
                del tables
                order = np.random.default_rng([*seed, 1 + window]).permutation(len(rows))
                for begin in range(skip, len(rows), 2 * step):
                    yield rows.take(order[begin : begin + 2 * step])
                del rows
            skip = 0


def in_whole_batches(tables: Tables, batch_size: int, drop_last: bool) -> Tables:
    """Regroup rows so that no batch spans two tables, moving only those at the seams."""
    seam: list[pa.Table] = []
    with contextlib.closing(tables):
        for table in tables:
            if seam:
                missing = min(len(table), batch_size - sum(map(len, seam)))
                seam.append(table.slice(0, missing))
                table = table.slice(missing)
                if sum(map(len, seam)) == batch_size:
                    yield pa.concat_tables(seam)
                    seam = []
            whole = len(table) - len(table) % batch_size
            if whole:
                yield table.slice(0, whole)
            if whole < len(table):
                seam.append(table.slice(whole))
    if seam and not drop_last:
        yield pa.concat_tables(seam)


def _rows_in(nbytes: int, columns: dict[str, Column]) -> int:
    return max(1, int(nbytes / max(1, sum(column.row_bytes for column in columns.values()))))
