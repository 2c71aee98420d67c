"""Train a Lightning autoencoder on MNIST digits: in one process, or under TorchDistributor.

This is code as it is written for PySpark's TorchDistributor, with hvrun's in its place. Only the
test loop goes further: it counts each image once, where Lightning's sampler would repeat some.
"""

import argparse
import tempfile

import images
import lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import hvrun
from hvrun import TorchDistributor


class AutoEncoder(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 784))
        self.total = self.seen = 0.0

    def loss(self, pixels: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.decoder(self.encoder(pixels)), pixels)

    def training_step(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.loss(pixels)

    def test_step(self, pixels: torch.Tensor) -> None:
        self.total += self.loss(pixels).item() * len(pixels)
        self.seen += len(pixels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.003)


class Digits(pl.LightningDataModule):
    def __init__(self, train_images, test_images) -> None:
        super().__init__()
        self.train_set, self.test_set = (torch.tensor(a) / 255 for a in (train_images, test_images))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(hvrun.shard(self.train_set), batch_size=32, shuffle=True)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(hvrun.shard(self.test_set, exact=True), batch_size=256)


def train(data: Digits, folder: str, epochs: int, per_task: int = 1, tasks: int = 1):
    model = AutoEncoder()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=per_task,
        num_nodes=tasks,
        strategy="ddp" if per_task * tasks > 1 else "auto",
        use_distributed_sampler=False,
        max_epochs=epochs,
        default_root_dir=folder,
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(model, datamodule=data)
    trainer.test(model, datamodule=data, verbose=False)
    loss = hvrun.weighted_mean(model.total / model.seen, model.seen)
    seen = trainer.strategy.reduce(torch.tensor(model.seen), reduce_op="sum")
    if trainer.is_global_zero:
        print(f"Tested on {seen:.0f} images in all, with a loss of {loss:.4f}.")
    return model, trainer.checkpoint_callback.best_model_path


def run(mode: str, epochs: int) -> float:
    """Return the test loss of the checkpoint, as the driver computes it."""
    (train_images, _), (test_images, _) = images.load(None)
    data = Digits(train_images, test_images)
    with tempfile.TemporaryDirectory() as folder:  # on a cluster, use one that all hosts can see
        if mode == "plain":
            model, path = train(data, folder, epochs)
        else:
            local = mode == "local"
            distributor = TorchDistributor(num_processes=2, local_mode=local, use_gpu=False)
            per_task, tasks = (2, 1) if local else (1, 2)
            model, path = distributor.run(train, data, folder, epochs, per_task, tasks)
        loaded = AutoEncoder.load_from_checkpoint(path)
    assert torch.equal(loaded.encoder[0].weight, model.encoder[0].weight)
    return loaded.loss(data.test_set).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["plain", "local", "cluster"], default="local")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    print(f"Test loss: {run(options.mode, options.epochs):.4f}")
