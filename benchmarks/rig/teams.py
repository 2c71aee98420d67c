"""Jobs that stay up, one for each contender, so that they can take short turns."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Listener, wait
from pathlib import Path
from typing import Any

import psutil

BENCHMARKS = Path(__file__).resolve().parent.parent
HOROVOD = BENCHMARKS.parent / ".venv-horovod" / "bin"
_OWN = Path(sys.executable).parent
_FORK = ("-launcher", "fork")
_ADDRESSES = ("10.78.0.1", "10.78.0.2")
_ENVIRONMENT = {
    "PYTHONPATH": str(BENCHMARKS),
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


class Team(contextlib.ExitStack):
    def __init__(self, library: str, size: int, launchers: Sequence[Sequence[object]]) -> None:
        """Each launcher is a command that ends with a Python. Together they start `size` ranks."""
        super().__init__()
        # An idle Horovod wakes every millisecond, which the others shouldn't pay for.
        self._restless = library == "Horovod"
        self._members: dict[Connection, psutil.Process] = {}
        with contextlib.ExitStack() as cleanup:
            address = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "socket")
            listener = cleanup.enter_context(Listener(address, backlog=size))
            for launcher in launchers:
                argv = [*map(str, launcher), "-m", "rig.member", address, library]
                job = subprocess.Popen(argv, stdout=subprocess.DEVNULL, env=_environment())
                cleanup.callback(_end, job)
            while len(self._members) < size:
                if wait([listener._listener._socket], 1):
                    connection = cleanup.enter_context(listener.accept())
                    self._members[connection] = psutil.Process(connection.recv())
                elif job.poll() is not None:
                    raise RuntimeError(f"The ranks of {library} did not start.")
            self.push(cleanup.pop_all())

    def ask(self, module: str, function: str, *args: object) -> list[Any]:
        """Call a function of this package on all ranks, and return their answers."""
        for connection, process in self._members.items():
            process.resume()
            connection.send((module, function, args))
        answers = [connection.recv() for connection in self._members]
        for process in self._members.values() if self._restless else ():
            process.suspend()
        return answers


def local(library: str, size: int = 2) -> Team:
    if library == "hvrun":
        launcher = [_OWN / "hvrun", "-np", size, sys.executable]
    elif library == "Horovod":
        # Unbound, two of its polling threads often share a core, and take 20 times as long.
        launcher = [HOROVOD / "mpiexec", *_FORK, "-bind-to", "core", "-n", size, HOROVOD / "python"]
        launcher += ["-W", "ignore"]  # conda-forge's torch is a later build of the same version
    elif library in ("MPICH", "bare"):
        launcher = [_OWN / "mpiexec", *_FORK, "-n", size, sys.executable]
    else:
        launcher = _torchrun("lo", "127.0.0.1", 0, f"--nproc-per-node={size}")
    return Team(library, size, [launcher])


def remote(library: str, hosts: Sequence[int], port: int) -> Team:
    """Start one rank on each of `two_hosts`."""
    options = ("--nnodes=2", "--nproc-per-node=1")
    launchers = [
        [*_inside(host), *_torchrun("link", _ADDRESSES[0], port, *options, f"--node-rank={node}")]
        for node, host in enumerate(hosts)
    ]
    return Team(library, 2, launchers)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[int]]:
    """Yield a process in each of two network namespaces, which a veth pair joins."""
    with contextlib.ExitStack() as cleanup:
        hosts = []
        for _ in _ADDRESSES:
            argv = ["unshare", "--net", "--mount", "sh", "-c", "mount -t sysfs - /sys; echo; cat"]
            holder = cleanup.enter_context(subprocess.Popen(argv, stdin=-1, stdout=-1))
            holder.stdout.readline()
            hosts.append(holder.pid)
        pair = f"ip link add name link type veth peer name link netns {hosts[1]}"
        subprocess.run([*_inside(hosts[0]), *pair.split()], check=True)
        for host, address in zip(hosts, _ADDRESSES, strict=True):
            script = f"ip address add {address}/24 dev link; ip link set dev link up"
            script += "; ip link set dev lo up"
            subprocess.run([*_inside(host), "sh", "-ec", script], check=True)
        yield hosts


def _inside(host: int) -> list[str]:
    return ["nsenter", f"--target={host}", "--net", "--mount"]


def _torchrun(interface: str, address: str, port: int, *options: str) -> list[object]:
    meeting = [f"--master-addr={address}", f"--master-port={port}"]
    if not port:
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={address}:0", f"--local-addr={address}"]
    start = ["env", f"GLOO_SOCKET_IFNAME={interface}", _OWN / "torchrun", *meeting]
    return [*start, *options, "--no-python", sys.executable]


def _environment() -> dict[str, str]:
    return {**os.environ, **_ENVIRONMENT}


def _end(job: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(job.pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    job.wait()
