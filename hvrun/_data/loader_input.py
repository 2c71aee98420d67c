"""Make a shard of whatever ParquetLoader is given, unless it is one already."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from hvrun._data.parquet.rows import ParquetRows, ParquetSource
from hvrun._data.placeholder import Placeholder, divide
from hvrun._data.ranges import Share
from hvrun._data.shard import is_spark_frame
from hvrun._data.spark_frames import FrameSource


def shard_once(source: Any, exact: bool, options: Mapping[str, Any] | None, wanted: bool) -> Any:
    """Return ParquetRows, or a placeholder for them."""
    held = source._source if isinstance(source, Placeholder) else source
    if not wanted and (is_spark_frame(source) or isinstance(source, Placeholder | ParquetRows)):
        raise ValueError("shard=False needs a path or URL, or a list of them.")
    if isinstance(held, ParquetRows | ParquetSource | FrameSource):
        is_exact = source._share.exact if isinstance(source, ParquetRows) else source._exact
        if exact and not is_exact:
            raise ValueError("These rows are a shard already, so give exact=True to hvrun.shard.")
        if options:
            raise ValueError(
                "These rows are a shard already, so give storage_options to hvrun.shard."
            )
        return source
    if is_spark_frame(source):
        return divide(FrameSource(source), exact)
    urls = list(source) if isinstance(source, list | tuple) else [source]
    if not (urls and all(isinstance(url, str | os.PathLike) for url in urls)):
        raise TypeError(
            "ParquetLoader reads a path or URL, a list of them, or hvrun.shard of a path or of a "
            f"Spark DataFrame, and not this {type(source).__name__}."
        )
    files = ParquetSource(urls, options)
    return divide(files, exact) if wanted else files.part(Share(0, 1, exact=True))


def awaits_spark(rows: Any) -> bool:
    """Return whether looking at the rows would have Spark compute them."""
    return isinstance(rows, Placeholder) and isinstance(rows._source, FrameSource)
