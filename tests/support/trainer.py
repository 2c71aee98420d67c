"""A Horovod script as users write them. It fails unless it trains what one process would."""

import copy
import json
import os
import socket

import horovod.torch as hvd
import torch
from torch import nn


def train(model, optimizer, ranks):
    for step in range(4):
        seeds = [torch.Generator().manual_seed(100 * step + rank) for rank in ranks]
        rows = torch.cat([torch.randn(4, 256, generator=seed).double() for seed in seeds])
        optimizer.zero_grad()
        nn.functional.mse_loss(model(rows), rows).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def main():
    hvd.init()
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))).double()  # fills buckets
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    twin = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    actual = train(model, optimizer, [hvd.rank()])
    expected = train(twin, torch.optim.Adam(twin.parameters()), range(hvd.size()))
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)
    assert all(torch.equal(other, actual) for other in hvd.allgather(actual[None]))
    place = socket.gethostname(), hvd.local_rank(), hvd.cross_size(), hvd.mpi_enabled()
    return hvd.allgather_object([*place, os.environ.get("HOROVOD_GLOO_IFACE")])


if __name__ == "__main__":
    places = main()
    if hvd.rank() == 0:
        print("places:", json.dumps(places))
