"""Divide data that is in memory: arrays, tensors, lists and frames, alone or side by side."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

from hvrun._data.packages import is_instance
from hvrun._data.ranges import Share
from hvrun._data.source import Source


class ArraySource(Source):
    def __init__(self, data: Any) -> None:
        self._data = data
        self._length()

    def part(self, share: Share) -> Any:
        rows = share.rows(self._length())
        if share.size == 1:
            return self._data
        cut = slice(rows.start, rows.stop)
        return map_leaves(lambda column: _cut(column, cut), self._data)

    def _length(self) -> int:
        lengths = _lengths(self._data, "data")
        if not lengths:
            raise ValueError(f"There is nothing to shard in {self._data!r}.")
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name} has {rows}" for name, rows in lengths.items())
            raise ValueError(
                f"What is sharded together must have equally many rows, but {listed}. "
                "Call shard on each, or pass a list if these are the rows themselves."
            )
        return next(iter(lengths.values()))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild nested tuples and dicts, keeping their types."""
    if isinstance(value, tuple):
        items = [map_leaves(function, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_leaves(function, item)
        return mapping
    return function(value)


def _lengths(data: Any, name: str) -> dict[str, int]:
    if isinstance(data, tuple | MutableMapping):
        items = enumerate(data) if isinstance(data, tuple) else data.items()
        nested = [_lengths(item, f"{name}[{key!r}]") for key, item in items if item is not None]
        return {path: rows for lengths in nested for path, rows in lengths.items()}
    if isinstance(data, list | range):
        return {name: len(data)}
    if is_instance(data, "tensorflow", "RaggedTensor"):
        return {name: int(data.nrows())}
    if not (
        is_instance(data, "numpy", "ndarray")
        or is_instance(data, "torch", "Tensor")
        or is_instance(data, "tensorflow", "Tensor", "Variable")
        or is_instance(data, "pandas", "DataFrame", "Series")
    ):
        raise TypeError(
            f"{name} is a {type(data).__name__}, which can't be sharded. shard takes an array, "
            "tensor, list or pandas frame, or a tuple or dict of them; or else one torch or "
            "tf.data data set, Parquet path or Spark DataFrame."
        )
    if not len(data.shape):
        raise TypeError(f"{name} is a scalar, so it has no rows to shard.")
    return {name: int(data.shape[0])}


def _cut(column: Any, rows: slice) -> Any:
    if column is None:
        return None
    if is_instance(column, "pandas", "DataFrame", "Series"):
        return column.iloc[rows].copy()
    if is_instance(column, "torch", "Tensor") and column.is_sparse:
        return column.narrow_copy(0, rows.start, rows.stop - rows.start)
    return _own_storage(column[rows]) if "torch" in sys.modules else column[rows]


def _own_storage(value: Any) -> Any:
    """Copy torch's views, each of which would pickle the whole tensor that it was cut from."""
    if isinstance(value, str | int | float):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_own_storage, value))
    if isinstance(value, dict) or hasattr(value, "_make"):
        return map_leaves(_own_storage, value)
    is_dense = (
        is_instance(value, "torch", "Tensor") and value.layout == sys.modules["torch"].strided
    )
    if is_dense and value.untyped_storage().nbytes() > value.nbytes:
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value
