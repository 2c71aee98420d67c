"""The shared-memory transport, for the ranks of one host.

All ranks map one segment, which holds two buffers for each rank, one common buffer, and the
semaphores of a barrier. Every collective repeats one step:

1. Write into your own buffer.
2. Wait at the barrier.
3. Read any rank's buffer.

The step needs no second barrier, because of double buffering: successive steps alternate between a
rank's two buffers, and the *phase*, 0 or 1, says which is current. A rank overwrites a buffer two
steps after it wrote it. By then every rank has reached the barrier of the step in between, and so
has finished reading. Each step must therefore flip the phase exactly once, on every rank.
"""

from __future__ import annotations

import contextlib
import json
import marshal
import mmap
import os
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from hvrun._common import memfd
from hvrun._control import host
from hvrun._transport import chunks, shm_barrier
from hvrun._transport.base import LENGTH, EagerExchange, Rendezvous, Transport
from hvrun._transport.chunks import cut
from hvrun._transport.reduce_ops import Array, DType, Kernel, Reduction, scale

_BUFFER_BYTES = 1 << 20
"""The size of a buffer. Even a slice of it for each rank outweighs Python's cost per step."""
_PAGE_OFFSET = 2048
"""Where in a page the buffers begin, which is far from where malloc's large blocks do.

On AMD's Zen, memcpy takes 12 times as long if the target's offset in its page is just above the
source's. A copy from the start of a page into a large NumPy array would be such a case.
"""
_CACHED_CHUNK_BYTES = 256 << 10
"""The size of a chunk whose source and target both stay in a core's cache."""
_ONE_SHOT_BYTES = 256 << 10
"""Up to this size, over all ranks, every rank reduces everything, which saves a barrier."""
_EAGER_HEADER_BYTES = 512
"""Where in a buffer an inline payload begins. The message comes before it."""
_PAIR_EAGER_BYTES = 16 << 10
"""Above this size, two ranks gain more from swapping buffers than its extra barrier costs."""
_TOKEN_BYTES = 16


class Unavailable(Exception):
    """The ranks can't share memory. All of them raise this together."""


class SharedMemory(Transport):
    """The general case, for any number of ranks from two on."""

    name = "shared memory"

    def __init__(self, rendezvous: Rendezvous) -> None:
        size, rank, client = len(rendezvous.ranks), rendezvous.group_rank, rendezvous.client
        self._size, self._rank = size, rank
        common_start = _PAGE_OFFSET + 2 * size * _BUFFER_BYTES
        semaphores_start = common_start + _BUFFER_BYTES

        def semaphores(memory: mmap.mmap) -> int:
            return np.frombuffer(memory, np.uint8).ctypes.data + semaphores_start

        self._memory = _map_segment(
            rendezvous,
            semaphores_start + size * shm_barrier.SEMAPHORE_BYTES,
            lambda memory: shm_barrier.create(semaphores(memory), size),
        )
        barrier = shm_barrier.ShmBarrier(semaphores(self._memory), rendezvous)
        self._barrier = barrier.wait
        starts = range(_PAGE_OFFSET, common_start, _BUFFER_BYTES)
        self._offsets = [list(starts[phase::2]) for phase in (0, 1)]
        self._common = np.frombuffer(self._memory, np.uint8, _BUFFER_BYTES, common_start)
        self._buffers_by_dtype: dict[DType, list[list[Array]]] = {}
        self._byte_buffers = self._buffers(np.dtype(np.uint8))
        self._phase = 0
        # A launcher such as mpirun may have bound each rank to one core, so count all ranks' cores.
        allowed = map(marshal.loads, self.exchange(marshal.dumps(os.sched_getaffinity(0))))
        if client.hosts.count(client.hosts[client.rank]) <= host.cores(set().union(*allowed)):
            barrier.spin_before_sleeping()

    def exchange(self, message: bytes) -> list[bytes]:
        self._phase = phase = 1 - self._phase
        header = LENGTH.pack(len(message))
        if len(message) <= _BUFFER_BYTES - LENGTH.size:
            header += message
        own = self._offsets[phase][self._rank]
        self._memory[own : own + len(header)] = header
        self._barrier()
        return self._read_messages(message)

    def eager_exchange(
        self, like: Array, combine: Kernel, prescale: float, max_message_bytes: int
    ) -> EagerExchange | None:
        if like.nbytes * self._size > _ONE_SHOT_BYTES:
            return None
        if LENGTH.size + max_message_bytes > _EAGER_HEADER_BYTES:
            return None
        # The closure is the whole of a small allreduce, so everything it needs is looked up here.
        memory, barrier, rank = self._memory, self._barrier, self._rank
        pack, prefix_bytes = LENGTH.pack, LENGTH.size
        shape, dtype = like.shape, like.dtype
        by_phase = [
            (
                offsets[rank],
                offsets[:rank] + offsets[rank + 1 :],
                [np.ndarray(shape, dtype, memory, at + _EAGER_HEADER_BYTES) for at in offsets],
            )
            for offsets in self._offsets
        ]

        def exchange(message: bytes, source: Array, target: Array) -> list[bytes] | None:
            self._phase = phase = 1 - self._phase
            own, others, payloads = by_phase[phase]
            header = pack(length := len(message)) + message
            length += prefix_bytes
            memory[own : own + length] = header
            if prescale != 1:
                scale(source, prescale, payloads[rank])
            else:
                payloads[rank][...] = source
            barrier()
            for offset in others:
                if memory[offset : offset + length] != header:
                    return self._read_messages(message)
            combine(payloads, target)
            return None

        return exchange

    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        dtype = sources[0].dtype
        by_phase, reduce = self._buffers(dtype), reduction.kernel(dtype, self._size)
        for source, target in chunks.fused(sources, targets, _BUFFER_BYTES // dtype.itemsize):
            buffers = by_phase[self._next_phase()]
            if source.nbytes * self._size <= _ONE_SHOT_BYTES:
                parts = [buffer[: len(source)] for buffer in buffers]
                reduction.apply_prescale(source, parts[self._rank])
                self._barrier()
                reduce(parts, target)
            else:
                # Each rank reduces one slice into the common buffer. That buffer needs no phases:
                # it is written only after the first barrier, when all have copied its last content.
                length, rank = len(source), self._rank
                own = slice(length * rank // self._size, length * (rank + 1) // self._size)
                results = self._common.view(dtype)[:length]
                reduction.apply_prescale(source, buffers[rank][:length])
                self._barrier()
                reduce([buffer[own] for buffer in buffers], results[own])
                self._barrier()
                target[:] = results

    def reducescatter(
        self, source: Array, target: Array, lengths: Sequence[int], reduction: Reduction
    ) -> None:
        by_phase, reduce = self._buffers(source.dtype), reduction.kernel(source.dtype, self._size)
        per_rank, outgoing = _BUFFER_BYTES // self._size // source.itemsize, cut(source, lengths)
        for start in range(0, max(lengths), per_rank):
            buffers, span = by_phase[self._next_phase()], slice(start, start + per_rank)
            for peer, part in enumerate(outgoing):
                chunk = part[span]
                place = buffers[self._rank][peer * per_rank :][: len(chunk)]
                reduction.apply_prescale(chunk, place)
            self._barrier()
            chunk = target[span]
            own = slice(self._rank * per_rank, self._rank * per_rank + len(chunk))
            reduce([buffer[own] for buffer in buffers], chunk)

    def broadcast(self, buffers: list[Array], root: int) -> None:
        for segments in chunks.plan(buffers, _CACHED_CHUNK_BYTES):
            shared = self._byte_buffers[self._next_phase()][root]
            if self._rank == root:
                for index, part, place in segments:
                    shared[place] = buffers[index][part]
            self._barrier()
            if self._rank != root:
                for index, part, place in segments:
                    buffers[index][part] = shared[place]

    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None:
        incoming = cut(target, counts)
        for start in range(0, max(counts), _BUFFER_BYTES):
            buffers = self._byte_buffers[self._next_phase()]
            span = slice(start, start + _BUFFER_BYTES)
            chunk = source[span]
            buffers[self._rank][: len(chunk)] = chunk
            self._barrier()
            for buffer, part in zip(buffers, incoming, strict=True):
                chunk = part[span]
                chunk[:] = buffer[: len(chunk)]

    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        rank, per_rank = self._rank, _BUFFER_BYTES // self._size
        outgoing = cut(source, counts[rank])
        incoming = cut(target, [row[rank] for row in counts])
        incoming[rank][:] = outgoing[rank]
        peers = [peer for peer in range(self._size) if peer != rank]
        for start in range(0, max(map(max, counts)), per_rank):
            buffers, span = self._byte_buffers[self._next_phase()], slice(start, start + per_rank)
            for peer in peers:
                chunk = outgoing[peer][span]
                buffers[rank][peer * per_rank : peer * per_rank + len(chunk)] = chunk
            self._barrier()
            for peer in peers:
                chunk = incoming[peer][span]
                chunk[:] = buffers[peer][rank * per_rank : rank * per_rank + len(chunk)]

    def _read_messages(self, own: bytes) -> list[bytes]:
        """Return the messages of the current step, with more steps if one of them did not fit."""
        memory, prefix_bytes, messages = self._memory, LENGTH.size, []
        for offset in self._offsets[self._phase]:
            [length] = LENGTH.unpack_from(memory, offset)
            if length > _BUFFER_BYTES - prefix_bytes:
                break
            messages.append(memory[offset + prefix_bytes : offset + prefix_bytes + length])
        else:
            return messages
        lengths = [LENGTH.unpack_from(memory, offset)[0] for offset in self._offsets[self._phase]]
        return self._exchange_long(own, lengths)

    def _next_phase(self) -> int:
        self._phase = phase = 1 - self._phase
        return phase

    def _buffers(self, dtype: DType) -> list[list[Array]]:
        """Return the ranks' buffers as arrays of this dtype, indexed by phase and then by rank."""
        if dtype not in self._buffers_by_dtype:
            memory = np.frombuffer(self._memory, np.uint8)
            self._buffers_by_dtype[dtype] = [
                [memory[offset : offset + _BUFFER_BYTES].view(dtype) for offset in offsets]
                for offsets in self._offsets
            ]
        return self._buffers_by_dtype[dtype]


class SharedMemoryPair(SharedMemory):
    """The special case of two ranks, which swap a pair of small buffers at every barrier.

    Each rank owns one of the two buffers at any time. It writes into its own, waits at the barrier,
    and then owns the other, which it reads. Its next write goes where it has just read, to memory
    that is already in its core's cache. An allreduce also takes one barrier per chunk, not two.

    The pair lies in the common buffer, which no inherited method that is still in use touches.
    A swap leaves the phase alone, since it does not use the ranks' own buffers.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous)
        self._pairs_by_dtype: dict[DType, list[Array]] = {}
        self._owned = self._rank

    def eager_exchange(
        self, like: Array, combine: Kernel, prescale: float, max_message_bytes: int
    ) -> EagerExchange | None:
        if like.nbytes > _PAIR_EAGER_BYTES:
            return None
        return super().eager_exchange(like, combine, prescale, max_message_bytes)

    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        dtype, is_first, swap = sources[0].dtype, self._rank == 0, self._swap
        reduce, pair = reduction.kernel(dtype, 2), self._pair(dtype)
        for source, target in chunks.fused(sources, targets, len(pair[0])):
            if reduction.prescale != 1:
                reduction.apply_prescale(source, target)
                source = target
            theirs = swap(pair, source, len(source))
            reduce((source, theirs) if is_first else (theirs, source), target)

    def reducescatter(
        self, source: Array, target: Array, lengths: Sequence[int], reduction: Reduction
    ) -> None:
        if reduction.prescale != 1:
            return super().reducescatter(source, target, lengths, reduction)
        reduce, pair = reduction.kernel(source.dtype, 2), self._pair(source.dtype)
        halves, rank = cut(source, lengths), self._rank
        for span in chunks.slices(max(lengths), len(pair[0])):
            parts = [half[span] for half in halves]
            parts[1 - rank] = self._swap(pair, parts[1 - rank], len(parts[rank]))
            reduce(parts, target[span])
        return None

    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None:
        incoming, pair = cut(target, counts), self._pair(source.dtype)
        own, theirs = incoming[self._rank], incoming[1 - self._rank]
        for span in chunks.slices(max(counts), _CACHED_CHUNK_BYTES):
            own[span] = chunk = source[span]
            place = theirs[span]
            place[:] = self._swap(pair, chunk, len(place))

    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        rank, peer, pair = self._rank, 1 - self._rank, self._pair(source.dtype)
        outgoing = cut(source, counts[rank])
        incoming = cut(target, (counts[0][rank], counts[1][rank]))
        incoming[rank][:] = outgoing[rank]
        for span in chunks.slices(max(counts[0][1], counts[1][0]), _CACHED_CHUNK_BYTES):
            place = incoming[peer][span]
            place[:] = self._swap(pair, outgoing[peer][span], len(place))

    def _swap(self, pair: list[Array], outgoing: Array, incoming_length: int) -> Array:
        """Send an array, and return a view of the peer's, which is valid until the next swap."""
        pair[self._owned][: len(outgoing)] = outgoing
        self._barrier()
        self._owned = theirs = 1 - self._owned
        return pair[theirs][:incoming_length]

    def _pair(self, dtype: DType) -> list[Array]:
        if dtype not in self._pairs_by_dtype:
            lengths = [_CACHED_CHUNK_BYTES // dtype.itemsize] * 2
            self._pairs_by_dtype[dtype] = cut(self._common.view(dtype), lengths)
        return self._pairs_by_dtype[dtype]


def _map_segment(
    rendezvous: Rendezvous, length: int, initialize: Callable[[mmap.mmap], None]
) -> mmap.mmap:
    """Map one segment into every rank, or raise Unavailable if any of them can't.

    Rank 0 creates and initializes a memfd, and the others open it through /proc. A memfd has no
    name that could leak, and does not count against /dev/shm. In another PID namespace the same
    path may lead to an unrelated file, so the segment ends in a random token that each rank checks.
    """
    memory, problem = None, ""
    if rendezvous.group_rank == 0:
        with contextlib.ExitStack() as cleanup:
            try:
                descriptor = memfd.create("hvrun")
                cleanup.callback(os.close, descriptor)
                os.ftruncate(descriptor, length + _TOKEN_BYTES)
                memory = mmap.mmap(descriptor, 0)
                memory[length:] = secrets.token_bytes(_TOKEN_BYTES)
                initialize(memory)
                location = [f"/proc/{os.getpid()}/fd/{descriptor}", memory[length:].hex()]
            except OSError as error:
                location, problem = ["", ""], str(error)
            rendezvous.post("shm/location", json.dumps(location).encode())
            answers = [rendezvous.fetch(f"shm/{rank}").decode() for rank in rendezvous.ranks[1:]]
            problem = next(filter(None, [problem, *answers]), "")
            rendezvous.post("shm/problem", problem.encode())
    else:
        path, token = json.loads(rendezvous.fetch("shm/location"))
        try:
            with open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
            if memory[length:].hex() != token:
                problem = f"{path} is another process's file"
        except (OSError, ValueError) as error:
            problem = str(error)
        rendezvous.post(f"shm/{rendezvous.client.rank}", problem.encode())
        problem = rendezvous.fetch("shm/problem").decode()
    if problem or memory is None:
        raise Unavailable(f"the ranks can't share memory: {problem}")
    return memory
