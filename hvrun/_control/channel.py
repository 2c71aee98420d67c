"""Connections that carry pickled messages, once both ends have proved that they hold the secret."""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

Address = tuple[str, int]
_LONGEST_KEEPALIVE_SECONDS = 32767  # that Linux takes
_CONNECT_SECONDS = 8
_HANDSHAKE_SECONDS = 20


class Channel:
    """One authenticated connection. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()
        self.addresses: tuple[str, str] = connection.getsockname()[0], connection.getpeername()[0]
        """Of this end, and of the other."""

    def send(self, message: object) -> None:
        """Raise OSError if the other end has gone."""
        with self._sending, self._socket.makefile("wb") as stream:
            pickle.dump(message, stream, protocol=5)

    def receive(self) -> Any:
        """Raise EOFError once either end has closed."""
        try:
            return pickle.load(self._reader)
        except (OSError, ValueError, pickle.UnpicklingError) as error:
            raise EOFError("the connection was closed") from error

    def limit_silence(self, seconds: float) -> None:
        """Close once the other end's host has not answered for about this long."""
        period = min(max(1, round(seconds / 4)), _LONGEST_KEEPALIVE_SECONDS)
        for option, value in (
            (socket.TCP_KEEPIDLE, period),
            (socket.TCP_KEEPINTVL, period),
            (socket.TCP_USER_TIMEOUT, round(1000 * min(seconds, 4 * period))),
        ):
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def hang_up(self) -> None:
        """Wake any thread that is sending or receiving, at either end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._reader.close()
        self._socket.close()


def connect(address: Address, secret: bytes) -> Channel:
    connection = socket.create_connection(address, timeout=_CONNECT_SECONDS)
    try:
        _authenticate(connection, secret, (answer_challenge, deliver_challenge))
    except BaseException:
        connection.close()
        raise
    return Channel(connection)


class Listener:
    """Calls `serve` with each authenticated connection, on a thread of that connection's own."""

    def __init__(self, host: str, secret: bytes, serve: Callable[[Channel], None]) -> None:
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        self._socket = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address: Address = self._socket.getsockname()[:2]
        self._secret = secret
        self._serve = serve
        self._connections: dict[threading.Thread, socket.socket] = {}
        self._acceptor = threading.Thread(target=self._accept, name="hvrun-listener", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """End every connection, and wait until every call of `serve` has returned."""
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._socket.close()
        for thread, connection in list(self._connections.items()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except ConnectionAbortedError:
                continue
            except OSError:
                return
            thread = threading.Thread(
                target=self._admit, args=(connection,), name="hvrun-connection", daemon=True
            )
            self._connections[thread] = connection
            thread.start()

    def _admit(self, connection: socket.socket) -> None:
        with connection:
            try:
                _authenticate(connection, self._secret, (deliver_challenge, answer_challenge))
                channel = Channel(connection)
            # Before Python 3.12, the standard library asserts that a challenge is well formed.
            except (AuthenticationError, AssertionError, EOFError, OSError):
                del self._connections[threading.current_thread()]
                return
            with contextlib.closing(channel):
                self._serve(channel)


def _authenticate(
    connection: socket.socket, secret: bytes, steps: tuple[Callable[[Any, bytes], None], ...]
) -> None:
    # Connection reads the descriptor directly, so the time limit has to be the kernel's.
    connection.settimeout(None)
    _limit_reads(connection, _HANDSHAKE_SECONDS)
    with Connection(connection.dup().detach()) as handshake:
        for step in steps:
            step(handshake, secret)
    _limit_reads(connection, 0)


def _limit_reads(connection: socket.socket, seconds: int) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
