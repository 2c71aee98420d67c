"""Decide the environment variables of each rank."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hvrun._control.channel import Address
from hvrun._control.network import Interface, is_loopback
from hvrun._control.placement import Placement

_THREAD_COUNTS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
_LIBRARY_CHOICES = ("KERAS_BACKEND", "TF_USE_LEGACY_KERAS", "PYTHONBREAKPOINT")
_FORWARDED = ("HOROVOD_", "HVRUN_", *_LIBRARY_CHOICES, *_THREAD_COUNTS)
_HOST_SPECIFIC = re.compile(
    r"BASH_FUNC_.*|OLDPWD|HOSTNAME|_HVRUN_.*|SLURMD_NODENAME|K_MPI_JOB_ROLE"
    r"|.*(CUDA|NVIDIA|ROCR)_VISIBLE_DEVICES|NVIDIA_DRIVER_CAPABILITIES|GPU_DEVICE_ORDINAL"
)
_CREDENTIAL = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY|^MLFLOW_|^DATABRICKS_", re.IGNORECASE)
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_MPI_INTERFACES = ("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "OMPI_MCA_btl_tcp_if_include")


def checked(env: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of a user's `env` argument, or raise if it is not a valid environment."""
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"env must map strings to strings, and its entry {name!r} doesn't.")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env's entry {name!r} can't be an environment variable.")
    return dict(env)


def forwarded(environ: Mapping[str, str]) -> dict[str, str]:
    """Return those of the driver's variables that ranks get on every host."""
    return {name: value for name, value in environ.items() if name.startswith(_FORWARDED)}


def exported(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that ranks get under ssh and mpirun: all but the host-specific ones."""
    return {name: value for name, value in environ.items() if not _HOST_SPECIFIC.fullmatch(name)}


def split_credentials(environ: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the ordinary variables, and those whose names suggest that they hold a secret."""
    secret = {name: value for name, value in environ.items() if _CREDENTIAL.search(name)}
    return {name: value for name, value in environ.items() if name not in secret}, secret


def thread_counts(cores: int, local_size: int, chosen: Mapping[str, str]) -> dict[str, str]:
    """Divide a host's cores among its ranks, unless the user has chosen a count."""
    count = chosen.get("OMP_NUM_THREADS", "")
    return dict.fromkeys(_THREAD_COUNTS, count or str(max(1, cores // local_size)))


def allocator(uses_zero: bool) -> dict[str, str]:
    """Return the variables that tune malloc, which reads them only as a process starts.

    ZeRO on CPUs maps and unmaps its buffers in every step. Without huge pages, their page faults
    take half of the step's time.
    """
    return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if uses_zero else {}


def networking(interface: Interface, under_mpi: bool) -> dict[str, str]:
    """Return the variables that keep each library to the job's interface."""
    names: tuple[str, ...] = _INTERFACES + _MPI_INTERFACES * under_mpi
    if under_mpi and is_loopback(interface.address):  # between hosts, it would bar InfiniBand
        names += ("UCX_NET_DEVICES",)
    return dict.fromkeys(names if interface.name else (), interface.name)


def controller(interface: Interface, under_mpi: bool) -> dict[str, str]:
    """Return the variables by which horovodrun selects Horovod's controller."""
    name = "mpi" if under_mpi else "gloo"
    chosen = {"HOROVOD_GLOO_IFACE": interface.name} if interface.name else {}
    return {"HOROVOD_CONTROLLER": name, "HOROVOD_CPU_OPERATIONS": name, **chosen}


def restart_counts(done: int, allowed: int) -> dict[str, str]:
    """Return the variables by which torchrun tells a rank about restarts."""
    return {"TORCHELASTIC_RESTART_COUNT": str(done), "TORCHELASTIC_MAX_RESTARTS": str(allowed)}


def rank_variables(
    placement: Placement, hostname: str, node: tuple[int, int], master: Address, run_id: str
) -> dict[str, str]:
    """Return the variables by which horovodrun and torchrun tell a process which rank it is.

    `node` is the host's index and the number of hosts. `master` is where torch.distributed's
    store is to listen.
    """
    values = {
        "HOROVOD_HOSTNAME": hostname,
        "HOROVOD_RANK": placement.rank,
        "HOROVOD_SIZE": placement.size,
        "HOROVOD_LOCAL_RANK": placement.local_rank,
        "HOROVOD_LOCAL_SIZE": placement.local_size,
        "HOROVOD_CROSS_RANK": placement.cross_rank,
        "HOROVOD_CROSS_SIZE": placement.cross_size,
        "RANK": placement.rank,
        "WORLD_SIZE": placement.size,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": placement.size,
        "GROUP_RANK": node[0],
        "NODE_RANK": node[0],
        "GROUP_WORLD_SIZE": node[1],
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in values.items()}
