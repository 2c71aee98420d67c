"""A rank's place in the job, worked out from which host each rank is on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    homogeneous: bool


def place(rank: int, hosts: Sequence[str], local_rank: int | None = None) -> Placement:
    """Place one rank. `hosts` names the host of every rank, in rank order."""
    host = hosts[rank]
    sizes = Counter(hosts)
    if local_rank is None:
        local_rank = hosts[:rank].count(host)
    across = [other for other, size in sizes.items() if size > local_rank]
    return Placement(
        rank=rank,
        size=len(hosts),
        local_rank=local_rank,
        local_size=sizes[host],
        cross_rank=across.index(host),
        cross_size=len(across),
        homogeneous=len(set(sizes.values())) == 1,
    )
