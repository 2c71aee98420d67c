"""The base of the Gloo and MPI transports.

It builds all collectives from primitives that every library has: a sum of floats, a broadcast, an
alltoall of bytes, and sending and receiving.

A few ranks send their negotiation messages directly to each other. More ranks pass them up a tree
and down again, and where all of them are equal, one stands for all. So in a steady step no rank
handles more than a few messages, however large the job is.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hvrun._transport import chunks, reduce_ops
from hvrun._transport.base import LENGTH, Rendezvous, Transport, bundle, unbundle
from hvrun._transport.chunks import cut, shares
from hvrun._transport.reduce_ops import Array, Reduction

CHUNK_BYTES = 32 << 20
HEADER_BYTES = 512
"""The fixed size of what an exchange sends first. Most messages fit, and need no second trip."""
MAX_DIRECT_RANKS = 8
_FAN_OUT = 4
_CPU_CACHE_BYTES = 256 << 10


def make_header(message: bytes) -> Array:
    """Return the message's length and as much of the message as fits, padded to a fixed size."""
    header = (LENGTH.pack(len(message)) + message)[:HEADER_BYTES]
    return np.frombuffer(bytearray(header.ljust(HEADER_BYTES)), np.uint8)


def place_in_tree(rank: int, size: int) -> tuple[int | None, dict[int, int]]:
    """Return a rank's parent, and its children, each with the number of ranks in its subtree.

    Every subtree is a range of ranks that begins with its root.
    """
    parent, root = None, 0
    while True:
        children, start = {}, root + 1
        for count in filter(None, shares(size - 1, _FAN_OUT)):
            children[start] = count
            start += count
        if root == rank:
            return parent, children
        parent, root = root, max(child for child in children if child <= rank)
        size = children[root]


class Network(Transport):
    """A transport over a communication library. A subclass supplies the primitives."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._size = len(rendezvous.ranks)
        self._rank = rendezvous.group_rank
        self._rendezvous, self._check = rendezvous, rendezvous.check
        self._fusion_buffer = np.empty(CHUNK_BYTES, np.uint8)
        self._is_direct = self._size <= MAX_DIRECT_RANKS
        self._parent, self._children = place_in_tree(self._rank, self._size)
        # A library never calls `check` while it connects, so first wait until all ranks are here.
        rendezvous.allgather("here", b"")

    @abc.abstractmethod
    def _sum(self, floats: Array) -> None:
        """Sum a float32 or float64 array over all ranks, in place."""

    @abc.abstractmethod
    def _broadcast(self, chunk: Array, root: int) -> None:
        """Overwrite an array of bytes with the root's."""

    @abc.abstractmethod
    def _alltoall(self, source: Array, target: Array, sent: list[int], received: list[int]) -> None:
        """Send `sent[i]` bytes to rank i, and receive `received[i]` bytes from it."""

    @abc.abstractmethod
    def _transfer(self, arrays: dict[int, Array], sending: bool) -> None:
        """Send an array of bytes to each of some ranks, or receive one from each."""

    def _run_transfers(self, transfers: Callable[[], bytes]) -> bytes:
        """Call a function that uses `_transfer`. A library may need another thread for that."""
        return transfers()

    def exchange(self, message: bytes) -> list[bytes]:
        if self._is_direct:
            return self._read_messages(self._gather_headers(make_header(message)), message)
        return unbundle(self._run_transfers(lambda: self._up_and_down(message)), self._size)

    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        dtype = sources[0].dtype
        # The libraries round half types at every hop, and let averages of narrow integers overflow.
        suits_library = dtype in (np.float32, np.float64) and reduction.op <= reduce_ops.Sum
        capacity = CHUNK_BYTES // dtype.itemsize
        for source, target in chunks.fused(sources, targets, capacity, self._fusion_buffer):
            reduction.apply_prescale(source, target)
            if self._size == 2:
                self._allreduce_pair(target, reduction)
            elif suits_library:
                self._sum(target)
                reduce_ops.scale(target, reduction.factor(self._size), target)
            else:
                self._allreduce_by_slices(target, reduction)

    def broadcast(self, buffers: list[Array], root: int) -> None:
        for segments in chunks.plan(buffers, CHUNK_BYTES):
            parts = [buffers[index][part] for index, part, _ in segments]
            if self._rank == root:
                self._broadcast(self._packed(parts), root)
            else:
                with self._receiving(parts) as chunk:
                    self._broadcast(chunk, root)

    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None:
        self._alltoall_in_chunks([source] * self._size, cut(target, counts), max(counts))

    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        sent, received = list(counts[self._rank]), [row[self._rank] for row in counts]
        longest = max(map(max, counts))
        if longest > CHUNK_BYTES // self._size:
            self._alltoall_in_chunks(cut(source, sent), cut(target, received), longest)
        elif longest:  # One chunk is laid out as the library wants it, and needs no packing.
            self._alltoall(self._packed([source]), target, sent, received)

    def _up_and_down(self, own: bytes) -> bytes:
        """Gather the messages at the tree's root, and return the bundle that it sends to all."""
        messages = [own]
        for child, subtree in self._receive(list(self._children)).items():
            messages += unbundle(subtree, self._children[child])
        whole = bundle(messages)
        if self._parent is not None:
            self._send(whole, [self._parent])
            whole = self._receive([self._parent])[self._parent]
        self._send(whole, list(self._children))
        return whole

    def _send(self, message: bytes, peers: list[int]) -> None:
        self._transfer(dict.fromkeys(peers, make_header(message)), sending=True)
        if len(message) > HEADER_BYTES - LENGTH.size:
            whole = np.frombuffer(bytearray(message), np.uint8)
            self._transfer(dict.fromkeys(peers, whole), sending=True)

    def _receive(self, peers: list[int]) -> dict[int, bytes]:
        headers = {peer: np.empty(HEADER_BYTES, np.uint8) for peer in peers}
        self._transfer(headers, sending=False)
        lengths = {peer: LENGTH.unpack_from(header.data)[0] for peer, header in headers.items()}
        bodies = {peer: headers[peer][LENGTH.size :][: lengths[peer]] for peer in peers}
        long = {peer: np.empty(n, np.uint8) for peer, n in lengths.items() if n > len(bodies[peer])}
        self._transfer(long, sending=False)
        return {peer: body.tobytes() for peer, body in (bodies | long).items()}

    def _gather_headers(self, own: Array) -> Sequence[Array]:
        """Return, for each rank, an array that begins with that rank's header."""
        rows = np.empty((self._size, HEADER_BYTES), np.uint8)
        counts = [HEADER_BYTES] * self._size
        self._alltoall(np.tile(own, self._size), rows.reshape(-1), counts, counts)
        return list(rows)

    def _read_messages(self, rows: Sequence[Array], own: bytes) -> list[bytes]:
        """Return the messages in the headers, with a second trip if one of them did not fit."""
        lengths = [LENGTH.unpack_from(row.data)[0] for row in rows]
        if max(lengths) <= HEADER_BYTES - LENGTH.size:
            bodies = (row[LENGTH.size :] for row in rows)
            return [body[:length].tobytes() for body, length in zip(bodies, lengths, strict=True)]
        return self._exchange_long(own, lengths)

    def _allreduce_pair(self, own: Array, reduction: Reduction) -> None:
        """Swap the two ranks' arrays. That moves as many bytes in one trip as a ring in two."""
        counts = [own.nbytes * (rank != self._rank) for rank in (0, 1)]
        theirs = self._scratch[: own.nbytes]
        self._alltoall(own.view(np.uint8), theirs, counts, counts)
        parts, reduce = [own, theirs.view(own.dtype)], reduction.kernel(own.dtype, 2)
        for span in chunks.slices(len(own), _CPU_CACHE_BYTES // own.itemsize):
            reduce([parts[self._rank][span], parts[1 - self._rank][span]], own[span])

    def _allreduce_by_slices(self, array: Array, reduction: Reduction) -> None:
        """Reduce-scatter with hvrun's own arithmetic, and then allgather."""
        lengths = shares(len(array), self._size)
        counts = [length * array.itemsize for length in lengths]
        parts = np.empty((self._size, lengths[self._rank]), array.dtype)
        received = [counts[self._rank]] * self._size
        self._alltoall(array.view(np.uint8), parts.reshape(-1).view(np.uint8), counts, received)
        reduction.reduce(list(parts), parts[0])
        self.allgather(parts[0].view(np.uint8), array.view(np.uint8), counts)

    def _alltoall_in_chunks(
        self, outgoing: list[Array], incoming: list[Array], longest: int
    ) -> None:
        rank, per_rank = self._rank, CHUNK_BYTES // self._size
        incoming[rank][:] = outgoing[rank]
        outgoing[rank] = incoming[rank] = incoming[rank][:0]
        for span in chunks.slices(longest, per_rank):
            sent, places = [part[span] for part in outgoing], [part[span] for part in incoming]
            lengths = [len(part) for part in sent], [len(place) for place in places]
            with self._receiving(places) as received:
                self._alltoall(self._packed(sent), received, *lengths)

    def _packed(self, parts: list[Array]) -> Array:
        """Return a chunk's parts as one writable array of bytes, with a copy only if necessary."""
        filled = [part for part in parts if len(part)]
        if len(filled) == 1 and filled[0].flags.writeable:
            return filled[0]
        return np.concatenate(parts, out=self._send_buffer[: sum(map(len, parts))])

    @contextlib.contextmanager
    def _receiving(self, places: list[Array]) -> Iterator[Array]:
        """Yield one array of bytes to receive a chunk in, which then ends up in these places."""
        if len(filled := [place for place in places if len(place)]) == 1:
            yield filled[0]
            return
        lengths = [len(place) for place in filled]
        yield self._receive_buffer[: sum(lengths)]
        for place, part in zip(filled, cut(self._receive_buffer, lengths), strict=True):
            place[:] = part

    @functools.cached_property
    def _send_buffer(self) -> Array:
        return np.empty(CHUNK_BYTES, np.uint8)

    @functools.cached_property
    def _receive_buffer(self) -> Array:
        """Apart from `_scratch`, which holds an eager payload while long messages are gathered."""
        return np.empty(CHUNK_BYTES, np.uint8)

    @functools.cached_property
    def _scratch(self) -> Array:
        return np.empty(CHUNK_BYTES, np.uint8)
