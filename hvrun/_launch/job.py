"""The description of a job, and what a back end must do to give it somewhere to run."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from hvrun._launch.payload import Payload
from hvrun._launch.per_rank import Cut, Delivery
from hvrun._launch.protocol import Ticket
from hvrun._settings import Settings


@dataclass(frozen=True)
class Job:
    payload: Payload
    settings: Settings
    variables: dict[str, str]  # those that the user chose
    log_dir: Path | None
    line_prefix: str | None
    """Of each line of output on the driver, with {rank} and {stream}. None shows no output."""


class Backend(Protocol):
    """Starts agents. The supervisor does the rest, in the same way for all back ends."""

    description: str
    slots: list[int]
    """The number of ranks of each agent."""
    listen_host: str
    driver_host: str
    """The driver, as agents address it."""
    path: list[str]
    """Where ranks on the driver's host look for modules, before their own sys.path."""
    variables: dict[str, str]
    """Variables that the user chose through this back end's own settings."""

    def deliver(self, frame: Any, cut: Cut, cleanup: ExitStack) -> Delivery:
        """Before `start`, arrange for the ranks to find a Spark DataFrame's rows."""

    def start(self, ticket: Ticket) -> None:
        """Begin starting the agents, giving each the ticket with its own index."""

    def check(self, waited: float | None) -> None:
        """Raise RankError if agents have failed. `waited` is None once all have reported."""

    def stop(self) -> None:
        """Return once nothing that `start` began is left."""
