"""The slots of listed or discovered hosts, less those that have failed."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from hvrun._launch import hosts, logs
from hvrun._launch.backends.base import Backend
from hvrun._launch.elastic.supply import Limits, Supply, Worker
from hvrun._launch.hosts import Host

_POLL_SECONDS = 1.0
_LONGEST_COOLDOWN = 3600


class _Ban(NamedTuple):
    host: str
    of_slots: int | None  # it bans one of so many, or with None the host
    until: float


class HostSupply(Supply):
    prompt = True

    def __init__(
        self,
        limits: Limits,
        listed: Sequence[Host],
        discover: Callable[[], list[Host]] | None,
        cooldown: Sequence[int] | None,
        make_backend: Callable[[Host], Backend],
    ) -> None:
        if cooldown and not (
            len(cooldown) == 2 and 1 <= cooldown[0] <= cooldown[1] <= _LONGEST_COOLDOWN
        ):
            raise ValueError(
                f"The cooldown range must be two numbers from 1 to {_LONGEST_COOLDOWN}, in order, "
                f"and is {list(cooldown)}."
            )
        if not discover:
            hosts.fill(listed, limits.first)  # which raises if there are too few
        super().__init__(limits)
        self.description = "on discovered hosts" if discover else "on the listed hosts"
        self._slots = hosts.merged(listed)
        self._discover = discover
        self._cooldown = cooldown
        self._make_backend = make_backend
        self._bans: list[_Ban] = []
        self._failures: Counter[str] = Counter()
        self._closed = threading.Event()
        self._poller: threading.Thread | None = None

    def offer(self, workers: Sequence[Worker]) -> list[Worker]:
        if self._discover and not self._poller:
            self._poller = threading.Thread(target=self._poll, name="hvrun-discovery", daemon=True)
            self._poller.start()
        room = self.limits.most - len(workers) + len(self.surplus(workers))
        offered: list[Worker] = []
        for name, usable in self._usable().items():
            taken = {worker.slot for worker in workers if worker.host == name}
            free = (slot for slot in itertools.count() if slot not in taken)
            count = int(max(0, min(usable - len(taken), room - len(offered))))
            for slot in itertools.islice(free, count):
                offered.append(Worker(self._make_backend(Host(name, 1)), name, slot))
        return offered

    def surplus(self, workers: Sequence[Worker]) -> Set[Worker]:
        left, extra = self._usable(), set()
        for worker in sorted(workers, key=lambda worker: (not worker.has_state, worker.slot)):
            left[worker.host] -= 1
            if left[worker.host] < 0:
                extra.add(worker)
        return extra

    def lose(self, worker: Worker, whole_host: bool) -> None:
        name, seconds = worker.host, math.inf
        if self._cooldown:
            shortest, longest = self._cooldown
            seconds = min(shortest * 2 ** self._failures[name], longest)
        self._failures[name] += 1
        of_slots = None if whole_host else self._slots[name]
        self._bans.append(_Ban(name, of_slots, time.monotonic() + seconds))

    def can_grow(self) -> bool:
        return bool(self._discover or self._cooldown)

    def close(self) -> None:
        self._closed.set()
        if self._poller:
            self._poller.join(_POLL_SECONDS)

    def _usable(self) -> Counter[str]:
        slots, now = self._slots, time.monotonic()
        # When a host's count changes, someone has looked at it, and its slots get another chance.
        self._bans = [
            ban for ban in self._bans if ban.until > now and ban.of_slots in (None, slots[ban.host])
        ]
        usable = slots.copy()
        for ban in self._bans:
            usable[ban.host] -= slots[ban.host] if ban.of_slots is None else 1
        return usable

    def _poll(self) -> None:
        assert self._discover
        complaint = ""
        while not self._closed.wait(_POLL_SECONDS):
            try:
                self._slots, complaint = hosts.merged(self._discover()), ""
            except ValueError as error:
                if complaint != str(error):
                    logs.warn(f"{(complaint := str(error))}\nThe job keeps the hosts that it has.")
