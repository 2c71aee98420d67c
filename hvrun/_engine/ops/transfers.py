"""The collectives that move values unchanged: broadcast, allgather and alltoall."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvrun._common.errors import HorovodInternalError
from hvrun._engine.ops.collective import (
    CommunicatorLike,
    Plan,
    Transfer,
    describe_layout,
    flat_bytes,
    layout,
    new_output,
)
from hvrun._transport.base import Transport
from hvrun._transport.reduce_ops import Array


class ScalarGatherError(HorovodInternalError, IndexError):
    """An allgather was given a scalar. Horovod raises either base class, depending on the call."""


def _row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.itemsize


def gather_rows(transport: Transport, array: Array, rows: Sequence[int]) -> Array:
    """Concatenate the ranks' arrays. The array of group rank i has `rows[i]` rows."""
    gathered = new_output(array, (sum(rows), *array.shape[1:]))
    width = _row_bytes(array)
    counts = [count * width for count in rows]
    transport.allgather(flat_bytes(array), flat_bytes(gathered), counts)
    return gathered


class Broadcast(Transfer):
    """The result is the list of the root's arrays. `root` is a global rank."""

    kind = "broadcast"

    def __init__(
        self,
        communicator: CommunicatorLike,
        name: str | None,
        arrays: list[Array],
        root: int,
        in_place: bool = False,
    ) -> None:
        super().__init__(communicator, name)
        self.root = operator.index(root)
        self._root_group_rank = communicator.group_rank_of_root(self.root)
        self.signature = (layout(arrays), self.root)
        allocate = np.copy if self._root_group_rank == communicator.group_rank else np.empty_like
        self._in_place = in_place
        self._buffers = arrays if in_place else [allocate(array) for array in arrays]

    @classmethod
    def describe(cls, signature: Any) -> str:
        return f"root rank {signature[1]}, {describe_layout(signature[0])}"

    def execute(self, transport: Transport, metadata_by_rank: dict[int, Any]) -> list[Array]:
        transport.broadcast([flat_bytes(buffer) for buffer in self._buffers], self._root_group_rank)
        return self._buffers

    def plan(self, like: Array) -> Plan:
        root = self._root_group_rank
        copies = root == self.communicator.group_rank and not self._in_place

        def combine(parts: Sequence[Array], target: Array) -> None:
            target[...] = parts[root]

        def move(transport: Transport, source: Array, target: Array) -> None:
            if copies:
                target[...] = source
            transport.broadcast([flat_bytes(target)], root)

        return Plan(None if self._in_place else like.shape, combine, move)


class Allgather(Transfer):
    """The result is the list of concatenated arrays. The ranks' numbers of rows may differ."""

    kind = "allgather"

    def __init__(
        self, communicator: CommunicatorLike, name: str | None, arrays: list[Array]
    ) -> None:
        super().__init__(communicator, name)
        if any(array.ndim == 0 for array in arrays):
            raise ScalarGatherError("allgather needs a first dimension, and was given a scalar.")
        self.signature = layout(arrays, skip=1)
        self.metadata = [len(array) for array in arrays]
        self._arrays = arrays

    @classmethod
    def describe(cls, signature: Any) -> str:
        return describe_layout(signature, ragged=True)

    def execute(self, transport: Transport, metadata_by_rank: dict[int, Any]) -> list[Array]:
        ranks = range(self.communicator.size)
        return [
            gather_rows(transport, array, [metadata_by_rank[rank][index] for rank in ranks])
            for index, array in enumerate(self._arrays)
        ]

    def plan(self, like: Array) -> Plan:
        size = self.communicator.size
        counts = [like.nbytes] * size
        places = [slice(len(like) * rank, len(like) * (rank + 1)) for rank in range(size)]

        def combine(parts: Sequence[Array], target: Array) -> None:
            for rank, place in enumerate(places):
                target[place] = parts[rank]

        def move(transport: Transport, source: Array, target: Array) -> None:
            transport.allgather(flat_bytes(source), flat_bytes(target), counts)

        return Plan((len(like) * size, *like.shape[1:]), combine, move)


class Alltoall(Transfer):
    """The result is two arrays: the rows received, and how many came from each rank."""

    kind = "alltoall"

    def __init__(
        self,
        communicator: CommunicatorLike,
        name: str | None,
        array: Array,
        splits: Sequence[int] | Array | None,
    ) -> None:
        super().__init__(communicator, name)
        if array.ndim == 0:
            raise ValueError("alltoall needs a first dimension, and was given a scalar.")
        self.rows = len(array)
        self.signature = layout([array], skip=1)
        self.metadata = _checked_splits(splits, self.rows, communicator.size)
        self.received: list[int] = []
        self._array = array[: sum(self.metadata)]

    @classmethod
    def describe(cls, signature: Any) -> str:
        return describe_layout(signature, ragged=True)

    def execute(self, transport: Transport, metadata_by_rank: dict[int, Any]) -> list[Array]:
        array = self._array
        splits = [metadata_by_rank[rank] for rank in range(self.communicator.size)]
        self.received = [row[self.communicator.group_rank] for row in splits]
        output = new_output(array, (sum(self.received), *array.shape[1:]))
        width = _row_bytes(array)
        counts = [[count * width for count in row] for row in splits]
        transport.alltoall(flat_bytes(array), flat_bytes(output), counts)
        return [output, np.array(self.received, np.int32 if len(output) < 2**31 else np.int64)]

    @classmethod
    def of_one(
        cls, communicator: CommunicatorLike, name: str | None, array: Array, *options: Any
    ) -> Transfer:
        return cls(communicator, name, array, None)

    def plan(self, like: Array) -> Plan:
        size, rank = self.communicator.size, self.communicator.group_rank
        own = slice(len(like) // size * rank, len(like) // size * (rank + 1))
        counts = [[like.nbytes // size] * size] * size

        def combine(parts: Sequence[Array], target: Array) -> None:
            np.concatenate([part[own] for part in parts], 0, target)

        def move(transport: Transport, source: Array, target: Array) -> None:
            transport.alltoall(flat_bytes(source), flat_bytes(target), counts)

        return Plan(like.shape, combine, move)


def _checked_splits(splits: Sequence[int] | Array | None, rows: int, size: int) -> list[int]:
    if splits is None:
        if rows % size:
            raise ValueError(
                f"alltoall can't cut {rows} rows evenly for {size} ranks: give splits."
            )
        return [rows // size] * size
    counts = np.asarray(splits)
    if counts.shape != (size,) or counts.dtype.kind not in "iu" or (counts < 0).any():
        raise ValueError(f"splits must be {size} integers, none negative, and is {splits}.")
    if counts.sum() > rows:
        raise ValueError(f"The splits {splits} add up to more than the tensor's {rows} rows.")
    return [int(count) for count in counts]
