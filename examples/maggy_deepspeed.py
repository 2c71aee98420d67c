"""Train a model that is too large on purpose, through Maggy's API and DeepSpeed's ZeRO stage 2.

At the default width it has 310 million parameters. On a CPU, try `--width 10`.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import images
import torch
from maggy import experiment
from maggy.experiment_config import TorchDistributedConfig
from torch import nn

DEEPSPEED_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-3}},
    "fp16": {"enabled": True},
    "zero_optimization": {"stage": 2},
}


class CNN(nn.Sequential):
    def __init__(self, width: int = 1000) -> None:
        super().__init__(
            nn.Conv2d(1, width, 3),
            nn.ReLU(),
            nn.Conv2d(width, 3 * width, 5),
            nn.ReLU(),
            nn.Conv2d(3 * width, 3 * width, 5),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(3 * width * 18 * 18, 10),
        )


def peak_mib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def train_fn(module, hparams, train_set, test_set):
    from maggy.core.patching import MaggyPetastormDataLoader

    model = module(**hparams)
    for data in MaggyPetastormDataLoader(train_set, batch_size=4):
        scores = model(data["image"].half().view(-1, 1, 28, 28) / 255)
        loss = nn.functional.cross_entropy(scores, data["label"])
        model.backward(loss)
        model.step()
    print(f"Peak memory: {peak_mib():.0f} MiB")

    model.eval()
    hits = []
    with torch.no_grad():
        for data in MaggyPetastormDataLoader(test_set, batch_size=4):
            scores = model(data["image"].half().view(-1, 1, 28, 28) / 255)
            hits.append(scores.argmax(dim=1) == data["label"])
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1000, help="of the first convolution")
    parser.add_argument("--data", type=Path, help="a folder of IDX files, such as Fashion-MNIST")
    parser.add_argument("--rows", type=int, help="use only so many images")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:  # on a cluster, use one that all hosts can see
        train_set, test_set = images.write_parquet(options.data, Path(folder), options.rows)
        config = TorchDistributedConfig(
            name="zero",
            module=CNN,
            hparams={"width": options.width},
            train_set=train_set,
            test_set=test_set,
            backend="deepspeed",
            deepspeed_config=DEEPSPEED_CONFIG,
        )
        print(f"Test accuracy: {experiment.lagom(train_fn, config)['test result']:.3f}")
