"""Number a job's ranks once its agents are known, and build the messages that start them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from hvrun._common import gpus
from hvrun._common.errors import RankError
from hvrun._control import host, network
from hvrun._control.messages import (
    AgentHello,
    FunctionCall,
    ProbeHost,
    SlotInfo,
    StartRanks,
    Welcome,
)
from hvrun._control.placement import place
from hvrun._driver import environment
from hvrun._driver.backends.base import Backend
from hvrun._driver.job import Command, Job
from hvrun._payload import modules
from hvrun._payload.calls import Payload

_GENERATIONS_PER_WELCOME = 1_000_000  # more calls of `hvd.init()` than a program will make


class LaunchPlan:
    """Which rank runs under which agent, with which environment, interface and GPUs.

    Ranks are numbered host by host, beginning with the first agent's host. `shards` has each rank's
    shards of the function's arguments, and is empty for a command.
    """

    def __init__(
        self,
        job: Job,
        shards: Sequence[Payload],
        backend: Backend,
        agents: Sequence[AgentHello],
        run_id: str,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._job = job
        self._shards = shards
        self._backend = backend
        self._run_id = run_id
        self._agent_gpus = _resolve_gpus(agents)
        host_of = _name_hosts(agents, backend.names, self._agent_gpus, job.node_per_agent)
        self._node_ranks = {name: index for index, name in enumerate(dict.fromkeys(host_of))}
        ordered = list(agents)
        if not backend.under_mpi:  # mpirun has already numbered its processes
            ordered.sort(key=lambda agent: self._node_ranks[host_of[agent.index]])
        self.agents = [agent for agent in ordered for _ in range(backend.slots[agent.index])]
        """Each rank's agent."""
        self.hosts = tuple(host_of[agent.index] for agent in self.agents)
        """The name of each rank's host."""
        host_infos = [agent.host_info for agent in agents]
        self._interfaces = network.choose(host_infos, job.settings.interfaces)  # by agent
        self._driver_machine_id = host.identity()
        self._folder = os.getcwd()
        self._connection_counts: Counter[int] = Counter()  # by rank
        self._check_hosts()
        self._modules, self._commands = b"", []
        if isinstance(job.work, Command):
            self._commands = job.work.argvs(self.agents)
        elif any(host_info.machine_id != self._driver_machine_id for host_info in host_infos):
            imports = job.work.imports.union(*(shard.imports for shard in shards))
            self._modules = modules.zip_user_modules(imports)
        self._rendezvous = None
        if job.settings.engine == "horovod" and not backend.under_mpi:
            from hvrun._driver.horovod_rendezvous import HorovodRendezvous

            addresses = {host_info.reached for host_info in host_infos}
            self._rendezvous = HorovodRendezvous(self.hosts, addresses, cleanup)

    def ranks_of(self, agent_index: int) -> list[int]:
        return [rank for rank, agent in enumerate(self.agents) if agent.index == agent_index]

    def start_message(
        self,
        agent: AgentHello,
        probe_port: int,
        local_ranks: Sequence[int] = (),
        may_gain_hosts: bool = False,
    ) -> StartRanks:
        """Return the message that has an agent start its ranks, and probe the driver's port.

        The last two arguments are for elastic jobs.
        """
        ranks, host_info = self.ranks_of(agent.index), agent.host_info
        interface, under_mpi = self._interfaces[agent.index], self._backend.under_mpi
        if may_gain_hosts and interface == network.LOOPBACK and not self._job.settings.interfaces:
            interface = network.outward(host_info)  # NCCL chooses only once in a process's life.
        # `forced` overrides the agent's own environment, which in turn overrides `defaults`.
        forced = self._gpu_variables(agent, local_ranks)
        forced |= self._backend.variables | self._job.variables
        local_size = sum(
            other.host_info.machine_id == host_info.machine_id for other in self.agents
        )
        defaults = environment.thread_counts(agent.cores, local_size, forced)
        defaults |= environment.allocator(uses_zero=bool(self._job.settings.zero))
        # Spark sets this variable in every task, so an inherited value isn't the user's choice.
        forced.setdefault("OMP_NUM_THREADS", defaults["OMP_NUM_THREADS"])
        forced |= environment.controller(interface, under_mpi)
        if under_mpi and host_info.machine_id == self._driver_machine_id:
            defaults |= os.environ  # mpirun may have been started with only part of it
        if self._rendezvous:
            forced |= self._rendezvous.variables(host_info.reached)
        return StartRanks(
            variables={rank: forced | self.rank_variables(rank, local_ranks) for rank in ranks},
            defaults=environment.networking(interface, under_mpi) | defaults,
            commands={rank: self._commands[rank] for rank in ranks if self._commands},
            folder=self._folder if self._commands and self._backend.same_paths else None,
            modules=b"" if host_info.machine_id == self._driver_machine_id else self._modules,
            timeout=self._job.settings.host_timeout,
            probe_port=probe_port,
        )

    def probe_messages(self, agent: AgentHello) -> list[ProbeHost]:
        """Return the messages that have an agent probe other machines.

        The machines form a ring, and the first agent of each probes the half of the ring that
        follows it. That covers every pair of machines, and a probe tests both directions.
        """
        first_rank: dict[str, int] = {}  # by machine
        for rank, each in enumerate(self.agents):
            first_rank.setdefault(each.host_info.machine_id, rank)
        ring, own = list(first_rank.values()), first_rank[agent.host_info.machine_id]
        if self.agents[own] is not agent:
            return []
        messages = []
        for rank in (ring * 2)[ring.index(own) + 1 :][: len(ring) // 2]:
            other = self.agents[rank]
            address = (self._interfaces[other.index].address, other.probe_port)
            messages.append(ProbeHost(self.hosts[rank], address, self._job.settings.host_timeout))
        return messages

    def first_messages(self, rank: int, slot_info: SlotInfo | None) -> list[object]:
        """Return what a rank needs when it connects: a Welcome, and the function if there is one.

        A command's rank connects once for each program that the command runs.
        """
        welcome = self.welcome_message(rank, self._connection_counts[rank], slot_info)
        self._connection_counts[rank] += 1
        work = self._job.work
        return [welcome] if isinstance(work, Command) else [welcome, self._call_message(rank, work)]

    def welcome_message(self, rank: int, serial: int, slot_info: SlotInfo | None) -> Welcome:
        """Return a rank's Welcome.

        `serial` counts a command's programs, or an elastic job's resets. Each value has its own
        range of generations, so that no earlier message can be mistaken for a current one.
        """
        return Welcome(
            hosts=self.hosts,
            interface=self._interfaces[self.agents[rank].index],
            under_mpi=self._backend.under_mpi and self._job.settings.engine == "builtin",
            generation=_GENERATIONS_PER_WELCOME * serial,
            slot_info=slot_info,
        )

    def rank_variables(self, rank: int, local_ranks: Sequence[int] = ()) -> dict[str, str]:
        first, name = self.agents[0], self.hosts[rank]
        master = (self._interfaces[first.index].address, first.torch_port)
        node = (self._node_ranks[name], len(self._node_ranks))
        placement = place(rank, self.hosts, local_ranks)
        return environment.rank_variables(placement, name, node, master, self._run_id)

    def _call_message(self, rank: int, work: Payload) -> FunctionCall:
        agent, backend = self.agents[rank], self._backend
        on_driver_host = agent.host_info.machine_id == self._driver_machine_id
        sees_files = on_driver_host or backend.same_paths
        path = backend.user_path if sees_files else []
        # Only the driver's own interpreter can safely use the driver's installed packages.
        if on_driver_host and backend.same_paths and agent.executable == sys.executable:
            path = backend.whole_path
        return FunctionCall(
            pickle=work.pickle,
            shards=self._shards[rank].pickle,
            sources=self._shards[rank].sources | work.sources,
            argv=list(sys.argv),
            path=path,
            libraries=backend.layered_path if sees_files else [],
            folder=self._folder if sees_files else None,
            result_wanted=rank == 0 or self._job.all_results,
        )

    def _check_hosts(self) -> None:
        if self._job.settings.transport == "shm" and len(self._node_ranks) > 1:
            raise ValueError(
                f"transport='shm' needs one host, but the ranks are on {len(self._node_ranks)}. "
                "Leave the transport unset."
            )
        for name, agent in zip(self.hosts, self.agents, strict=True):
            if isinstance(self._job.work, Payload) and agent.python != host.python_version():
                raise RankError(
                    f"{name} has Python {agent.python} ({agent.executable}), and the driver has "
                    f"{host.python_version()}. A function can't be sent to another version."
                )

    def _gpu_variables(self, agent: AgentHello, local_ranks: Sequence[int]) -> dict[str, str]:
        """Show an agent's ranks the GPUs of all Spark tasks on their host, by local rank."""
        own_host = self.hosts[self.agents.index(agent)]
        ranks = [rank for rank, name in enumerate(self.hosts) if name == own_host]
        if local_ranks:
            ranks.sort(key=local_ranks.__getitem__)
        tasks = dict.fromkeys(self.agents[rank].index for rank in ranks)
        visible = gpus.in_local_rank_order([self._agent_gpus[index] for index in tasks])
        own = ",".join(str(visible.split(",").index(gpu)) for gpu in self._agent_gpus[agent.index])
        return {gpus.VISIBLE: visible, gpus.OWN_VARIABLE: own} if visible else {}


def _resolve_gpus(agents: Sequence[AgentHello]) -> list[tuple[str, ...]]:
    """Return the CUDA names of the GPUs that Spark has given each agent.

    Spark's addresses can be ambiguous, so agents that see the same GPUs are resolved together.
    """
    keys = [(agent.host_info.machine_id, *agent.visible) for agent in agents]
    addresses: dict[Hashable, list[str]] = defaultdict(list)
    for key, agent in zip(keys, agents, strict=True):
        addresses[key] += agent.gpus
    return [
        gpus.resolve(agent.gpus, agent.visible, addresses[key])
        for key, agent in zip(keys, agents, strict=True)
    ]


def _name_hosts(
    agents: Sequence[AgentHello],
    listed_names: Sequence[str],
    agent_gpus: Sequence[tuple[str, ...]],
    node_per_agent: bool,
) -> list[str]:
    """Return a host name for each agent, which is equal only for agents that count as one host."""
    names: dict[Hashable, str] = {}
    gpu_users: Counter[Hashable] = Counter()
    name_uses: Counter[str] = Counter()
    result = []
    for agent in agents:
        machine = agent.host_info.machine_id
        name = listed_names[agent.index] if listed_names else agent.host_info.hostname
        # CUDA_VISIBLE_DEVICES can't list a GPU twice, so tasks that share one count as two hosts.
        first_gpu = agent_gpus[agent.index][:1]
        earlier_users = gpu_users[machine, first_gpu] if first_gpu else 0
        gpu_users[machine, first_gpu] += 1
        key = agent.index if node_per_agent else (name, machine, earlier_users)
        if key not in names:
            name_uses[name] += 1
            names[key] = name if name_uses[name] == 1 else f"{name}_{name_uses[name]}"
        result.append(names[key])
    return result
