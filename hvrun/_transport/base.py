"""The interface of a transport, and the rendezvous through which its ranks find each other."""

from __future__ import annotations

import abc
import dataclasses
import functools
import marshal
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np

from hvrun._common.errors import PeerError
from hvrun._control.client.control_client import WAKE_SECONDS, ControlClient
from hvrun._control.messages import WarnOnce
from hvrun._transport.chunks import cut
from hvrun._transport.reduce_ops import Array, Kernel, Reduction

LENGTH = struct.Struct("Q")
"""The prefix that gives a message's length."""
LIBRARY_TIMEOUT = timedelta(days=20)
"""The timeout for Gloo and NCCL. The stall inspector judges stalls, so they must never time out."""
_LONGEST_SLEEP_SECONDS = 0.002
_DIAGNOSIS_SECONDS = 2.0

EagerExchange = Callable[[bytes, Array, Array], list[bytes] | None]
"""`exchange(message, source, target)`, which sends the source inline, as MPI's eager protocol does.

If all ranks' messages are equal, it combines their sources into the target and returns None.
Otherwise it leaves the target alone and returns the messages. On the other ranks it may pair up
with a plain `Transport.exchange`, which ignores the inline payload.
"""


def bundle(messages: list[bytes]) -> bytes:
    """Encode several ranks' messages as one. If all are equal, it holds only the first."""
    is_uniform = messages.count(messages[0]) == len(messages)
    return marshal.dumps(messages[:1] if is_uniform else messages, 2)  # 2 records no identities.


def unbundle(bundled: bytes, count: int) -> list[bytes]:
    messages: list[bytes] = marshal.loads(bundled)
    return messages * (count // len(messages))


class Transport(abc.ABC):
    """The collectives of one communicator, on arrays that are flat and contiguous.

    The reductions take typed arrays. The other methods take arrays of bytes, and count in bytes.
    One thread at a time uses a transport.
    """

    name: str

    def describe(self, on_gpu: bool) -> str:
        """Tell a user what carries CPU tensors, or with `on_gpu` what carries GPU tensors."""
        return self.name

    def unfinished_since(self) -> float | None:
        """Return when the oldest call was made that has returned before its GPU work was done."""
        return None

    def drain(self) -> None:  # noqa: B027
        """Wait for such work, before an orderly `close`."""

    def close(self) -> None:  # noqa: B027
        """End any threads and connections now, as a traceback may keep this object alive."""

    @abc.abstractmethod
    def exchange(self, message: bytes) -> list[bytes]:
        """Allgather the messages of a negotiation round, which may differ in length."""

    def eager_exchange(
        self, like: Array, combine: Kernel, prescale: float, max_message_bytes: int
    ) -> EagerExchange | None:
        """Prepare an exchange that also combines arrays of this shape and dtype, once prescaled.

        That saves a round trip. Return None if the array is too large for it to pay, or if the
        transport can't do it.
        """
        return None

    @abc.abstractmethod
    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        """Reduce each source into its target, with the same bits as the result on every rank.

        All arrays have one dtype, and a target may be its own source.
        """

    @abc.abstractmethod
    def broadcast(self, buffers: list[Array], root: int) -> None:
        """Overwrite the buffers with the root's."""

    @abc.abstractmethod
    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None:
        """Concatenate the sources into the target. Rank i's source has `counts[i]` bytes."""

    @abc.abstractmethod
    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        """Send `counts[i][j]` bytes from rank i to rank j."""

    def reducescatter(
        self, source: Array, target: Array, lengths: Sequence[int], reduction: Reduction
    ) -> None:
        """Reduce the sources, and give rank i the next `lengths[i]` elements of the result."""
        if reduction.prescale != 1:
            source, unscaled = np.empty_like(source), source
            reduction.apply_prescale(unscaled, source)
        parts = np.empty_like(source, shape=(len(lengths), len(target)))
        counts = [[length * source.itemsize for length in lengths]] * len(lengths)
        self.alltoall(source.view(np.uint8), parts.reshape(-1).view(np.uint8), counts)
        reduction.reduce(list(parts), target)

    def _exchange_long(self, message: bytes, lengths: Sequence[int]) -> list[bytes]:
        """Send all messages again, because one of them did not fit into the first attempt."""
        gathered = np.empty(sum(lengths), np.uint8)
        self.allgather(np.frombuffer(message, np.uint8), gathered, lengths)
        return [part.tobytes() for part in cut(gathered, lengths)]


class SingleRank(Transport):
    """The transport of a communicator that has one rank. It only scales and copies."""

    name = "no transport, as there is one rank"

    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        for source, target in zip(sources, targets, strict=True):
            reduction.apply_prescale(source, target)
            reduction.reduce([target], target)

    def broadcast(self, buffers: list[Array], root: int) -> None:
        pass

    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None:
        target[:] = source

    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        target[:] = source


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    """A communicator's own part of the coordinator's key-value store.

    While they connect a transport, the ranks publish their addresses here.
    """

    client: ControlClient
    generation: int
    """Which `init` of the job this is, so that no rank reads the keys of an earlier one."""
    communicator_key: int
    ranks: tuple[int, ...]
    """The global rank of each group rank."""
    begin_wait: Callable[[], None]
    """Called as a wait for a peer begins, so that a long transfer is not taken for a stall."""
    check: Callable[[], None]
    """Raises once a wait is hopeless. Every wait in a transport must call it now and then."""
    fail: Callable[[BaseException], None]
    """Fails the communicator for good, after an error that no call to the transport can raise."""
    scope: str = ""

    @property
    def group_rank(self) -> int:
        return self.ranks.index(self.client.rank)

    def subgroup(self, group_ranks: Sequence[int], scope: str) -> Rendezvous:
        """Return a rendezvous for some of the ranks, with keys of its own."""
        ranks = tuple(self.ranks[group_rank] for group_rank in group_ranks)
        return dataclasses.replace(self, ranks=ranks, scope=scope)

    def post(self, key: str, value: bytes) -> None:
        self.client.post(self.generation, self._full_key(key), value)

    def fetch(self, key: str) -> bytes:
        """Wait until some rank has posted the key, and return its value."""
        self.begin_wait()
        return self.client.fetch(self.generation, self._full_key(key), self.check)

    def allgather(self, key: str, value: bytes) -> list[bytes]:
        """Return every rank's value. The first rank collects them, so the traffic stays linear."""
        self.post(f"{key}/{self.group_rank}", value)
        if self.group_rank == 0:
            values = [self.fetch(f"{key}/{rank}") for rank in range(len(self.ranks))]
            self.post(key, bundle(values))
        return unbundle(self.fetch(key), len(self.ranks))

    def run_blocking(self, call: Callable[[], Any]) -> Any:
        """Call a library on another thread, since it blocks for good if a peer dies or hangs."""
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="hvrun-blocking-call", daemon=True).start()
        self.begin_wait()
        while not wait([outcome], WAKE_SECONDS).done:
            self.check()
        if isinstance(error := outcome.exception(), RuntimeError):
            self.check()
            self.raise_connection_error(error)
        return outcome.result()

    def raise_connection_error(self, error: object) -> NoReturn:
        # The library knows only that a connection broke. The coordinator can usually name the
        # cause, so give `check` some time to raise that better error.
        for _ in range(int(_DIAGNOSIS_SECONDS / WAKE_SECONDS)):
            time.sleep(WAKE_SECONDS)
            self.check()
        raise PeerError(f"The connection to another rank broke: {error}") from None

    def _full_key(self, key: str) -> str:
        return f"{self.communicator_key}/{self.scope}/{key}"


@functools.cache
def warn_of_host_memory(client: ControlClient | None, reason_and_cure: str) -> None:
    """Show the user one notice for each reason, however many calls and ranks have it."""
    if client:
        notice = "GPU tensors go through host memory, which is much slower than NCCL, because"
        client.send(WarnOnce(f"{notice} {reason_and_cure}"))


def poll(is_done: Callable[[], object], rendezvous: Rendezvous, spin_seconds: float) -> None:
    """Wait for MPI or NCCL by polling, because their own blocking calls can't be interrupted.

    After `spin_seconds` it sleeps between polls, for longer as the wait goes on.
    """
    began = checked = time.monotonic()
    rendezvous.begin_wait()
    while not is_done():
        now = time.monotonic()
        if now - began < spin_seconds:
            os.sched_yield()
        else:
            time.sleep(min((now - began) / 50, _LONGEST_SLEEP_SECONDS))
        if now - checked > WAKE_SECONDS:
            checked = now
            rendezvous.check()
