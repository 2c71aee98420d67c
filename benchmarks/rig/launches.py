"""Time whole jobs that make one allreduce, from the call to its result."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from hvrun import HorovodRunner


def with_hvrun(np: int) -> float:
    def main() -> float:
        import horovod.torch as hvd
        import torch

        hvd.init()
        return hvd.allreduce(torch.ones(1), op=hvd.Sum).item()

    with tempfile.TemporaryDirectory() as logs:
        return _timed(lambda: HorovodRunner(np=np, log_dir=logs).run(main))


def with_torch_distributor() -> float:
    from pyspark.ml.torch.distributor import TorchDistributor

    def main() -> float:
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.ones(1))
        return total.item()

    return _timed(lambda: TorchDistributor(2, local_mode=False, use_gpu=False).run(main))


def bare_imports() -> tuple[float, float]:
    """Return when two processes have imported torch, and when they have exited too.

    A job ends only once its ranks have exited.
    """
    start, argv = time.perf_counter(), [sys.executable, "-uc", "import torch; print()"]
    with subprocess.Popen(argv, stdout=-1) as one, subprocess.Popen(argv, stdout=-1) as other:
        if not (one.stdout.readline() and other.stdout.readline()):
            raise RuntimeError("torch can't be imported.")
        imported = time.perf_counter()
    return imported - start, time.perf_counter() - start


def import_hvrun() -> float:
    code = "from time import perf_counter as now; t = now(); import hvrun; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


@contextlib.contextmanager
def spark() -> Iterator[None]:
    from pyspark.sql import SparkSession

    os.environ.update(
        SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, GLOO_SOCKET_IFNAME="lo"
    )
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.config("spark.ui.showConsoleProgress", "false").getOrCreate() as session:
        session.sparkContext.parallelize(range(2), 2).barrier().mapPartitions(list).collect()
        yield


def _timed(job: Callable[[], float]) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        total = job()
        seconds = time.perf_counter() - start
    if total != 2:
        raise AssertionError(f"Two ranks summed their ones to {total}.")
    return seconds
