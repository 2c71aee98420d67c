"""The Gloo transport, for ranks that share no memory.

It uses a private ProcessGroupGloo, so it leaves the user's default process group alone.
"""

from __future__ import annotations

import contextlib
import marshal
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hvrun._control.client.control_client import WAKE_SECONDS
from hvrun._internals import torch as torch_internals
from hvrun._transport.base import LIBRARY_TIMEOUT, EagerExchange, Rendezvous
from hvrun._transport.network import HEADER_BYTES, Network, make_header
from hvrun._transport.reduce_ops import Array, Kernel, scale

_CHECK_INTERVAL = timedelta(seconds=WAKE_SECONDS)
_AT_ONCE = timedelta(milliseconds=1)
_ABORT_TIMEOUT = timedelta(seconds=2)
_EAGER_BYTES = 1 << 20  # The limit on the inline payloads to all peers together.
_TRANSFER_TAG, _ABORT_TAG = 1, 0


class _Store(dist.Store):
    """A torch.distributed store that keeps Gloo's addresses in hvrun's rendezvous.

    All of Gloo's ranks set their keys in the same order, and then read each other's. So `set` is
    an allgather, which saves the driver a request from every rank for every key.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        pairs = self._rendezvous.allgather(f"gloo/{len(self._values)}", marshal.dumps((key, value)))
        self._values.update(map(marshal.loads, pairs))

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        """Return at once, since `set` has waited."""


class Gloo(Network):
    name = "Gloo"

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous)
        self._store = _Store(rendezvous)
        group_class: Any = dist.ProcessGroupGloo
        options = torch_internals.gloo_options(rendezvous.client.interface.address, LIBRARY_TIMEOUT)
        self._group = rendezvous.run_blocking(
            lambda: group_class(self._store, self._rank, self._size, options)
        )
        self._max_payload = _EAGER_BYTES // (self._size - 1) // HEADER_BYTES * HEADER_BYTES
        self._received = np.empty((self._size - 1, HEADER_BYTES + self._max_payload), np.uint8)

    def close(self) -> None:
        self._group = None

    def eager_exchange(
        self, like: Array, combine: Kernel, prescale: float, max_message_bytes: int
    ) -> EagerExchange | None:
        if like.nbytes > self._max_payload or not self._is_direct:
            return None
        shape, dtype, end = like.shape, like.dtype, HEADER_BYTES + like.nbytes

        def payload(row: Array) -> Array:
            return np.ndarray(shape, dtype, row, HEADER_BYTES)

        def exchange(message: bytes, source: Array, target: Array) -> list[bytes] | None:
            own = self._scratch[:end]
            own[:HEADER_BYTES] = make_header(message)
            scale(source, prescale, payload(own))
            rows = self._gather_headers(own)
            messages = self._read_messages(rows, message)
            if messages.count(message) < self._size:
                return messages
            combine([payload(row) for row in rows], target)
            return None

        return exchange

    def _gather_headers(self, own: Array) -> Sequence[Array]:
        # Gloo takes a receive count as an upper limit. Every rank makes room for the largest
        # payload, so it need not know beforehand whether a peer's header is followed by one.
        is_peer = [rank != self._rank for rank in range(self._size)]
        sent = [len(own) * peer for peer in is_peer]
        room = [self._received.shape[1] * peer for peer in is_peer]
        copies = own if self._size == 2 else np.tile(own, self._size - 1)
        self._alltoall(copies, self._received.reshape(-1), sent, room)
        return [*self._received[: self._rank], own, *self._received[self._rank :]]

    def _sum(self, floats: Array) -> None:
        self._run("allreduce", [torch.from_numpy(floats)])

    def _broadcast(self, chunk: Array, root: int) -> None:
        self._run("broadcast", torch.from_numpy(chunk), root)

    def _alltoall(self, source: Array, target: Array, sent: list[int], received: list[int]) -> None:
        tensors = [torch.from_numpy(a) if len(a) else torch.ByteTensor() for a in (target, source)]
        self._run("alltoall_base", *tensors, received, sent)

    def _transfer(self, arrays: dict[int, Array], sending: bool) -> None:
        method = "send" if sending else "recv"
        works = []
        try:
            for peer, array in arrays.items():
                tensors = [torch.from_numpy(array)]
                works.append(getattr(self._group, method)(tensors, peer, _TRANSFER_TAG))
            while works:
                works.pop().wait()
        finally:
            works.clear()  # They hold the connections, and a traceback would keep them alive.

    def _run_transfers(self, transfers: Callable[[], bytes]) -> bytes:
        # A send or a receive can't be polled: a wait that times out closes all connections.
        ended = threading.Event()

        def run() -> bytes:
            try:
                return transfers()
            finally:
                ended.set()

        try:
            result: bytes = self._rendezvous.run_blocking(run)
        except BaseException:
            self._abort(None)
            ended.wait(_ABORT_TIMEOUT.total_seconds())
            raise
        return result

    def _run(self, method: str, *args: Any) -> None:
        """Start a collective of the group, and wait for it."""
        work = None
        try:
            work = getattr(self._group, method)(*args)
            self._rendezvous.begin_wait()
            # An error means either that the interval has passed, or that the work has failed.
            while _error_of(work, _CHECK_INTERVAL) and not work.is_completed():
                self._check()
        except BaseException:
            self._abort(work)
            raise
        else:
            error = _error_of(work)
        finally:
            del work  # It holds the connections, and a traceback would keep it alive.
        if error:
            self._check()
            self._rendezvous.raise_connection_error(error)

    def _abort(self, work: Any) -> None:
        """Make unfinished work fail, since the group can't be destroyed until it has ended.

        Gloo has no call for that. But when a receive times out, it closes all its connections.
        """
        for peer in set(range(self._size)) - {self._rank}:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.ByteTensor(1)], peer, _ABORT_TAG).wait(_AT_ONCE)
        if work and _error_of(work, _ABORT_TIMEOUT) and not work.is_completed():
            torch_internals.never_destroy(self._group)


def _error_of(work: Any, *timeout: timedelta) -> str:
    """Wait for work, and return Gloo's error, if any."""
    try:
        work.wait(*timeout)
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # A signal handler has raised it.
            raise
        return str(error)
    return ""
