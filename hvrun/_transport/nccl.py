"""The NCCL transport, for arrays on GPUs.

It uses a private ProcessGroupNCCL and a CUDA stream of its own, so collectives overlap with the
program's kernels. Negotiation stays on the CPU transport, and NCCL sees only operations that all
ranks have agreed on.

A call polls on the host until its work is done. Only gradients are handed to the program's stream
unfinished, as in DDP, and not in an elastic job, which must learn of a failure before it steps.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from hvrun._common.errors import PeerError
from hvrun._internals import torch as torch_internals
from hvrun._transport import reduce_ops, streams, tcp_store
from hvrun._transport.base import LIBRARY_TIMEOUT, Rendezvous, Transport, poll, warn_of_host_memory
from hvrun._transport.device_array import copy_into
from hvrun._transport.nccl_watchdog import Launched, Watchdog
from hvrun._transport.reduce_ops import Reduction

_FUSION_BYTES = 64 << 20
_OPS = {
    reduce_ops.Average: dist.ReduceOp.SUM,
    reduce_ops.Sum: dist.ReduceOp.SUM,
    reduce_ops.Min: dist.ReduceOp.MIN,
    reduce_ops.Max: dist.ReduceOp.MAX,
    reduce_ops.Product: dist.ReduceOp.PRODUCT,
}
_BUSY, _WAITS, _HANDS_OVER = b"busy", b"waits", b"hands over"
_MAX_BACKOFF_SECONDS = 0.01
_TURNED_OFF = b"off"
_SHARED_GPU = (
    "some ranks share a GPU. Give each rank its own, with torch.cuda.set_device(hvd.local_rank()) "
    "or tf.config.set_visible_devices, before it makes a tensor."
)
_NOT_BUILT = "some rank's torch was built without NCCL. Install a CUDA build of torch from PyPI."

_launch_lock = threading.Lock()
_dice = random.Random()


def connect(
    staged: Transport, rendezvous: Rendezvous, device: torch.device, wanted: bool
) -> Nccl | None:
    """Start NCCL. Return None on all ranks if any rank can't use it, or has turned it off."""
    identities = staged.exchange(tcp_store.nccl_identity(device) if wanted else _TURNED_OFF)
    if _TURNED_OFF in identities:
        return None
    if tcp_store.can_use_nccl(identities):
        return Nccl(_start(staged, rendezvous, device), staged, rendezvous, device)
    warn_of_host_memory(rendezvous.client, _SHARED_GPU if all(identities) else _NOT_BUILT)
    return None


def _start(staged: Transport, rendezvous: Rendezvous, device: torch.device) -> Any:
    """Return a group whose ranks have connected. NCCL does that in the first operation."""
    rank, interface = rendezvous.group_rank, rendezvous.client.interface
    store = tcp_store.open_store(interface, rank, staged.exchange, rendezvous.run_blocking)
    group = torch_internals.create_nccl_group(store, rank, len(rendezvous.ranks), LIBRARY_TIMEOUT)

    def warm_up() -> None:
        with _on_own_stream(device):
            work = group.allreduce([torch.zeros(1, device=device)], dist.AllreduceOptions())
            work.wait()

    try:
        with _launch_turn(staged, rendezvous, _WAITS):
            rendezvous.run_blocking(warm_up)
    except BaseException:  # The abort may block for as long as the start does.
        abort = torch_internals.aborter(group)
        threading.Thread(target=abort, name="hvrun-abort", daemon=True).start()
        raise
    return group


@contextlib.contextmanager
def _launch_turn(staged: Transport, rendezvous: Rendezvous, vote: bytes) -> Iterator[list[bytes]]:
    """Hold `_launch_lock` on all ranks of a communicator at once, and yield the ranks' votes.

    NCCL can deadlock unless all ranks launch the operations of several communicators in one order.
    Each process set has its own thread, so this two-phase locking is what makes that order.
    """
    for attempt in itertools.count(1):
        is_held = _launch_lock.acquire(blocking=False)
        try:
            if _BUSY not in (votes := staged.exchange(vote if is_held else _BUSY)):
                yield votes
                return
        finally:
            if is_held:
                _launch_lock.release()
        rendezvous.check()
        time.sleep(_dice.uniform(0, min(attempt / 5000, _MAX_BACKOFF_SECONDS)))


@functools.cache
def _own_stream(device: torch.device) -> Any:
    """All communicators share a stream, so that the GPU runs their work in the order of launch."""
    return streams.cuda.Stream(device)


@contextlib.contextmanager
def _on_own_stream(device: torch.device) -> Iterator[None]:
    # Select the device first. Otherwise leaving the stream would create a CUDA context on this
    # thread's current device, which may be another GPU.
    with streams.cuda.device(device), streams.cuda.stream(_own_stream(device)):
        yield


class Nccl(Transport):
    """Collectives on DeviceArrays.

    The `staged` transport carries the messages, and the allreduces of integers and other types
    that NCCL lacks or would round differently.
    """

    name = "NCCL"

    def __init__(
        self, group: Any, staged: Transport, rendezvous: Rendezvous, device: torch.device
    ) -> None:
        self._group = group
        self._staged = staged
        self._size = len(rendezvous.ranks)
        self._rank = rendezvous.group_rank
        self._rendezvous = rendezvous
        self._device = device
        self._work: Any = None
        # The group is always aborted, since an orderly shutdown would wait for the other ranks.
        self._watchdog = Watchdog(
            torch_internals.aborter(group), rendezvous, functools.partial(_on_own_stream, device)
        )

    def unfinished_since(self) -> float | None:
        return self._watchdog.unfinished_since

    def drain(self) -> None:
        self._watchdog.drain()

    def close(self) -> None:
        self._watchdog.end(PeerError("This rank's NCCL communicator has been closed."))

    def exchange(self, message: bytes) -> list[bytes]:
        return self._staged.exchange(message)

    def allreduce(self, sources: list[Any], targets: list[Any], reduction: Reduction) -> None:
        if not _can_reduce(sources[0].dtype, reduction):
            self._staged.allreduce(sources, targets, reduction)
            return
        prescale, postscale = self._factors(sources[0].dtype, reduction)
        options = dist.AllreduceOptions()
        options.reduceOp = _OPS[reduction.op]  # type: ignore[assignment]
        with self._launching([*sources, *targets]):
            for fused, outputs in self._fuse(sources, targets):
                _scale(fused, prescale)
                self._await(self._group.allreduce([fused], options))
                _scale(fused, postscale)
                _unfuse(fused, outputs)

    def reducescatter(
        self, source: Any, target: Any, lengths: Sequence[int], reduction: Reduction
    ) -> None:
        if not _can_reduce(source.dtype, reduction):
            super().reducescatter(source, target, lengths, reduction)
            return
        prescale, postscale = self._factors(source.dtype, reduction)
        with self._launching():
            own, width = self._on_own_gpu(source), max(lengths)
            if min(lengths) < width:  # NCCL's reducescatter needs equal lengths.
                own = pad_sequence(list(own.split(list(lengths))), batch_first=True).view(-1)
            output = self._on_own_gpu(target) if len(target) == width else own.new_empty(width)
            if width:
                scaled = own if prescale == 1 else own * prescale
                self._await(torch_internals.reducescatter_into(self._group, output, scaled))
            _scale(output, postscale)
            _unfuse(output[: len(target)], [target])

    def broadcast(self, buffers: list[Any], root: int) -> None:
        with self._launching():
            for fused, outputs in self._fuse(buffers, buffers):
                self._broadcast(fused, root)
                _unfuse(fused, outputs)

    def allgather(self, source: Any, target: Any, counts: Sequence[int]) -> None:
        with self._launching():
            own, gathered = self._on_own_gpu(source), self._on_own_gpu(target)
            if len(set(counts)) > 1:  # NCCL's allgather needs equal lengths.
                parts = gathered.split(list(counts))
                parts[self._rank].copy_(own)
                for root, part in enumerate(parts):
                    self._broadcast(part, root)
            elif counts[0]:
                self._await(torch_internals.allgather_into(self._group, gathered, own))
            _unfuse(gathered, [target])

    def alltoall(self, source: Any, target: Any, counts: Sequence[Sequence[int]]) -> None:
        sent, received = list(counts[self._rank]), [row[self._rank] for row in counts]
        with self._launching():
            output, own = self._on_own_gpu(target), self._on_own_gpu(source)
            options = dist.AllToAllOptions()
            self._await(self._group.alltoall_base(output, own, received, sent, options))
            _unfuse(output, [target])

    def _broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if len(tensor):
            options = dist.BroadcastOptions()
            options.rootRank = root
            self._await(self._group.broadcast([tensor], options))

    def _await(self, work: Any) -> None:
        """Make hvrun's stream wait for the one on which torch runs NCCL."""
        work.wait()
        self._work = work

    def _factors(self, dtype: Any, reduction: Reduction) -> tuple[float, float]:
        """Return the factors for before and after the sum."""
        if reduction.op == reduce_ops.Average and dtype.itemsize == 2:
            # Half types are divided first, since their sum might overflow.
            return reduction.prescale / self._size, reduction.postscale
        return reduction.prescale, reduction.factor(self._size)

    def _on_own_gpu(self, array: Any) -> torch.Tensor:
        """Return the tensor on the process group's GPU, since a model may span several GPUs."""
        tensor: torch.Tensor = array.on_current_stream().data.to(self._device)
        return tensor

    def _fuse(self, sources: list[Any], targets: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Yield fusion buffers, which may be overwritten, each with the targets of its parts."""
        batches: list[list[int]] = []
        room = 0
        for index, source in enumerate(sources):
            if length := len(source) * source.itemsize:
                if length > room:
                    batches.append([])
                    room = _FUSION_BYTES
                batches[-1].append(index)
                room -= length
        for batch in batches:
            parts = [self._on_own_gpu(sources[index]) for index in batch]
            outputs = [targets[index] for index in batch]
            if len(batch) > 1:
                yield torch.cat(parts), outputs
            else:
                yield self._on_own_gpu(outputs[0]).copy_(parts[0]), outputs

    @contextlib.contextmanager
    def _launching(self, arrays: Sequence[Any] = ()) -> Iterator[None]:
        """Queue the body's work on hvrun's stream, and poll for its end.

        The poll is left out if the body uses only `arrays`, and a stream will wait for those.
        """
        fences = list({array.fence for array in arrays})
        is_ordered = bool(fences) and all(fence.is_stream_ordered for fence in fences)
        hands_over = is_ordered and not self._rendezvous.client.elastic
        vote = _HANDS_OVER if hands_over else _WAITS
        with self._raising_failure(), _on_own_stream(self._device):
            with (
                _launch_turn(self, self._rendezvous, vote) as votes,
                self._watched(arrays, fences if hands_over else [], votes) as done,
            ):
                yield
            if not hands_over:
                poll(done.query, self._rendezvous, 0)
        if _HANDS_OVER not in votes:  # No rank may abort while its peers still need its data.
            self.exchange(b"")

    @contextlib.contextmanager
    def _watched(
        self, arrays: Sequence[Any], handed_over: list[streams.Fence], votes: list[bytes]
    ) -> Iterator[Any]:
        """Have the watchdog watch the body's work, and yield the event that will follow it.

        `handed_over` has the fences of `arrays`, if the program gets those before the work is done.
        """
        watchdog, done = self._watchdog, streams.cuda.Event()
        try:
            watchdog.is_launching = True
            with torch.inference_mode(), streams.batch():
                yield done
        finally:
            watchdog.is_launching = False
            done.record(_own_stream(self._device))
            for fence in handed_over:
                fence.in_use.append(arrays)
            work, self._work = self._work, None
            launched = Launched(done, work, bool(handed_over))
            watchdog.add(launched, handed_over, is_confirmed=_HANDS_OVER not in votes)

    @contextlib.contextmanager
    def _raising_failure(self) -> Iterator[None]:
        """Abort the communicator if NCCL raises in the body. Raise if it has been aborted."""
        try:
            yield
        except RuntimeError as error:
            if not torch_internals.is_nccl_error(error):
                raise
            try:
                self._rendezvous.raise_connection_error(f"NCCL failed: {error}")
            except PeerError as diagnosed:
                self._watchdog.end(diagnosed)
        if failure := self._watchdog.failure:
            raise type(failure)(str(failure))


def _can_reduce(dtype: Any, reduction: Reduction) -> bool:
    is_unscaled_int = dtype.name in ("int32", "int64") and reduction == reduction.unscaled
    return dtype.kind in "fV" or is_unscaled_int  # V is the kind of bfloat16.


def _scale(tensor: torch.Tensor, factor: float) -> None:
    if factor != 1:
        tensor.mul_(factor)


def _unfuse(fused: torch.Tensor, targets: list[Any]) -> None:
    copy_into(targets, fused.split([len(target) for target in targets]))
