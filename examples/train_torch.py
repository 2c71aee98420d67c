"""Train a PyTorch classifier under HorovodRunner, then predict from its checkpoint."""

import argparse
import tempfile
from pathlib import Path

import images
import numpy as np
import torch
from sparkdl import HorovodRunner
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def train_fn(pixels: np.ndarray, labels: np.ndarray, checkpoint_path: str, epochs: int) -> None:
    import horovod.torch as hvd

    hvd.init()
    dataset = TensorDataset(torch.tensor(pixels), torch.tensor(labels))
    sampler = DistributedSampler(dataset, num_replicas=hvd.size(), rank=hvd.rank())
    loader = DataLoader(dataset, batch_size=64, sampler=sampler)

    model = build_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001 * hvd.size())
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs / 255), targets)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        mean_loss = hvd.allreduce(total / len(loader), name="loss")
        if hvd.rank() == 0:
            print(f"Epoch {epoch + 1}: loss {mean_loss:.3f}")
            torch.save(model.state_dict(), checkpoint_path)


def run(ranks: int, idx_folder: Path | None = None, epochs: int = 2) -> float:
    """Train with `np=ranks`, and return the accuracy on the test set."""
    (pixels, labels), (test_pixels, test_labels) = images.load(idx_folder)
    with tempfile.TemporaryDirectory() as folder:  # on a cluster, use one that all hosts can see
        checkpoint = f"{folder}/checkpoint.pt"
        runner = HorovodRunner(np=ranks, driver_log_verbosity="all")
        runner.run(
            train_fn, pixels=pixels, labels=labels, checkpoint_path=checkpoint, epochs=epochs
        )

        model = build_model()
        model.load_state_dict(torch.load(checkpoint))
    predictions = model(torch.tensor(test_pixels) / 255).argmax(dim=1).numpy()
    return float((predictions == test_labels).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--np", type=int, default=-2, help="below 0 local ranks, else on Spark")
    parser.add_argument("--data", type=Path, help="a folder of IDX files, such as Fashion-MNIST")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    print(f"Test accuracy: {run(options.np, options.data, options.epochs):.3f}")
