"""Small models and batches for comparing distributed training with one process."""

import horovod.torch as hvd
import torch
from torch import nn


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def batch(rank, index, rows=3):
    generator = torch.Generator().manual_seed(1000 * index + rank)
    return torch.randn(rows, 6, generator=generator, dtype=torch.float64).split([4, 2], dim=1)


def loss_of(model, ranks, index):
    """Return the loss on the joined batch of some ranks."""
    inputs, targets = map(torch.cat, zip(*(batch(rank, index) for rank in ranks), strict=True))
    return nn.functional.mse_loss(
        model(inputs.to(next(model.parameters()).dtype)).double(), targets
    )


def steps(model, optimizer, ranks, indices):
    for index in indices:
        optimizer.zero_grad()
        loss_of(model, ranks, index).backward()
        optimizer.step()
    return model


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_identical_on_all_ranks(tensor):
    for other in hvd.allgather(tensor[None]):
        assert torch.equal(other, tensor)


def compare(train, tolerance=1e-10):
    """Check that `train(wrap, ranks)` gives the same weights distributed as in one process."""
    actual = weights(train(hvd.DistributedOptimizer, [hvd.rank()]))
    expected = weights(train(lambda optimizer, *_, **__: optimizer, range(hvd.size())))
    assert_identical_on_all_ranks(actual)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
