"""Decide the environment variables of each rank."""

from __future__ import annotations

from collections.abc import Mapping

from hvrun._control.channel import Address
from hvrun._control.placement import Placement

_THREAD_COUNTS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
_FORWARDED = ("HOROVOD_", "HVRUN_", "KERAS_BACKEND", "TF_USE_LEGACY_KERAS", *_THREAD_COUNTS)


def forwarded(environ: Mapping[str, str]) -> dict[str, str]:
    """Return those of the driver's variables that ranks get on every host."""
    return {name: value for name, value in environ.items() if name.startswith(_FORWARDED)}


def thread_counts(cores: int, local_size: int, chosen: Mapping[str, str]) -> dict[str, str]:
    """Divide a host's cores among its ranks, unless the user has chosen a count."""
    count = chosen.get("OMP_NUM_THREADS", "")
    return dict.fromkeys(_THREAD_COUNTS, count or str(max(1, cores // local_size)))


def identity(
    placement: Placement, hostname: str, host_index: int, meeting_point: Address, job: str
) -> dict[str, str]:
    """Return the variables by which Horovod's launcher and torchrun tell a rank its place."""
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
        "GROUP_RANK": host_index,
        "MASTER_ADDR": meeting_point[0],
        "MASTER_PORT": meeting_point[1],
        "TORCHELASTIC_RUN_ID": job,
    }
    return {name: str(value) for name, value in values.items()}
