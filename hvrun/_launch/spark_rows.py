"""Have Spark move the rows of DataFrames to the barrier tasks, without the driver seeing any.

The functions that Spark runs are nested, so they are pickled by value and executors need no hvrun.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hvrun._launch.per_rank import SPOOL_NOTE, Cut

_BLOCK_BYTES = 16 << 20


def deal(
    spark: Any, frames: Sequence[tuple[Any, Cut]], size: int, cleanup: contextlib.ExitStack
) -> Any:
    """Return an RDD whose partition n holds (n, (path, bytes)) for each file of part n.

    The files of each frame are in a folder that is named for its index.
    """
    from pyspark import StorageLevel

    files = []
    for index, (frame, cut) in enumerate(frames):
        # Kept, since a second computation might give other rows than those that were counted.
        blocks = _blocks(frame).persist(StorageLevel.DISK_ONLY)
        cleanup.callback(blocks.unpersist)
        counts = blocks.mapPartitions(lambda own: [sum(rows for rows, _ in own)]).collect()
        files.append(_files(blocks, str(index), counts, cut(sum(counts))))
    dealt = spark.union(files).partitionBy(size, lambda part: part)
    # Asking for any partition runs the shuffle, which the barrier job then finds done.
    spark.runJob(dealt, lambda _: [], [0])
    return dealt


def _blocks(frame: Any) -> Any:
    """Return an RDD of (rows, a Parquet file's bytes)."""
    limit = _BLOCK_BYTES

    def serialize(batches: Iterable[Any]) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        for batch in batches:
            step = max(1, batch.num_rows * limit // max(limit, batch.nbytes))
            for start in range(0, batch.num_rows, step):
                table, sink = pa.table(batch.slice(start, step)), pa.BufferOutputStream()
                pq.write_table(table, sink)
                yield pa.record_batch(
                    {"rows": [len(table)], "data": [sink.getvalue().to_pybytes()]}
                )

    return frame.mapInArrow(serialize, "rows long, data binary").rdd.map(tuple)


def _files(blocks: Any, folder: str, counts: list[int], parts: list[range]) -> Any:
    starts = [0, *itertools.accumulate(counts)]
    first = next(index for index, count in enumerate(counts) if count)
    note_path = f"{folder}/{SPOOL_NOTE}"

    def address(index: int, own: Iterable[tuple[int, bytes]]) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        def excerpt(data: bytes, offset: int, length: int) -> bytes:
            sink = pa.BufferOutputStream()
            pq.write_table(pq.ParquetFile(pa.BufferReader(data)).read().slice(offset, length), sink)
            return bytes(sink.getvalue())

        start = starts[index]
        for rows, data in own:
            for part, wanted in enumerate(parts):
                low, high = max(start, wanted.start), min(start + rows, wanted.stop)
                if low < high:
                    piece = data if high - low == rows else excerpt(data, low - start, high - low)
                    yield part, (f"{folder}/{low:020}.parquet", piece)
                if (index, start) == (first, 0):
                    note = json.dumps({"part": part, "partitions": counts})
                    yield part, (note_path, note.encode())
                    if not wanted:  # it still needs the columns
                        yield part, (f"{folder}/empty.parquet", excerpt(data, 0, 0))
            start += rows

    return blocks.mapPartitionsWithIndex(address)
