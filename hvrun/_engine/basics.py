"""The part of Horovod's API that is the same in every framework and involves no tensor."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence

from hvrun._engine import process_sets as sets
from hvrun._engine import runtime
from hvrun._engine.process_sets import ProcessSet


def init(
    comm: Iterable[int] | None = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Start, and wait until every rank has. Calling it again is harmless.

    Args:
        comm: None or all ranks. A subset needs MPI.
        process_sets: The sets to register, or "dynamic" to allow `add_process_set`.
    """
    dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    wanted = [] if dynamic else list(process_sets or ())
    static = [each for each in wanted if isinstance(each, ProcessSet)]
    if len(static) < len(wanted):
        raise ValueError(f"process_sets must be ProcessSets or 'dynamic', not {process_sets!r}.")
    if comm is not None and not isinstance(comm, Iterable):
        raise ValueError(f"comm must be None or a list of ranks, not {comm!r}: hvrun has no MPI.")
    was_active, current = runtime.active, runtime.start()
    try:
        if sorted(comm or ()) not in ([], list(current.sets[0])):
            raise ValueError("comm can't pick some of the ranks without MPI. Use a ProcessSet.")
        if not current.init_called:
            sets.register("init", static)
        elif unknown := [each for each in static if not sets.adopt(each)]:
            sets.register("init", unknown)
    except ValueError:
        if not was_active:
            current.close()
        raise
    current.init_called = True
    if dynamic:
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
        current.dynamic_sets = True


def shutdown() -> None:
    """Stop. Operations that need this rank fail on the others. `init` may be called again."""
    if runtime.active and sys.exc_info()[0]:  # from a `finally`: a failing rank waits for nobody
        runtime.active.close()
    elif runtime.active:
        runtime.active.leave(runtime.KEEP_ALL, final=False)


def is_initialized() -> bool:
    return runtime.active is not None


def rank() -> int:
    return runtime.current().placement.rank


def size() -> int:
    return runtime.current().placement.size


def local_rank() -> int:
    """Return this rank's index among those on its host."""
    return runtime.current().placement.local_rank


def local_size() -> int:
    return runtime.current().placement.local_size


def cross_rank() -> int:
    """Return this host's index among the hosts that have a rank with this local rank."""
    return runtime.current().placement.cross_rank


def cross_size() -> int:
    return runtime.current().placement.cross_size


def is_homogeneous() -> bool:
    """Return whether all hosts have equally many ranks."""
    return runtime.current().placement.homogeneous


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Have rank 0 record its operations in a new file."""
    current = runtime.current()
    if not current.settings.timeline:
        raise ValueError("start_timeline needs HOROVOD_TIMELINE to be set at init, as to DYNAMIC.")
    if current.is_rank_zero:
        current.timeline.open(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    runtime.current().timeline.close()


def gloo_built() -> bool:
    """Always true. Programs ask this to learn that they can run without MPI."""
    return True


def gloo_enabled() -> bool:
    """Always true, as under Horovod's Gloo controller, whichever transport moves the data."""
    return True


def mpi_built() -> bool:
    return False


def mpi_enabled() -> bool:
    return False


def mpi_threads_supported() -> bool:
    raise ValueError("MPI is not enabled.")


def nccl_built() -> int:
    """Return 0: GPU tensors travel through host memory."""
    return 0


def cuda_built() -> bool:
    return False


def rocm_built() -> bool:
    return False


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False
