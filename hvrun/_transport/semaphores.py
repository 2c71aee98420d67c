"""POSIX semaphores inside shared memory. Unlike plain stores, they order memory on every CPU."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable

from hvrun._control.link import WAKE_SECONDS

SEMAPHORE_BYTES = 128  # room for any sem_t, on a cache line of its own

# Calls that never block keep the GIL, since getting it back can take milliseconds.
_quick, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None)
post = _quick.sem_post
_try_wait = _quick.sem_trywait
_timed_wait = _blocking.sem_timedwait
_Timespec = ctypes.c_long * 2


def create(semaphore: ctypes.c_void_p) -> None:
    if _quick.sem_init(semaphore, 1, 0):
        raise OSError("this system has no process-shared semaphores")


def wait(semaphore: ctypes.c_void_p, spins: int, check: Callable[[], None]) -> None:
    for _ in range(spins):
        if not _try_wait(semaphore):
            return
    while True:
        deadline = divmod(time.time_ns() + int(WAKE_SECONDS * 1e9), 10**9)
        if not _timed_wait(semaphore, _Timespec(*deadline)):
            return
        check()
