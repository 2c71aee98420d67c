"""The MPI transport, for ranks that mpirun has started.

It uses a private MPI communicator, so it can't interfere with the user's own MPI calls. All its
calls are non-blocking and polled, so that a wait can be given up.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from hvrun._control.client import mpi_world
from hvrun._transport.base import Rendezvous, poll
from hvrun._transport.network import Network
from hvrun._transport.reduce_ops import Array

_TAG_COUNT = 32767  # The MPI standard guarantees this many tags.
_SMALL_BYTES = 64 << 10
# A small transfer that takes long is waiting for a busy peer, so the wait soon starts to sleep.
# A large one spins for longer, because MPI moves data only while it is polled.
_SMALL_SPIN_SECONDS = 0.005
_LARGE_SPIN_SECONDS = 1.0


class Mpi(Network):
    name = "MPI"

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous)
        self._mpi, world = mpi_world.load(), mpi_world.communicator()
        group = world.group.Incl(list(rendezvous.ranks))
        tag = rendezvous.communicator_key % _TAG_COUNT
        try:
            self._comm = rendezvous.run_blocking(lambda: world.Create_group(group, tag))
        except BaseException:
            mpi_world.abandoned.append(group)  # The call may go on, so MPI must not be finalized.
            raise
        group.Free()
        mpi_world.unlink_segments()
        weakref.finalize(self, _free, self._comm).atexit = False

    def _sum(self, floats: Array) -> None:
        self._wait([self._comm.Iallreduce(self._mpi.IN_PLACE, floats)], floats)

    def _broadcast(self, chunk: Array, root: int) -> None:
        self._wait([self._comm.Ibcast(chunk, root)], chunk)

    def _alltoall(self, source: Array, target: Array, sent: list[int], received: list[int]) -> None:
        request = self._comm.Ialltoallv(self._buffer(source, sent), self._buffer(target, received))
        self._wait([request], source, target)

    def _transfer(self, arrays: dict[int, Array], sending: bool) -> None:
        start = self._comm.Isend if sending else self._comm.Irecv
        self._wait([start(array, peer) for peer, array in arrays.items()], *arrays.values())

    def _buffer(self, array: Array, counts: list[int]) -> list[Any]:
        """Return mpi4py's specification of a buffer with a count for each rank."""
        starts = [0, *itertools.accumulate(counts[:-1])]
        return [array, (counts, starts), self._mpi.BYTE]

    def _wait(self, requests: list[Any], *arrays: Array) -> None:
        small = sum(array.nbytes for array in arrays) <= _SMALL_BYTES
        try:
            spin_seconds = _SMALL_SPIN_SECONDS if small else _LARGE_SPIN_SECONDS
            poll(lambda: self._mpi.Request.Testall(requests), self._rendezvous, spin_seconds)
        except BaseException as error:
            # A collective can't be cancelled, so its arrays must stay alive for MPI to write to.
            mpi_world.abandoned.append((requests, arrays))
            if isinstance(error, self._mpi.Exception):
                self._rendezvous.raise_connection_error(error)
            raise


def _free(comm: Any) -> None:
    if not (mpi_world.abandoned or mpi_world.load().Is_finalized()):
        comm.Free()
