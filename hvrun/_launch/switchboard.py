"""Merge the messages of all agents and ranks into one queue, for the supervisor's one thread."""

from __future__ import annotations

import contextlib
import queue
import secrets
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hvrun._control.channel import Channel, Listener
from hvrun._launch.protocol import Call, RankHello

_QUEUE_LENGTH = 256  # ranks that print faster than the driver can show have to wait


class Peer(NamedTuple):
    role: Literal["agent", "rank"]
    number: int


@dataclass(frozen=True)
class Disconnected:
    pass


class Switchboard:
    def __init__(self, host: str, call_for: Callable[[int], Call]) -> None:
        self.secret = secrets.token_bytes(32)
        self._call_for = call_for
        self._events: queue.Queue[tuple[Peer, Channel, object]] = queue.Queue(_QUEUE_LENGTH)
        self._channels: dict[Peer, Channel] = {}
        self._early: dict[Peer, list[object]] = defaultdict(list)
        self._closed = False
        self._listener = Listener(host, self.secret, self._serve)
        self.port = self._listener.address[1]

    def receive(self, timeout: float) -> tuple[Peer, object] | None:
        try:
            peer, channel, message = self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if peer not in self._channels:
            self._channels[peer] = channel
            for early in self._early.pop(peer, ()):
                self.send(peer, early)
        return peer, message

    def send(self, peer: Peer, message: object) -> None:
        """Send now, or as soon as the peer has connected."""
        if peer not in self._channels:
            self._early[peer].append(message)
            return
        with contextlib.suppress(OSError):  # its reader reports the disconnection
            self._channels[peer].send(message)

    def close(self) -> None:
        self._closed = True
        self._listener.close()

    def _serve(self, channel: Channel) -> None:
        try:
            hello = channel.receive()
            if isinstance(hello, RankHello):
                peer = Peer("rank", hello.rank)
                channel.send(self._call_for(hello.rank))
            else:
                peer = Peer("agent", hello.index)
        except (EOFError, OSError):
            return
        self._put(peer, channel, hello)
        try:
            while True:
                self._put(peer, channel, channel.receive())
        except (EOFError, MemoryError):
            self._put(peer, channel, Disconnected())

    def _put(self, peer: Peer, channel: Channel, message: object) -> None:
        while not self._closed:
            with contextlib.suppress(queue.Full):
                self._events.put((peer, channel, message), timeout=0.1)
                return
