"""The back end that runs every rank on the driver's machine."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from typing import Any

from hvrun._errors import RankError
from hvrun._launch import entry
from hvrun._launch.per_rank import Cut, Delivery
from hvrun._launch.protocol import Ticket

_START_SECONDS = 60
_STOP_SECONDS = 15


class LocalBackend:
    listen_host = driver_host = "127.0.0.1"

    def __init__(self, size: int) -> None:
        self.description = "on this machine"
        self.slots = [size]
        self.path = [os.path.abspath(folder) for folder in sys.path]
        self.variables: dict[str, str] = {}
        self._agent: subprocess.Popen[bytes] | None = None

    def deliver(self, frame: Any, cut: Cut, cleanup: contextlib.ExitStack) -> Delivery:
        return Delivery(write_frame(frame, cleanup), spooled=False)

    def start(self, ticket: Ticket) -> None:
        # In a session of its own, the agent survives a signal to the driver's group, and cleans up.
        self._agent = subprocess.Popen(
            entry.command("agent"), stdin=subprocess.PIPE, start_new_session=True
        )
        assert self._agent.stdin
        with contextlib.suppress(BrokenPipeError), self._agent.stdin as pipe:
            pipe.write(ticket.encode())

    def check(self, waited: float | None) -> None:
        if waited is None or self._agent is None:
            return
        if (status := self._agent.poll()) is not None:
            raise RankError(f"No rank could be started: {sys.executable} exited with {status}.")
        if waited > _START_SECONDS:
            raise RankError(f"No rank could be started: {sys.executable} doesn't answer.")

    def stop(self) -> None:
        if self._agent:
            self._agent.terminate()
            try:
                self._agent.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._agent.kill()
                self._agent.wait()


def write_frame(frame: Any, cleanup: contextlib.ExitStack) -> str:
    """Have Spark write a DataFrame to a folder of this machine, which `cleanup` removes."""
    is_connect = type(frame).__module__.startswith("pyspark.sql.connect")
    master = "Spark Connect" if is_connect else frame.sparkSession.sparkContext.master
    if not master.startswith("local"):
        raise ValueError(
            f"This DataFrame's rows are on a cluster ({master}), and would be used on the driver's "
            "machine. Run with a positive np, or write them to Parquet and shard that path, or "
            "shard df.toPandas() if they are few."
        )
    folder = os.path.join(
        cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvrun-")), "rows"
    )
    frame.write.parquet(f"file://{folder}")
    return folder
