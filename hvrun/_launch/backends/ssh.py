"""How to reach other hosts with ssh."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass

from hvrun._control import network

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Ssh:
    port: int | None = None
    identity_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.port is not None and not 0 < self.port < 1 << 16:
            raise ValueError(f"The ssh port must be from 1 to 65535, not {self.port}.")
        if self.identity_file and not os.path.isfile(os.path.expanduser(self.identity_file)):
            raise ValueError(f"The ssh identity file {os.fspath(self.identity_file)} is missing.")

    def command(self) -> list[str]:
        """Return all that goes before the host."""
        options = [
            "BatchMode=yes",
            "StrictHostKeyChecking=accept-new",
            f"ConnectTimeout={_CONNECT_SECONDS}",
            "ServerAliveInterval=15",
        ]
        words = ["ssh", "-T", *(word for option in options for word in ("-o", option))]
        if self.port:
            words += ["-p", str(self.port)]
        if self.identity_file:
            words += ["-i", os.fspath(self.identity_file)]
        return words


def is_local(name: str) -> bool:
    """Return whether a host's name means this machine, which needs no ssh."""
    if name.lower() in ("localhost", socket.gethostname().lower()):
        return True
    try:
        address = socket.gethostbyname(name)
    except (OSError, UnicodeError):  # ssh's own configuration may know it
        return False
    return network.is_loopback(address) or address in {i.address for i in network.interfaces()}
