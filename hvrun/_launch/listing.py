"""Turn the host options that horovodrun and horovod.run share into a job's slots."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence

from hvrun._launch import hosts
from hvrun._launch.backends import choice
from hvrun._launch.backends.base import Backend
from hvrun._launch.backends.ssh import Ssh
from hvrun._launch.elastic.on_hosts import HostSupply
from hvrun._launch.elastic.supply import Limits, Supply
from hvrun._settings import Settings


@dataclasses.dataclass(frozen=True)
class Listing:
    ranks: int
    listed: str | None
    file: str | os.PathLike[str] | None
    script: str | None
    slots: int | None
    fewest: int | None
    most: int | None
    resets: int | None
    cooldown: Sequence[int] | None

    @property
    def is_elastic(self) -> bool:
        return self.script is not None or self.fewest is not None

    def find_slots(
        self, settings: Settings, ssh: Ssh, python: str, mpi_args: str
    ) -> Backend | Supply:
        found = hosts.choose(self.ranks, self.listed, self.file, self.script, self.slots)
        if not self.is_elastic:
            return choice.on_hosts(hosts.fill(found, self.ranks), settings, ssh, python, mpi_args)
        return HostSupply(
            Limits.of(self.ranks, self.fewest, self.most, self.resets),
            found,
            functools.partial(hosts.discover, self.script, self.slots) if self.script else None,
            self.cooldown,
            lambda host: choice.on_hosts([host], settings, ssh, python),
        )
