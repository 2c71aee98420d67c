"""The transport for ranks on one host.

Everything is made of one step: write your own slot, wait until all have, read anyone's slot.
Each rank has two slots and uses them in turn. By the time that it writes one again, everyone has
passed another wait, and so has finished reading it.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Sequence

import numpy as np

from hvrun._control import host
from hvrun._transport import segment, semaphores, windows
from hvrun._transport.arithmetic import Array, DType, Reduction
from hvrun._transport.base import Meeting
from hvrun._transport.windows import cut

_SLOT_BYTES = 1 << 20  # enough to hide Python's cost per step, and little enough to stay in cache
_DIRECT_BYTES = 64 << 10  # up to here, summing everything beats summing a slice and a second wait
_SPINS = 2000  # about 0.3 ms
_LENGTH = struct.Struct("Q")


class SharedMemory:
    def __init__(self, meeting: Meeting) -> None:
        size, index, link = len(meeting.ranks), meeting.index, meeting.link
        self._size, self._index, self._check = size, index, meeting.check
        crowded = link.hosts.count(link.hosts[link.rank]) > host.cores()
        self._spins = 1 if crowded else _SPINS
        length = 2 * size * (_SLOT_BYTES + semaphores.SEMAPHORE_BYTES)
        self._memory = segment.share(meeting, length, self._create_semaphores)
        self._starts = [[(2 * i + turn) * _SLOT_BYTES for i in range(size)] for turn in (0, 1)]
        turns = self._semaphores(self._memory)
        self._own = [turn[index] for turn in turns]
        self._peers = [turn[index + 1 :] + turn[:index] for turn in turns]
        self._views: dict[DType, list[list[Array]]] = {}
        self._bytes = self._slots(np.dtype(np.uint8))
        self._turn = self._parity = 0

    def exchange(self, message: bytes) -> list[bytes]:
        memory, starts, room = (
            self._memory,
            self._starts[self._next_turn()],
            _SLOT_BYTES - _LENGTH.size,
        )
        head = _LENGTH.pack(len(message)) + (message if len(message) <= room else b"")
        own = starts[self._index]
        memory[own : own + len(head)] = head
        self._wait_for_all()
        lengths = [_LENGTH.unpack_from(memory, start)[0] for start in starts]
        if max(lengths) <= room:
            return [memory[s + 8 : s + 8 + n] for s, n in zip(starts, lengths, strict=True)]
        gathered = np.empty(sum(lengths), np.uint8)
        self.allgather(np.frombuffer(message, np.uint8), gathered, lengths)
        return [part.tobytes() for part in cut(gathered, lengths)]

    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        dtype = sources[0].dtype
        views = self._slots(dtype)
        for source, target in windows.packed(sources, targets, _SLOT_BYTES // dtype.itemsize):
            slots = views[self._next_turn()]
            if source.nbytes <= _DIRECT_BYTES:
                parts = [slot[: len(source)] for slot in slots]
                reduction.load(source, parts[self._index])
                self._wait_for_all()
                reduction.fold(parts, target)
            else:
                self._reduce_by_slices(slots, source, target, reduction)

    def broadcast(self, buffers: list[Array], root: int) -> None:
        for pieces, _ in windows.plan(buffers, _SLOT_BYTES):
            slot = self._bytes[self._next_turn()][root]
            if self._index == root:
                for which, part, place in pieces:
                    slot[place] = buffers[which][part]
            self._wait_for_all()
            if self._index != root:
                for which, part, place in pieces:
                    buffers[which][part] = slot[place]

    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None:
        incoming = cut(target, counts)
        for start in range(0, max(counts), _SLOT_BYTES):
            slots, window = self._bytes[self._next_turn()], slice(start, start + _SLOT_BYTES)
            piece = source[window]
            slots[self._index][: len(piece)] = piece
            self._wait_for_all()
            for slot, part in zip(slots, incoming, strict=True):
                piece = part[window]
                piece[:] = slot[: len(piece)]

    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        index, cell = self._index, _SLOT_BYTES // self._size
        outgoing = cut(source, counts[index])
        incoming = cut(target, [row[index] for row in counts])
        incoming[index][:] = outgoing[index]
        peers = [peer for peer in range(self._size) if peer != index]
        for start in range(0, max(map(max, counts)), cell):
            slots, window = self._bytes[self._next_turn()], slice(start, start + cell)
            for peer in peers:
                piece = outgoing[peer][window]
                slots[index][peer * cell : peer * cell + len(piece)] = piece
            self._wait_for_all()
            for peer in peers:
                piece = incoming[peer][window]
                piece[:] = slots[peer][index * cell : index * cell + len(piece)]

    def _reduce_by_slices(
        self, slots: list[Array], source: Array, target: Array, reduction: Reduction
    ) -> None:
        """Each member combines one slice, and then copies the other slices' results."""
        index, size, length = self._index, self._size, len(source)
        spans = [slice(length * i // size, length * (i + 1) // size) for i in range(size)]
        own = spans[index]
        for member, span in enumerate(spans):
            if member != index:
                reduction.load(source[span], slots[index][span])
        parts = [slot[own] for slot in slots]
        parts[index] = source[own]
        if reduction.prescale != 1:
            parts[index] = target[own]
            reduction.load(source[own], parts[index])
        self._wait_for_all()
        # With one peer, the result overwrites the peer's part, which has to cross between the
        # cores' caches anyway. With more, that part would be overwritten before its turn.
        homes = slots[::-1] if size == 2 else slots
        result = homes[index][own]
        reduction.fold(parts, result)
        target[own] = result
        self._wait_for_all()
        for member, span in enumerate(spans):
            if member != index:
                target[span] = homes[member][span]

    def _next_turn(self) -> int:
        self._turn = turn = 1 - self._turn
        return turn

    def _wait_for_all(self) -> None:
        # Two semaphores in turn, or a quick member's next post could pass for a slow one's.
        self._parity = parity = 1 - self._parity
        for peer in self._peers[parity]:
            semaphores.post(peer)
        for _ in self._peers[parity]:
            semaphores.wait(self._own[parity], self._spins, self._check)

    def _slots(self, dtype: DType) -> list[list[Array]]:
        """Return the slots by turn and member."""
        if dtype not in self._views:
            memory = np.frombuffer(self._memory, np.uint8)
            self._views[dtype] = [
                [memory[start : start + _SLOT_BYTES].view(dtype) for start in starts]
                for starts in self._starts
            ]
        return self._views[dtype]

    def _semaphores(self, memory: mmap.mmap) -> list[list[ctypes.c_void_p]]:
        """Return the semaphores by turn and member. They lie after the slots."""
        first = np.frombuffer(memory, np.uint8).ctypes.data + 2 * self._size * _SLOT_BYTES
        step = semaphores.SEMAPHORE_BYTES
        return [
            [ctypes.c_void_p(first + (2 * member + turn) * step) for member in range(self._size)]
            for turn in (0, 1)
        ]

    def _create_semaphores(self, memory: mmap.mmap) -> None:
        for turn in self._semaphores(memory):
            for semaphore in turn:
                semaphores.create(semaphore)
