"""See a job through, on the caller's thread, from starting its agents to its result or error."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
import time
from typing import Any

from hvrun._control.hub import Hub
from hvrun._control.messages import Log, RankHello
from hvrun._control.switchboard import Disconnected, Peer, Switchboard
from hvrun._control.ticket import Ticket
from hvrun._errors import RankError
from hvrun._launch import banner, logs, payload
from hvrun._launch.backends.base import Backend
from hvrun._launch.failures import Blame, Failure, root_cause
from hvrun._launch.job import Command, Job
from hvrun._launch.plan import Plan
from hvrun._launch.protocol import (
    AgentHello,
    Dismiss,
    Finished,
    Halted,
    Output,
    Raised,
    Returned,
    Stop,
    Unreachable,
    Unstartable,
)

_TICK_SECONDS = 0.05
_GRACE_SECONDS = 3.0  # for ranks to exit by themselves, once all have returned
_STOP_SECONDS = 12.0
# How long to listen for a deeper cause after a failure of each kind.
_SETTLE_SECONDS = {Blame.DIED: 0.0, Blame.RAISED: 0.2, Blame.LOST_PEER: 1.0}
_EXIT_SECONDS = 3.0  # that a program may take from leaving its peers to exiting
_SILENT_SECONDS = 2.5  # without a heartbeat, after which an agent is not waited for at the end


def run(job: Job, backend: Backend) -> list[Any]:
    """Return the wanted results by rank, or raise RankError. Nothing of the job is left running."""
    with contextlib.ExitStack() as cleanup:
        parts = []
        if not isinstance(job.work, Command):
            deliver = functools.partial(backend.deliver, cleanup=cleanup)
            parts = payload.pack_parts(job.work, sum(backend.slots), deliver)
        return _Supervisor(job, parts, backend, cleanup).run()


class _Supervisor:
    _plan: Plan  # made when the last agent reports, before any rank exists

    def __init__(
        self,
        job: Job,
        parts: list[payload.Payload],
        backend: Backend,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._job = job
        self._runs_command = isinstance(job.work, Command)
        self._parts = parts
        self._backend = backend
        self._cleanup = cleanup
        self._size = sum(backend.slots)
        self._log_dir = job.log_dir or job.settings.log_dir
        self._logs = logs.Logs(self._log_dir, job.display, self._size)
        self._board = Switchboard(backend.listen_host, lambda rank: self._plan.greet(rank))
        self._hub = Hub(
            self._size,
            job.settings,
            lambda rank, message: self._board.send(Peer("rank", rank), message),
            logs.warn,
        )
        self._began = self._last_tick = time.monotonic()
        self._deadline = math.inf
        self._hellos: dict[int, AgentHello] = {}
        self._silence: dict[int, float] = {}  # seconds, of each agent that is connected
        self._results: dict[int, bytes] = {}
        self._exited: set[int] = set()
        self._failures: list[Failure] = []

    def run(self) -> list[Any]:
        with contextlib.ExitStack() as cleanup:  # each step runs even if another is interrupted
            for step in (self._close_logs, self._backend.stop, self._board.close, self._stop):
                cleanup.callback(step)
            if self._job.display.announce:
                banner.show(self._job, self._parts, self._backend, self._logs.folder)
            self._backend.start(Ticket(self._backend.hosts, self._board.port, self._board.secret))
            while time.monotonic() < self._deadline and len(self._exited) < self._size:
                if event := self._board.receive(_TICK_SECONDS):
                    self._handle(*event)
                self._tick()
        if self._failures:
            raise self._error(root_cause(self._failures))
        return [self._result(rank) for rank, data in sorted(self._results.items()) if data]

    def _handle(self, peer: Peer, message: object) -> None:
        if peer.role == "agent" and peer.number in self._silence:
            self._silence[peer.number] = 0.0
        if self._show(message):
            return
        if peer.role == "agent":
            self._handle_agent(peer.number, message)
            return
        match message:
            case RankHello():
                self._hub.greet(peer.number)
            case Returned(pickle):
                self._results[peer.number] = pickle
                self._board.send(peer, Dismiss())
                if len(self._results) == self._size:
                    self._end_within(_GRACE_SECONDS)
            case Raised():
                self._fail(Failure.of_exception(peer.number, message))
            case Disconnected() if not self._runs_command:  # if it has died, its agent says how
                self._fail(Failure(peer.number, Blame.LOST_PEER, "lost its link to the driver."))
            case _:
                self._hub.handle(peer.number, message)

    def _handle_agent(self, index: int, message: object) -> None:
        match message:
            case AgentHello():
                self._hellos[index], self._silence[index] = self._backend.amend(message), 0.0
                if self._started:
                    self._start_ranks()
            case Halted():
                self._halt(message)
            case Unstartable(rank, reason):
                self._fail(Failure(rank, Blame.DIED, f"could not be started: {reason}."))
            case Unreachable(neighbour, address, reason):
                what = f"can't reach the host {neighbour} at {address}: {reason}."
                self._fail(Failure(self._plan.ranks_of(index)[0], Blame.LOST_PEER, what))
            case Disconnected() if index in self._silence:
                self._lose_agent(index, "was lost: its agent, Spark task or host has gone.")

    def _halt(self, halted: Halted) -> None:
        rank = halted.rank
        self._exited.add(rank)
        seconds = time.monotonic() - self._began
        if not self._runs_command:
            self._fail(Failure.of_halt(halted, seconds))
        elif halted.status:
            told_to = rank in self._hub.aborted
            self._fail(Failure.of_command(halted, seconds, told_to), _EXIT_SECONDS * told_to)
        else:
            self._results[rank] = b""
            self._hub.finish(rank)

    def _show(self, message: object) -> bool:
        match message:
            case Output(rank, stream, data):
                self._logs.write(rank, stream, data)
            case Log(text):
                logs.show(text)
            case _:
                return False
        return True

    @property
    def _started(self) -> bool:
        return len(self._hellos) == len(self._backend.slots)

    def _start_ranks(self) -> None:
        agents = [self._hellos[index] for index in sorted(self._hellos)]
        name = self._logs.folder.name
        self._plan = Plan(self._job, self._parts, self._backend, agents, name, self._cleanup)
        self._began = time.monotonic()
        for rank in range(self._size):
            self._logs.write(rank, "stdout", b"")
        for agent in agents:
            self._board.send(Peer("agent", agent.index), self._plan.start(agent))

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._last_tick < _TICK_SECONDS:
            return
        # Time that the driver spent suspended, blocked or behind says nothing about the agents.
        elapsed, self._last_tick = min(now - self._last_tick, 1.0), now
        patience = self._job.settings.host_timeout
        for index in [] if self._board.is_behind() else list(self._silence):
            self._silence[index] += elapsed
            if self._silence[index] > patience:
                self._lose_agent(index, f"was lost: its host was silent for {patience:g} s.")
        self._hub.tick()
        self._logs.tick()
        if self._deadline == math.inf:
            self._check_backend()

    def _check_backend(self) -> None:
        absent = set(range(len(self._backend.slots))) - self._hellos.keys()
        self._backend.check(absent, time.monotonic() - self._began)

    def _lose_agent(self, index: int, what: str) -> None:
        del self._silence[index]
        if not self._started:
            self._check_backend()  # which may have ended this agent, for another host's fault
            hostname = self._hellos[index].station.hostname
            raise RankError(f"Before it began, a rank on {hostname} {what}")
        for rank in self._plan.ranks_of(index):
            self._exited.add(rank)
            self._fail(Failure(rank, Blame.DIED, f"{what}\n{self._backend.output(index)}".strip()))

    def _fail(self, failure: Failure, settle: float | None = None) -> None:
        if failure.rank not in self._results:  # whatever happens later, its work is done
            self._failures.append(failure)
            self._end_within(_SETTLE_SECONDS[failure.blame] if settle is None else settle)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _stop(self) -> None:
        """Have the agents end every process, and take in the last of the output."""
        for index in self._silence:
            self._board.send(Peer("agent", index), Stop())
        waiting = {index for index, seconds in self._silence.items() if seconds < _SILENT_SECONDS}
        deadline = time.monotonic() + _STOP_SECONDS
        while waiting and time.monotonic() < deadline:
            if event := self._board.receive(_TICK_SECONDS):
                peer, message = event
                self._show(message)
                if peer.role == "agent" and isinstance(message, Finished | Disconnected):
                    waiting.discard(peer.number)

    def _close_logs(self) -> None:
        self._logs.close()
        if not (self._failures or self._log_dir or self._job.display.announce):
            shutil.rmtree(self._logs.folder, ignore_errors=True)  # nobody has been told of it

    def _error(self, failure: Failure) -> RankError:
        error = failure.error(self._plan.hosts[failure.rank], self._logs)
        if failure.exception:
            # The driver may lack the exception's module. The message has the traceback anyway.
            with contextlib.suppress(Exception):
                error.__cause__ = self._unpack(failure.rank, failure.exception)
        return error

    def _result(self, rank: int) -> Any:
        try:
            return self._unpack(rank, self._results[rank])
        except Exception as error:
            message = f"rank {rank} returned a value that the driver can't unpickle: {error!r}"
            raise RankError(message, rank) from error

    def _unpack(self, rank: int, data: bytes) -> Any:
        assert isinstance(self._job.work, payload.Payload)
        definitions = self._parts[rank].definitions + self._job.work.definitions
        return payload.unpack_result(data, definitions)
