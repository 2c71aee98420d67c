"""What it takes to start a torch.distributed process group: a TCPStore, and a test for NCCL.

The NCCL transport starts this way, and so does the default process group that hvrun sets up.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable

import torch
import torch.distributed as dist

from hvrun._control.network import Interface
from hvrun._internals import torch as torch_internals


def open_store(
    interface: Interface,
    rank: int,
    exchange: Callable[[bytes], list[bytes]],
    run_blocking: Callable[[Callable[[], dist.Store]], dist.Store] = lambda call: call(),
) -> dist.Store:
    """Start a TCPStore on rank 0, and connect to it. `exchange` allgathers a message.

    `run_blocking` makes the call that blocks until all ranks have connected.
    """
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if interface.name else ():
        os.environ.setdefault(variable, interface.name)
    port, descriptor = 0, None
    if rank == 0:  # Without a socket of ours, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in interface.address else socket.AF_INET
        listener = socket.create_server((interface.address, 0), family=family)
        port, descriptor = listener.getsockname()[1], listener.detach()
    addresses = exchange(json.dumps([interface.address, port]).encode())
    host, port = json.loads(addresses[0])
    use_libuv = torch_internals.libuv_store_takes_a_socket()
    return run_blocking(
        lambda: dist.TCPStore(
            host, port, len(addresses), rank == 0, master_listen_fd=descriptor, use_libuv=use_libuv
        )
    )


def nccl_identity(device: torch.device) -> bytes:
    """Identify this rank's GPU as NCCL does. The result is empty if the rank can't use NCCL."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return b""
    # NCCL takes processes whose NCCL_HOSTID differs to be on different hosts.
    return f"{torch_internals.gpu_uuid(device)} {os.getenv('NCCL_HOSTID')}".encode()


def can_use_nccl(identities: list[bytes]) -> bool:
    """Return whether all ranks can use NCCL, which refuses two ranks on one GPU."""
    return len(set(identities) - {b""}) == len(identities)
