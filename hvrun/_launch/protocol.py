"""What the supervisor, the agents and the ranks say to each other to get a job run."""

from __future__ import annotations

import json
from dataclasses import dataclass

from hvrun._control.channel import Address, Channel, connect


@dataclass(frozen=True)
class Ticket:
    """How a new process reaches the driver. It travels through a pipe, as it holds the secret."""

    address: Address
    secret: bytes
    index: int = 0  # of the agent, or of the rank

    def __repr__(self) -> str:
        return f"Ticket({self.address}, {self.index})"

    def encode(self) -> bytes:
        return json.dumps([*self.address, self.secret.hex(), self.index]).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Ticket:
        host, port, secret, index = json.loads(line)
        return cls((host, port), bytes.fromhex(secret), index)

    def connect(self) -> Channel:
        return connect(self.address, self.secret)


@dataclass(frozen=True)
class AgentHello:
    index: int
    host: str
    hostname: str
    cores: int
    meeting_point: Address  # a port that the agent keeps free, for torch.distributed


@dataclass(frozen=True)
class Start:
    """Supervisor to agent."""

    variables: dict[int, dict[str, str]]  # by rank
    defaults: dict[str, str]  # variables that the host's own environment overrides
    modules: bytes  # a zip of the user's modules, for a host that can't see the driver's files


@dataclass(frozen=True)
class Stop:
    """Supervisor to agent: end every process, send the last output, and exit."""


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Output:
    rank: int
    stream: str
    data: bytes


@dataclass(frozen=True)
class Halted:
    """Agent to supervisor: a rank's process has exited, or a signal has kept it stopped."""

    rank: int
    pid: int
    status: int  # as from os.waitpid


@dataclass(frozen=True)
class RankHello:
    rank: int


@dataclass(frozen=True)
class Call:
    """Supervisor to rank."""

    pickle: bytes
    parts: bytes  # this rank's own, of the values in the call that differ per rank
    sources: dict[str, list[str]]  # by file name, since notebook cells are in no file
    hosts: tuple[str, ...]
    argv: list[str]
    path: list[str]  # goes before the rank's own sys.path
    folder: str | None


@dataclass(frozen=True)
class Returned:
    pickle: bytes  # empty from every rank but 0


@dataclass(frozen=True)
class Raised:
    pid: int
    summary: str
    traceback: str
    pickle: bytes
    by_peer: bool


@dataclass(frozen=True)
class Dismiss:
    """Supervisor to rank: its result has arrived, so its exit won't be taken for a crash."""
