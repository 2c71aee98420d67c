"""What every transport offers, and the one that a rank on its own uses."""

from __future__ import annotations

import abc
import dataclasses
import os
import time
from collections.abc import Callable, Sequence

import numpy as np

from hvrun._control.link import WAKE_SECONDS, Link
from hvrun._transport.arithmetic import Array, Reduction

_LONGEST_SLEEP_SECONDS = 0.002

Courier = Callable[[bytes, Array, Array], list[bytes] | None]
"""An `exchange` that takes a source along. If all members' messages are equal, it reduces their
sources into the target and returns None."""


class Transport(abc.ABC):
    """Arrays are flat and contiguous, and all but those of the reductions hold bytes."""

    @abc.abstractmethod
    def exchange(self, message: bytes) -> list[bytes]:
        """Return every member's message. Lengths may differ, and are usually small."""

    @abc.abstractmethod
    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        """Give all members the same bits. There is one dtype, and a target may be its source."""

    @abc.abstractmethod
    def broadcast(self, buffers: list[Array], root: int) -> None: ...

    @abc.abstractmethod
    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        """`counts[i][j]` bytes go from member i to member j."""

    def reducescatter(
        self, source: Array, target: Array, lengths: Sequence[int], reduction: Reduction
    ) -> None:
        """Member i gets the next `lengths[i]` elements of the reduced sources."""
        if reduction.prescale != 1:
            source, unscaled = np.empty_like(source), source
            reduction.load(unscaled, source)
        parts = np.empty_like(source, shape=(len(lengths), len(target)))
        counts = [[length * source.itemsize for length in lengths]] * len(lengths)
        self.alltoall(source.view(np.uint8), parts.reshape(-1).view(np.uint8), counts)
        reduction.fold(list(parts), target)

    def courier(self, like: Array, reduction: Reduction, longest: int) -> Courier | None:
        """Return one for arrays like this and messages up to so long, if that saves time."""
        return None


@dataclasses.dataclass(frozen=True)
class Meeting:
    """How the members of one group find each other."""

    link: Link
    generation: int
    group: int
    ranks: tuple[int, ...]
    check: Callable[[], None]
    """Called now and then during any wait. It raises when the wait is hopeless."""
    scope: str = ""

    @property
    def index(self) -> int:
        return self.ranks.index(self.link.rank)

    def among(self, members: Sequence[int], scope: str) -> Meeting:
        ranks = tuple(self.ranks[member] for member in members)
        return dataclasses.replace(self, ranks=ranks, scope=scope)

    def post(self, key: str, value: bytes) -> None:
        self.link.post(self.generation, f"{self.group}/{self.scope}/{key}", value)

    def fetch(self, key: str) -> bytes:
        return self.link.fetch(self.generation, f"{self.group}/{self.scope}/{key}", self.check)


def poll(is_done: Callable[[], object], check: Callable[[], None], eager_seconds: float) -> None:
    """Wait for a library that can't be interrupted, sleeping for longer as the wait goes on."""
    began = checked = time.monotonic()
    while not is_done():
        now = time.monotonic()
        if now - began < eager_seconds:
            os.sched_yield()
        else:
            time.sleep(min((now - began) / 50, _LONGEST_SLEEP_SECONDS))
        if now - checked > WAKE_SECONDS:
            checked = now
            check()


class Solo(Transport):
    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    def allreduce(self, sources: list[Array], targets: list[Array], reduction: Reduction) -> None:
        for source, target in zip(sources, targets, strict=True):
            reduction.load(source, target)
            reduction.fold([target], target)

    def broadcast(self, buffers: list[Array], root: int) -> None:
        pass

    def allgather(self, source: Array, target: Array, counts: Sequence[int]) -> None:
        target[:] = source

    def alltoall(self, source: Array, target: Array, counts: Sequence[Sequence[int]]) -> None:
        target[:] = source
