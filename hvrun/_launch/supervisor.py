"""See a job through, on the caller's thread, from starting its agents to its result or error."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from typing import Any

from hvrun._control.hub import Hub
from hvrun._control.messages import Log
from hvrun._errors import RankError
from hvrun._launch import logs, payload
from hvrun._launch.failures import Blame, Failure, root_cause
from hvrun._launch.job import Backend, Job
from hvrun._launch.plan import Plan
from hvrun._launch.protocol import (
    AgentHello,
    Dismiss,
    Halted,
    Output,
    Raised,
    Returned,
    Stop,
    Ticket,
)
from hvrun._launch.switchboard import Disconnected, Peer, Switchboard

_TICK_SECONDS = 0.05
_GRACE_SECONDS = 3.0  # for ranks to exit by themselves, once all have returned
_STOP_SECONDS = 12.0
_SILENCE_SECONDS = 60.0
# How long to listen for a deeper cause after a failure of each kind.
_SETTLE_SECONDS = {Blame.DIED: 0.0, Blame.RAISED: 0.2, Blame.LOST_PEER: 1.0}


def run(job: Job, backend: Backend) -> Any:
    """Return rank 0's value, or raise RankError. Either way, nothing of the job is left running."""
    with contextlib.ExitStack() as cleanup:
        deliver = functools.partial(backend.deliver, cleanup=cleanup)
        parts = payload.pack_parts(job.payload, sum(backend.slots), deliver)
        return _Supervisor(job, parts, backend).run()


class _Supervisor:
    _plan: Plan  # made when the last agent reports, before any rank exists

    def __init__(self, job: Job, parts: list[payload.Payload], backend: Backend) -> None:
        self._job = job
        self._parts = parts
        self._backend = backend
        self._size = sum(backend.slots)
        self._logs = logs.Logs(job.log_dir, job.line_prefix)
        self._board = Switchboard(backend.listen_host, lambda rank: self._plan.call(rank))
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

    def run(self) -> Any:
        with contextlib.ExitStack() as cleanup:  # each step runs even if another is interrupted
            for step in (self._logs.close, self._backend.stop, self._board.close, self._stop):
                cleanup.callback(step)
            self._announce()
            address = (self._backend.driver_host, self._board.port)
            self._backend.start(Ticket(address, self._board.secret))
            while time.monotonic() < self._deadline and len(self._exited) < self._size:
                if event := self._board.receive(_TICK_SECONDS):
                    self._handle(*event)
                self._tick()
        if self._failures:
            raise self._error(root_cause(self._failures))
        try:
            return self._unpack(0, self._results[0])
        except Exception as error:
            message = f"rank 0 returned a value that the driver can't unpickle: {error!r}"
            raise RankError(message, 0) from error

    def _announce(self) -> None:
        call = self._job.payload
        ranks = f"{self._size} rank{'s' * (self._size > 1)}"
        timeline = self._job.settings.timeline
        lines = [
            f"Running {call.name} as {ranks} {self._backend.description}.",
            f"Global names pickled with it: {', '.join(call.global_names) or 'none'}. "
            f"The pickle's size is {payload.format_bytes(len(call.pickle))}.",
            f"Timeline: {timeline}" if timeline else "For a timeline, set HOROVOD_TIMELINE=<file>.",
            f"Logs: {self._logs.folder}",
        ]
        if call.per_rank:
            largest = payload.format_bytes(max(len(part.pickle) for part in self._parts))
            lines.insert(2, f"Each rank is also sent its own shards, of at most {largest}.")
        logs.show("\n".join(f"hvrun: {line}" for line in lines))

    def _handle(self, peer: Peer, message: object) -> None:
        if self._show(message):
            return
        if peer.role == "agent":
            self._handle_agent(peer.number, message)
            return
        match message:
            case Returned(pickle):
                self._results[peer.number] = pickle
                self._board.send(peer, Dismiss())
                if len(self._results) == self._size:
                    self._end_within(_GRACE_SECONDS)
            case Raised():
                self._fail(Failure.of_exception(peer.number, message))
            case Disconnected():  # if it has died, its agent is about to say how
                self._fail(Failure(peer.number, Blame.LOST_PEER, "lost its link to the driver."))
            case _:
                self._hub.handle(peer.number, message)

    def _handle_agent(self, index: int, message: object) -> None:
        self._silence[index] = 0.0
        match message:
            case AgentHello():
                self._hellos[index] = message
                if self._started:
                    self._start_ranks()
            case Halted(rank):
                self._exited.add(rank)
                self._fail(Failure.of_halt(message, time.monotonic() - self._began))
            case Disconnected():
                self._lose_agent(index, "was lost: its agent, Spark task or host has gone.")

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
        self._plan = Plan(self._job, self._parts, self._backend, agents, self._logs.folder.name)
        self._began = time.monotonic()
        for rank in range(self._size):
            self._logs.write(rank, "stdout", b"")
        for agent in agents:
            self._board.send(Peer("agent", agent.index), self._plan.start(agent))

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._last_tick < _TICK_SECONDS:
            return
        # Time that the driver spent suspended or blocked says nothing about the agents.
        elapsed, self._last_tick = min(now - self._last_tick, 1.0), now
        for index in list(self._silence):
            self._silence[index] += elapsed
            if self._silence[index] > _SILENCE_SECONDS:
                self._lose_agent(
                    index, f"was lost: its host was silent for {_SILENCE_SECONDS:g} s."
                )
        self._hub.tick()
        self._logs.tick()
        if self._deadline == math.inf:
            self._backend.check(None if self._started else now - self._began)

    def _lose_agent(self, index: int, what: str) -> None:
        del self._silence[index]
        if not self._started:
            raise RankError(f"Before it began, a rank on {self._hellos[index].hostname} {what}")
        for rank in self._plan.ranks_of(index):
            self._exited.add(rank)
            self._fail(Failure(rank, Blame.DIED, what))

    def _fail(self, failure: Failure) -> None:
        if failure.rank not in self._results:  # whatever happens later, its work is done
            self._failures.append(failure)
            self._end_within(_SETTLE_SECONDS[failure.blame])

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _stop(self) -> None:
        """Have the agents end every process, and take in the last of the output."""
        waiting = set(self._silence)
        for index in waiting:
            self._board.send(Peer("agent", index), Stop())
        deadline = time.monotonic() + _STOP_SECONDS
        while waiting and time.monotonic() < deadline:
            if event := self._board.receive(_TICK_SECONDS):
                peer, message = event
                self._show(message)
                if peer.role == "agent" and isinstance(message, Disconnected):
                    waiting.discard(peer.number)

    def _error(self, failure: Failure) -> RankError:
        error = failure.error(self._plan.agents[failure.rank].hostname, self._logs)
        if failure.exception:
            # The driver may lack the exception's module. The message has the traceback anyway.
            with contextlib.suppress(Exception):
                error.__cause__ = self._unpack(failure.rank, failure.exception)
        return error

    def _unpack(self, rank: int, data: bytes) -> Any:
        definitions = self._parts[rank].definitions + self._job.payload.definitions
        return payload.unpack_result(data, definitions)
