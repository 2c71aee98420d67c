"""Measure each rank's memory while it trains a large model: DDP beside ZeRO's three stages.

Tensor bytes are those of all live tensor storage in the rank just before a step, when the weights,
the gradients and Adam's state all exist. Peak RSS is the kernel's figure for the whole process.
"""

import argparse
import contextlib
import gc
import io
import statistics
import tempfile
import time

import horovod.torch as hvd
import torch
from torch import nn

from hvrun import HorovodRunner

MIB = 1 << 20


def tensor_bytes() -> int:
    """Count each byte once, however many tensors view it."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    gradients = [each.grad for each in tensors if each._base is None and each.is_leaf]
    tensors += [each for each in gradients if type(each) is torch.Tensor]
    storages = (each.untyped_storage() for each in tensors if not each.is_meta)
    total = end = 0
    for start, stop in sorted((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages):
        total, end = total + max(0, stop - max(start, end)), max(end, stop)
    return total


def peak_rss() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def train(way: str, layers: int, width: int, steps: int) -> list[tuple[float, ...]]:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)]
    model: nn.Module = nn.Sequential(*blocks)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    if way == "DDP":
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    torch.manual_seed(hvd.rank())
    inputs, targets = torch.randn(2, 8, width)
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        if len(seconds) == steps - 1:
            held = tensor_bytes()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    return hvd.allgather_object((held, peak_rss(), statistics.median(seconds[1:-1]), loss.item()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=13)
    parser.add_argument("--width", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=6)
    options = vars(parser.parse_args())
    ranks = options.pop("ranks")
    count = options["layers"] * options["width"] * (options["width"] + 3)
    print(
        f"{count / 1e6:.1f} million parameters, Adam, {ranks} ranks; the largest rank's figures\n"
    )
    print("| | Tensors, MiB | Peak RSS, MiB | RSS / DDP's | Step, s |\n|---|---:|---:|---:|---:|")
    baseline = None
    for way, zero in {
        "DDP": None,
        "No ZeRO": None,
        "Stage 1": 1,
        "Stage 2": 2,
        "Stage 3": 3,
    }.items():
        with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
            figures = HorovodRunner(np=-ranks, zero=zero, log_dir=logs).run(
                train, way=way, **options
            )
        held, peak, seconds, loss = map(max, zip(*figures, strict=True))
        baseline = baseline or (peak, loss)
        if abs(loss - baseline[1]) > 1e-4:
            raise AssertionError(f"{way} ends with the loss {loss}, and DDP with {baseline[1]}")
        cells = f"{held / MIB:,.0f} | {peak / MIB:,.0f} | {peak / baseline[0]:.2f} | {seconds:.2f}"
        print(f"| {way} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
