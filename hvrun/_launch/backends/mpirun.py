"""The back end that has mpirun start an agent for each rank, which passes MPI's wiring on."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from hvrun import _entry
from hvrun._control import mpi_world, network
from hvrun._control.ticket import Ticket
from hvrun._errors import RankError
from hvrun._launch import agent, environment
from hvrun._launch.backends import ssh, starter
from hvrun._launch.backends.base import Backend
from hvrun._launch.hosts import Host
from hvrun._settings import Settings

_LEAVING_SECONDS = 2.0
_REMOTE = "_HVRUN_REMOTE"
_EITHER_PYTHON = f'[ "${_REMOTE}" ] && exec "$0" -m hvrun._entry {_entry.AGENT}; exec "$@"'
# mpirun gives this a process group of its own, and leaves it behind after a failure.
_REMOTE_SCRIPT = """#!/bin/sh
(read _ < "$0.alive"; kill 0) > /dev/null 2>&1 &
({}) || {{ echo "$1" >> "$0.failed"; exit 255; }}
"""


def find() -> str | None:
    """Prefer the one beside Python, since mpi4py prefers the library there."""
    path = [os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    return shutil.which("mpirun", path=os.pathsep.join(path))


class Mpirun:
    """Speaks to Open MPI's mpirun, or to the Hydra of MPICH and its descendants."""

    def __init__(self, settings: Settings, extra_arguments: Sequence[str]) -> None:
        if not (program := find()):
            raise ValueError("mpirun was not found. Install MPI, as with `pip install mpich`.")
        if settings.engine == "builtin" and not mpi_world.is_installed():
            raise ValueError(mpi_world.ADVICE)
        self._program = program
        self._extra = extra_arguments
        self._timeout = settings.start_timeout
        self._failed = Path()
        self._cleanup = contextlib.ExitStack()
        self.process: starter.Starter | None = None

    def start(
        self,
        hosts: Sequence[Host],
        command: Sequence[str],
        ticket: Ticket,
        exported: Mapping[str, str],
        remote_shell: str,
        own_address: str | None,
    ) -> None:
        """`remote_shell` is a script that is given a host and a command, as ssh is."""
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvrun-"))
        (shell := Path(folder, "remote")).write_text(_REMOTE_SCRIPT.format(remote_shell))
        os.mkfifo(alive := shell.with_suffix(".alive"))
        self._cleanup.callback(os.close, os.open(alive, os.O_RDWR))
        self._cleanup.callback(alive.unlink)
        shell.chmod(0o700)
        self._failed = shell.with_suffix(".failed")  # Hydra would wait for such a host for ever
        listed = ",".join(f"{name}:{slots}" for name, slots in hosts)
        variables = {**exported, agent.TICKET_VARIABLE: ticket.encode().decode().strip()}
        version = subprocess.run([self._program, "--version"], capture_output=True, text=True)
        if "Open" in version.stdout or "Spectrum" in version.stdout:
            options = ["-H", listed, "--allow-run-as-root", "--oversubscribe"]
            for option, default in (("bind-to", "none"), ("map-by", "slot")):
                if not any(option in word for word in self._extra):
                    options += [f"--{option}", default]
            options += ["--mca", "plm_rsh_agent", str(shell), "--mca", "plm_rsh_no_tree_spawn", "1"]
            options += [w for name in filter(str.isidentifier, variables) for w in ("-x", name)]
            variables = {**os.environ, **variables}
        else:  # Hydra passes on all that it has. Given a list, it would pass nothing.
            options = ["-hosts", listed, "-launcher", "rsh", "-launcher-exec", str(shell)]
            options += ["-wdir", "/"]  # the agents change folders, where they can
            options += ["-localhost", own_address] if own_address else []
        size = str(sum(host.slots for host in hosts))
        self.process = starter.Starter(
            [self._program, *options, *self._extra, "-np", size, *command],
            env=variables,
        )

    def check(self, waited: float) -> None:
        """For while agents are still expected."""
        assert self.process
        if self._failed.exists() and (names := self._failed.read_text().split()):
            reason = f"could not start anything on {', '.join(names)}, which needs Python and hvrun"
        elif (status := self.process.status()) is not None:
            reason = f"exited with {status}"
        elif waited > self._timeout:
            reason = f"has not started them all within {self._timeout:g} s"
        else:
            return
        output = self.process.output()
        raise RankError(f"No rank could be started: {self._program} {reason}.\n{output}".strip())

    def stop(self, running: bool) -> None:
        with self._cleanup:
            starter.stop([self.process] if self.process else [], _LEAVING_SECONDS * running)


class MpirunBackend(Backend):
    under_mpi = True

    def __init__(
        self,
        hosts: Sequence[Host],
        settings: Settings,
        remote: ssh.Ssh,
        python: str = "",
        extra_arguments: Sequence[str] = (),
    ) -> None:
        super().__init__([1] * sum(host.slots for host in hosts))
        self._mpirun = Mpirun(settings, extra_arguments)
        self._listed = hosts
        self._remote = [host.name for host in hosts if not ssh.is_local(host.name)]
        self.description = "through mpirun"
        self._command = _entry.command(_entry.AGENT, python)
        if self._remote:
            self.hosts = network.offer(network.interfaces(), settings.interfaces)
        self._trial = [self._command[0], "-c", f"open({_entry.__file__!r})"]
        if python := settings.remote_python:  # and so hvrun is not where it is here
            self._trial = [python, "-c", "import hvrun"]
            self._command = ["/bin/sh", "-c", _EITHER_PYTHON, python, *self._command]
        self._ssh = remote
        self._running = False

    def start(self, ticket: Ticket) -> None:
        hosts = [h if h.name in self._remote else Host("localhost", h.slots) for h in self._listed]
        own = self.hosts[0] if len(self.hosts) == 1 else network.route_to(self._remote[0])
        login, trial = shlex.join(self._ssh.command()), shlex.quote(shlex.join(self._trial))
        # mpirun names no host that lacks the command, and may wait for it, so try that first.
        shell = (
            f'host=$1; shift; {login} "$host" {trial} < /dev/null'
            f' && {login} "$host" "export {_REMOTE}=1;" "$@"'
        )
        exported = environment.exported(os.environ)
        self._mpirun.start(hosts, self._command, ticket, exported, shell, own)

    def check(self, absent: Set[int], waited: float) -> None:
        self._running = not absent
        if absent:
            self._mpirun.check(waited)

    def output(self, index: int) -> str:
        return self._mpirun.process.output() if self._mpirun.process else ""

    def stop(self) -> None:
        self._mpirun.stop(self._running)
