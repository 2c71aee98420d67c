"""Time an in-place float32 sum on local ranks: hvrun beside torch's Gloo and MPICH.

The contenders take turns in every round, as a shared machine's speed drifts by the minute. Gloo
runs in the same processes as hvrun. MPICH needs its own launcher, so each round starts two jobs.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

SIZES = [4**power for power in range(1, 14)]  # 4 B to 64 MiB
Timings = dict[str, list[list[float]]]  # by contender and size, the seconds of each call


def measure(
    calls: dict[str, Callable[[Any], object]], convert: Callable[..., Any], size: int
) -> Timings:
    timings: Timings = defaultdict(list)
    for nbytes in SIZES:
        array = np.empty(nbytes // 4, np.float32)
        tensor = convert(array)
        for name, call in calls.items():
            array[:] = 1
            call(tensor)
            if not (array == size).all():
                raise AssertionError(f"{name} summed {nbytes} bytes wrongly")
            array[:] = 0  # stays finite however often it is summed
            seconds = []
            for _ in range(3 + max(5, min(200, (16 << 20) // nbytes))):
                start = time.perf_counter()
                call(tensor)
                seconds.append(time.perf_counter() - start)
            timings[name].append(seconds[3:])
    return timings


def measure_hvrun_and_gloo() -> Timings:
    import horovod.torch as hvd
    import torch
    import torch.distributed as dist

    hvd.init()
    dist.init_process_group("gloo")
    calls = {"hvrun": lambda tensor: hvd.allreduce_(tensor, op=hvd.Sum), "Gloo": dist.all_reduce}
    timings = measure(calls, torch.from_numpy, hvd.size())
    dist.destroy_process_group()
    return timings


def measure_mpich() -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    calls = {"MPICH": lambda array: world.Allreduce(MPI.IN_PLACE, array)}
    timings = measure(calls, np.asarray, world.size)
    if world.rank == 0:
        print(json.dumps(timings))


def run_round(ranks: int) -> Timings:
    from hvrun import HorovodRunner

    with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
        runner = HorovodRunner(np=-ranks, env={"GLOO_SOCKET_IFNAME": "lo"}, log_dir=logs)
        timings = runner.run(measure_hvrun_and_gloo)
    mpiexec = os.path.join(os.path.dirname(sys.executable), "mpiexec")
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, "--as-mpi-rank"]
    return timings | json.loads(subprocess.check_output(command))


def print_table(rounds: list[Timings]) -> None:
    print("| Size | hvrun, µs | Gloo, µs | MPICH, µs | Gloo / hvrun | MPICH / hvrun |")
    print("|---:|---:|---:|---:|---:|---:|")
    for index, nbytes in enumerate(SIZES):
        hvrun, gloo, mpich = (
            1e6 * statistics.median(t for timings in rounds for t in timings[name][index])
            for name in ("hvrun", "Gloo", "MPICH")
        )
        unit = (nbytes.bit_length() - 1) // 10
        label = f"{nbytes >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"
        times = f"{hvrun:,.0f} | {gloo:,.0f} | {mpich:,.0f}"
        print(f"| {label} | {times} | {gloo / hvrun:.1f} | {mpich / hvrun:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--as-mpi-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_mpi_rank:
        measure_mpich()
    else:
        print_table([run_round(options.ranks) for _ in range(options.rounds)])
