"""The process that starts a host's ranks, relays their output, and ends them with the job.

It runs no user code and only the standard library, so it answers whatever the ranks are doing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import queue
import signal
import socket
import sys
import tempfile
import threading
import time

from hvrun._control import host
from hvrun._launch import entry, processes
from hvrun._launch.protocol import AgentHello, Halted, Heartbeat, Output, Start, Ticket

TICKET_DESCRIPTOR = 3
MODULES_VARIABLE = "_HVRUN_MODULES"
_WAKE = signal.SIGCHLD
_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_HEARTBEAT_SECONDS = 1.0
_STOPPED_SECONDS = 3.0


def main() -> None:
    # Blocked in every thread, these signals arrive only where _watch asks for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, {_WAKE, *_ENDING})
    signal.signal(_WAKE, signal.SIG_DFL)  # if it was inherited as ignored, exits would be lost
    processes.adopt_orphans()
    with contextlib.ExitStack() as cleanup:
        _Agent(Ticket.decode(sys.stdin.buffer.readline()), cleanup).run()


class _Agent:
    def __init__(self, ticket: Ticket, cleanup: contextlib.ExitStack) -> None:
        self._parent = os.getppid()
        self._ticket = ticket
        self._cleanup = cleanup
        self._channel = ticket.connect()
        self._orders: queue.SimpleQueue[Start | None] = queue.SimpleQueue()
        self._ranks: dict[int, int] = {}  # by pid
        self._stopped: dict[int, tuple[int, float]] = {}  # pid: wait status, and since when
        self._relays: list[threading.Thread] = []

    def run(self) -> None:
        hostname, port = socket.gethostname(), self._reserve_port()
        self._send(AgentHello(self._ticket.index, host.identity(), hostname, host.cores(), port))
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._watch()
        finally:
            processes.end_descendants()
        for relay in self._relays:
            relay.join(timeout=5)

    def _reserve_port(self) -> tuple[str, int]:
        # Bound and not listening: the kernel gives the port to nobody else, yet torch can bind it.
        address = self._channel.local_host
        holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._cleanup.enter_context(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        return address, holder.getsockname()[1]

    def _listen(self) -> None:
        with contextlib.suppress(EOFError):
            while isinstance(order := self._channel.receive(), Start):
                self._order(order)
        self._order(None)

    def _order(self, order: Start | None) -> None:
        self._orders.put(order)
        os.kill(os.getpid(), _WAKE)

    def _watch(self) -> None:
        last_heartbeat = time.monotonic()
        # A fork of the driver can keep its end of the channel open, hence the look at the parent.
        while os.getppid() == self._parent:
            woken = signal.sigtimedwait({_WAKE, *_ENDING}, 0.2)
            if woken and woken.si_signo in _ENDING:
                return
            while not self._orders.empty():
                if (order := self._orders.get()) is None:
                    return
                self._start(order)
            self._report_halts()
            if time.monotonic() - last_heartbeat > _HEARTBEAT_SECONDS:
                last_heartbeat = time.monotonic()
                self._send(Heartbeat())

    def _start(self, order: Start) -> None:
        environment = {**order.defaults, **os.environ}
        if order.modules:
            import zipfile  # slow to import, and most jobs do without

            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvrun-"))
            zipfile.ZipFile(io.BytesIO(order.modules)).extractall(folder)
            environment[MODULES_VARIABLE] = folder
        for rank, variables in order.variables.items():
            self._ranks[self._spawn(rank, environment | variables)] = rank

    def _spawn(self, rank: int, environment: dict[str, str]) -> int:
        (stdout, out), (stderr, err), (ticket, lifeline) = os.pipe(), os.pipe(), os.pipe()
        # The lifeline stays open: if this agent is killed, its closing kills the rank.
        os.write(lifeline, dataclasses.replace(self._ticket, index=rank).encode())
        pid = os.posix_spawn(
            sys.executable,
            entry.command("rank"),
            environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, out, 1),
                (os.POSIX_SPAWN_DUP2, err, 2),
                (os.POSIX_SPAWN_DUP2, ticket, TICKET_DESCRIPTOR),
            ],
            setsid=True,
            setsigmask=(),
            setsigdef=_ENDING,
        )
        for descriptor in (out, err, ticket):
            os.close(descriptor)
        for stream, pipe in (("stdout", stdout), ("stderr", stderr)):
            relay = threading.Thread(target=self._relay, args=(rank, stream, pipe), daemon=True)
            relay.start()
            self._relays.append(relay)
        return pid

    def _relay(self, rank: int, stream: str, pipe: int) -> None:
        while data := os.read(pipe, 1 << 16):
            self._send(Output(rank, stream, data))

    def _report_halts(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (event := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = event
                self._stopped.pop(pid, None)
                if pid not in self._ranks or os.WIFCONTINUED(status):
                    continue
                if os.WIFSTOPPED(status):
                    self._stopped[pid] = status, time.monotonic()
                else:
                    self._send(Halted(self._ranks.pop(pid), pid, status))
        for pid, (status, since) in list(self._stopped.items()):
            if time.monotonic() - since > _STOPPED_SECONDS:
                del self._stopped[pid]
                self._send(Halted(self._ranks[pid], pid, status))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # _listen notices that the driver has gone
            self._channel.send(message)
