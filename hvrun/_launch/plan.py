"""Give the agents their ranks, and work out what each agent and rank must be sent."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from hvrun._control import host
from hvrun._control.placement import place
from hvrun._launch import environment, modules
from hvrun._launch.job import Backend, Job
from hvrun._launch.payload import Payload
from hvrun._launch.protocol import AgentHello, Call, Start


class Plan:
    def __init__(
        self,
        job: Job,
        parts: Sequence[Payload],
        backend: Backend,
        agents: Sequence[AgentHello],
        name: str,
    ) -> None:
        """Number the ranks host by host, beginning with the host of the first agent."""
        self._job = job
        self._parts = parts
        self._backend = backend
        self._name = name
        self._host_order = list(dict.fromkeys(agent.host for agent in agents))
        by_host = sorted(agents, key=lambda agent: self._host_order.index(agent.host))
        self.agents = [agent for agent in by_host for _ in range(backend.slots[agent.index])]
        """Each rank's agent."""
        self._hosts = tuple(agent.host for agent in self.agents)
        self._driver_host = host.identity()
        self._folder = os.getcwd()
        remote = self._host_order != [self._driver_host]
        imports = job.payload.imports.union(*(part.imports for part in parts))
        self._modules = modules.zip_user_modules(imports) if remote else b""
        if job.settings.transport == "shm" and len(self._host_order) > 1:
            raise ValueError(
                f"transport='shm' needs one host, but the ranks are on {len(self._host_order)}."
            )

    def ranks_of(self, agent_index: int) -> list[int]:
        return [rank for rank, agent in enumerate(self.agents) if agent.index == agent_index]

    def start(self, agent: AgentHello) -> Start:
        chosen = self._backend.variables | self._job.variables
        defaults = environment.thread_counts(agent.cores, self._hosts.count(agent.host), chosen)
        # Spark sets this one in every task, so what an agent inherits isn't the user's choice.
        chosen.setdefault("OMP_NUM_THREADS", defaults["OMP_NUM_THREADS"])
        variables = {
            rank: chosen
            | environment.identity(
                place(rank, self._hosts),
                agent.hostname,
                self._host_order.index(agent.host),
                self.agents[0].meeting_point,
                self._name,
            )
            for rank in self.ranks_of(agent.index)
        }
        return Start(variables, defaults, b"" if agent.host == self._driver_host else self._modules)

    def call(self, rank: int) -> Call:
        beside_driver = self._hosts[rank] == self._driver_host
        return Call(
            pickle=self._job.payload.pickle,
            parts=self._parts[rank].pickle,
            sources=self._parts[rank].sources | self._job.payload.sources,
            hosts=self._hosts,
            argv=list(sys.argv),
            path=self._backend.path if beside_driver else [],
            folder=self._folder if beside_driver else None,
        )
