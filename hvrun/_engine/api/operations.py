"""Horovod's eager operations, such as `allreduce` and `synchronize`, for every framework.

They work on any kind of tensor that a Bridge can convert to an array.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from hvrun._engine import response_cache, runtime
from hvrun._engine.api import options
from hvrun._engine.api.bridge import Bridge
from hvrun._engine.api.derivatives import Builder
from hvrun._engine.api.options import Compressor, NoneCompressor
from hvrun._engine.api.process_sets import ProcessSet, communicator_of, global_process_set
from hvrun._engine.ops.collective import Barrier, Collective, Join
from hvrun._engine.ops.reductions import Allreduce, Reducescatter
from hvrun._engine.ops.transfers import Allgather, Alltoall, Broadcast
from hvrun._transport import router
from hvrun._transport.reduce_ops import Array, Average, Reduction

T = TypeVar("T")
_Compression = type[Compressor] | Compressor

on_allreduce: Callable[[ProcessSet, Sequence[Array], int], None] | None = None
"""Gets each allreduce's arrays and op. Keras sets it, since those arrays may be gradients."""


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every rank of the process set has called this."""
    Barrier(communicator_of(process_set)).run()


def join(device: int = -1) -> int:
    """Say that this rank is out of data, and add zeros to others' allreduces until all are.

    Return the rank that joined last. If the others reduce GPU tensors, the zeros are on the GPU
    whose index is `device`, or by default on the one that this rank has been using.
    """
    with router.joining(device):
        last: int = Join(runtime.current().world).run()
    return last


def start(collective: Collective) -> int:
    """Submit a collective in the background, and return a handle for `poll` and `synchronize`."""
    current = runtime.active or runtime.current()
    handle = next(current.handle_numbers)
    try:
        collective.communicator.submit(collective, True)
    except BaseException as error:
        collective.communicator.abandon(collective, error)
        raise
    current.handles[handle] = collective
    return handle


def poll(handle: int) -> bool:
    """Return whether `synchronize` would return at once."""
    if (collective := runtime.current().handles.get(handle)) is None:
        raise ValueError(f"Handle {handle!r} was not created, or has been synchronized already.")
    return collective.done


def synchronize(handle: int) -> Any:
    """Wait for an operation and return its result. For a handle already used, return None.

    If the program's signal handler raises, the operation goes on, and the handle stays valid.
    """
    handles = (runtime.active or runtime.current()).handles
    if (collective := handles.get(handle)) is None:
        return None
    result = collective.wait()  # A failed operation keeps its handle, and raises at every call.
    if handle in handles:  # Unlike `pop`, this has no call at which a signal handler could raise.
        del handles[handle]
    return result


class Operations(Generic[T]):
    """The operations on one framework's tensors. Its package exports these methods as functions.

    Operations pair up across ranks by `name`, or without one by their order. A trailing underscore
    means in place. An async form returns a handle for `poll` and `synchronize`. A grouped form is
    one operation on several tensors. The plain blocking forms are differentiable.
    """

    def __init__(self, bridge: Bridge[T]) -> None:
        self._bridge = bridge

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: _Compression = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Combine the tensor over all ranks, by default into its average."""
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        if compression is NoneCompressor and (array := self._bridge.view(tensor)) is not None:
            if on_allreduce:
                on_allreduce(process_set, [array], reduction.op)
            output = np.empty_like(array)
            response_cache.allreduce(communicator_of(process_set), name, array, output, reduction)
            return self._bridge.wrap(output, tensor)
        build = _allreduce(process_set, name, reduction)
        return self._compressed(build, [tensor], compression)[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        if (array := self._bridge.view(tensor, True)) is not None:
            if on_allreduce:
                on_allreduce(process_set, [array], reduction.op)
            response_cache.allreduce(communicator_of(process_set), name, array, array, reduction)
            return tensor
        build = _allreduce(process_set, name, reduction, in_place=True)
        return self._bridge.run_in_place(build, [tensor])[0]

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        return self._start(_allreduce(process_set, name, reduction), [tensor], _single)

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        if (array := self._bridge.view(tensor, True)) is not None:
            if on_allreduce:
                on_allreduce(process_set, [array], reduction.op)
            collective = Allreduce(communicator_of(process_set), name, [array], reduction, True)
            collective.finish = lambda arrays: tensor
            return start(collective)
        build = _allreduce(process_set, name, reduction, in_place=True)
        return self._start(build, [tensor], _single, in_place=True)

    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        compression: _Compression = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        build = _allreduce(process_set, name, reduction)
        return self._compressed(build, list(tensors), compression)

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        build = _allreduce(process_set, name, reduction, in_place=True)
        return self._bridge.run_in_place(build, list(tensors))

    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        return self._start(_allreduce(process_set, name, reduction), list(tensors), tuple)

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        reduction = options.reduction(op, average, prescale_factor, postscale_factor)
        build = _allreduce(process_set, name, reduction, in_place=True)
        return self._start(build, list(tensors), tuple, in_place=True)

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenate the ranks' tensors along the first dimension, whose lengths may differ."""
        if (array := self._bridge.view(tensor)) is not None:
            output = response_cache.transfer(communicator_of(process_set), Allgather, name, array)
            return self._bridge.wrap(output, tensor)
        return self._bridge.run(_allgather(process_set, name), [tensor])[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        return self._start(_allgather(process_set, name), [tensor], _single)

    def grouped_allgather(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        return tuple(self._bridge.run(_allgather(process_set, name), list(tensors)))

    def grouped_allgather_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self._start(_allgather(process_set, name), list(tensors), tuple)

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return the root's tensor. `root_rank` is a global rank, in a process set too."""
        if (array := self._bridge.view(tensor)) is not None:
            communicator, root = communicator_of(process_set), operator.index(root_rank)
            output = response_cache.transfer(communicator, Broadcast, name, array, root)
            return self._bridge.wrap(output, tensor)
        return self._bridge.run(_broadcast(process_set, name, root_rank), [tensor])[0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        if (array := self._bridge.view(tensor, True)) is not None:
            communicator, root = communicator_of(process_set), operator.index(root_rank)
            response_cache.transfer(communicator, Broadcast, name, array, root, True)
            return tensor
        build = _broadcast(process_set, name, root_rank, in_place=True)
        return self._bridge.run_in_place(build, [tensor])[0]

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self._start(_broadcast(process_set, name, root_rank), [tensor], _single)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        build = _broadcast(process_set, name, root_rank, in_place=True)
        return self._start(build, [tensor], _single, in_place=True)

    def alltoall(
        self,
        tensor: T,
        splits: Sequence[int] | T | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | tuple[T, T]:
        """Send `splits[j]` rows to rank j. With `splits`, also return the counts received."""
        if splits is None and (array := self._bridge.view(tensor)) is not None:
            rows = response_cache.transfer(communicator_of(process_set), Alltoall, name, array)
            return self._bridge.wrap(rows, tensor)
        output, received = self._bridge.run(_alltoall(process_set, name, splits), [tensor])
        return output if splits is None else (output, received)

    def alltoall_async(
        self,
        tensor: T,
        splits: Sequence[int] | T | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        return self._start(_alltoall(process_set, name, splits), [tensor], tuple)

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: _Compression = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Reduce, and return this rank's share of the rows. The first ranks get any extra rows."""
        reduction = options.reduction(op, None, prescale_factor, postscale_factor)
        if compression is NoneCompressor and (array := self._bridge.view(tensor)) is not None:
            communicator = communicator_of(process_set)
            output = response_cache.transfer(communicator, Reducescatter, name, array, reduction)
            return self._bridge.wrap(output, tensor)
        build = _reducescatter(process_set, name, reduction)
        return self._compressed(build, [tensor], compression)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        reduction = options.reduction(op, None, prescale_factor, postscale_factor)
        return self._start(_reducescatter(process_set, name, reduction), [tensor], _single)

    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        compression: _Compression = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        reduction = options.reduction(op, None, prescale_factor, postscale_factor)
        build = _reducescatter(process_set, name, reduction)
        return self._compressed(build, list(tensors), compression)

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        reduction = options.reduction(op, None, prescale_factor, postscale_factor)
        return self._start(_reducescatter(process_set, name, reduction), list(tensors), tuple)

    def _compressed(self, build: Builder, tensors: list[T], compression: _Compression) -> list[T]:
        if compression is NoneCompressor:
            return self._bridge.run(build, tensors)
        pairs = [compression.compress(tensor) for tensor in tensors]
        outputs = self._bridge.run(build, [tensor for tensor, _ in pairs])
        return [
            compression.decompress(out, ctx) for out, (_, ctx) in zip(outputs, pairs, strict=True)
        ]

    def _start(
        self,
        build: Builder,
        tensors: list[T],
        to_result: Callable[[list[T]], Any],
        in_place: bool = False,
    ) -> int:
        return start(self._bridge.prepare(build, tensors, to_result, in_place))


def _single(tensors: list[T]) -> T:
    return tensors[0]


def _allreduce(
    process_set: ProcessSet, name: str | None, reduction: Reduction, in_place: bool = False
) -> Builder:
    def build(arrays: list[Array]) -> Collective:
        if on_allreduce:
            on_allreduce(process_set, arrays, reduction.op)
        return Allreduce(communicator_of(process_set), name, arrays, reduction, in_place)

    return build


def _reducescatter(process_set: ProcessSet, name: str | None, reduction: Reduction) -> Builder:
    return lambda arrays: Reducescatter(communicator_of(process_set), name, arrays, reduction)


def _allgather(process_set: ProcessSet, name: str | None) -> Builder:
    return lambda arrays: Allgather(communicator_of(process_set), name, arrays)


def _broadcast(
    process_set: ProcessSet, name: str | None, root: int, in_place: bool = False
) -> Builder:
    return lambda arrays: Broadcast(communicator_of(process_set), name, arrays, root, in_place)


def _alltoall(process_set: ProcessSet, name: str | None, splits: Any) -> Builder:
    counts = splits.tolist() if hasattr(splits, "tolist") else splits
    return lambda arrays: Alltoall(communicator_of(process_set), name, arrays[0], counts)
