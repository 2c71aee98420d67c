"""Create torch.distributed's default process group among the ranks, for DeepSpeed and DDP."""

from __future__ import annotations

import ipaddress
import os
import socket

import torch
import torch.distributed as dist

from hvrun._engine import runtime
from hvrun._engine.objects import allgather_object


def create(device: torch.device) -> None:
    """Use NCCL where each rank has a GPU of its own, and otherwise Gloo."""
    if dist.is_initialized():
        return
    current = runtime.current()
    rank, size = current.placement.rank, current.placement.size
    host = current.link.local_host if current.link else "127.0.0.1"
    if ipaddress.ip_address(host).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    port, descriptor = 0, None
    if rank == 0:  # left to itself, the store would listen on every interface
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port, descriptor = listener.getsockname()[1], listener.detach()
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    hosts, ports, gpus = zip(*allgather_object((host, port, gpu), "default group"), strict=True)
    store = dist.TCPStore(hosts[0], ports[0], size, rank == 0, master_listen_fd=descriptor)
    backend = "nccl" if len(set(gpus) - {None}) == size else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
