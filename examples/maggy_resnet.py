"""Train a ResNet-50 on a Petastorm data set through Maggy's API, with plain data parallelism.

Every worker prints the same test accuracy: the true one, in which each row counts once.
"""

import argparse

import torch
from maggy import experiment
from maggy.experiment_config import TorchDistributedConfig
from torch import nn

import hvrun


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *convolution(inputs, width, 1),
            nn.ReLU(),
            *convolution(width, width, 3, stride),
            nn.ReLU(),
            *convolution(width, 4 * width, 1),
        )
        nn.init.zeros_(self.branch[-1].weight)  # each block starts as its shortcut
        reshapes = stride > 1 or inputs != 4 * width
        self.shortcut = nn.Sequential(
            *convolution(inputs, 4 * width, 1, stride) if reshapes else ()
        )

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return (self.branch(maps) + self.shortcut(maps)).relu()


class ResNet50(nn.Sequential):
    """After He, Zhang, Ren and Sun, "Deep Residual Learning for Image Recognition"."""

    def __init__(self, classes: int, channels: int = 3, width: int = 64) -> None:
        layers = [*convolution(channels, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        inputs = width
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * (width << stage)
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def to_tensors(row):
    image = torch.tensor(row["image"]) / 255
    image = image[None] if image.ndim == 2 else image.permute(2, 0, 1)
    return {"image": image, "label": int(row["label"])}


def make_train_fn(epochs: int, batch_size: int):
    def train_fn(module, hparams, train_set, test_set):
        from maggy.core.patching import MaggyPetastormDataLoader

        model = module(**hparams)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        train = MaggyPetastormDataLoader(train_set, batch_size, transform_spec=to_tensors)
        test = MaggyPetastormDataLoader(test_set, batch_size, transform_spec=to_tensors, exact=True)
        for epoch in range(epochs):
            model.train()
            for data in train:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(data["image"]), data["label"]).backward()
                optimizer.step()
            scheduler.step()

            model.eval()
            hits = 0
            with torch.no_grad():
                for data in test:
                    hits += (model(data["image"]).argmax(dim=1) == data["label"]).sum().item()
            accuracy = hvrun.weighted_mean(hits / max(test.rows, 1), test.rows)
            print(f"Epoch {epoch + 1}: test accuracy {accuracy:.3f}")
        return accuracy

    return train_fn


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_set", help="the path or URL of a data set with `image` and `label`")
    parser.add_argument("test_set")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--channels", type=int, default=3)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    options = parser.parse_args()
    config = TorchDistributedConfig(
        name="resnet",
        module=ResNet50,
        hparams={"classes": options.classes, "channels": options.channels, "width": options.width},
        train_set=options.train_set,
        test_set=options.test_set,
        backend="torch",
    )
    result = experiment.lagom(make_train_fn(options.epochs, options.batch_size), config)
    print(f"Test accuracy: {result['test result']:.3f}")
