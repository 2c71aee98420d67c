"""Run a test on real GPUs, of which one is enough, or on a simulation of one on the CPU."""

import contextlib
import functools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hvrun.torch as hvd
from hvrun._engine.communicator import Communicator
from hvrun._transport import base, device_array, nccl, streams, tcp_store
from hvrun.numpy._bridge import NumpyBridge
from hvrun.torch import _reducer
from hvrun.torch._bridge import bridge
from hvrun.torch._zero import library
from support import cuda
from support.nccl import Group

ON_GPU = [pytest.mark.gpu]
needs_gpu = pytest.mark.gpu
_DEEPSPEEDS_OWN = "Freeing memory of DeepSpeed's stream"


def devices(*marks):
    """Run a test with `device` as "cuda", and with these marks as "cpu", for the simulation."""
    simulation = pytest.param("cpu", marks=[pytest.mark.simulated, *marks])
    return pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU), simulation])


def ranks_for_all(device):
    """Return a number of ranks that uses every GPU."""
    simulated_count = int(os.environ.get("SIMULATED_GPUS") or 3)
    return max(2, torch.cuda.device_count() if device == "cuda" else simulated_count)


def delay(gpu, seconds):
    """Keep the current stream of `torch.cuda` or its stand-in busy. Return an event after that."""
    if gpu is torch.cuda:
        torch.cuda._sleep(int(seconds * 2e9))  # in cycles
    else:
        ends_at = time.monotonic() + seconds
        gpu.current.blocked_until[gpu.current.tick()] = lambda: time.monotonic() > ends_at
    (event := gpu.Event()).record(gpu.current_stream())
    return event


@contextlib.contextmanager
def simulated(shared=False):
    """In a rank, make hvrun treat CPU tensors as those of a simulated GPU, and yield that GPU."""
    gpu, progress_loop = cuda.Gpu(), Communicator._progress_loop

    def checked_progress_loop(communicator):
        with cuda.Checked(gpu):
            progress_loop(communicator)

    def run_checked(rendezvous, function):
        def checked():
            with cuda.Checked(gpu):
                return function()

        return run_blocking(rendezvous, checked)

    def init_on_gloo(backend, **options):  # DeepSpeed's group has no stand-in.
        init_process_group("gloo", **options)

    run_blocking, init_process_group = base.Rendezvous.run_blocking, dist.init_process_group
    with contextlib.ExitStack() as patches:
        for home, name, value in [
            (device_array, "KIND", "simulated"),
            (bridge, "device", lambda tensor: "simulated"),
            (tcp_store, "nccl_identity", lambda device: b"%d" % (1 if shared else os.getpid())),
            (dist, "ProcessGroupNCCL", Group),
            (dist, "init_process_group", init_on_gloo),
            (Group, "gpu", gpu),
            (Group, "launches", []),
            (streams, "cuda", gpu),
            (nccl, "_own_stream", functools.cache(gpu.Stream)),
            (_reducer, "current_stream_handle", lambda device: id(gpu.current)),
            (torch.Tensor, "record_stream", lambda *args: gpu.record_stream(*args)),
            (base.Rendezvous, "run_blocking", run_checked),
            (Communicator, "_progress_loop", checked_progress_loop),
        ]:
            patches.enter_context(mock.patch.object(home, name, value, create=home is dist))
        with cuda.Checked(gpu), gpu.stream(gpu.Stream(name="the program's stream")):
            try:
                yield gpu
            finally:
                hvd.shutdown()  # NCCL must end while the GPU is still there.


@contextlib.contextmanager
def using(device, shared=False):
    """In a rank, send the device's tensors through NCCL, or as ranks that share a GPU do.

    Yield the simulated GPU, on which the body must not race, or None for a real one.
    """
    if device == "cpu":
        with simulated(shared) as gpu:
            yield gpu
        # DeepSpeed makes its stream wait for the program's before it allocates there again.
        found = {each for each in gpu.violations if not each.startswith(_DEEPSPEEDS_OWN)}
        assert not found, sorted(found)
        return
    count = torch.cuda.device_count()
    torch.cuda.set_device(0 if shared else hvd.local_rank() % count)
    if count < hvd.size() and not shared:
        # NCCL accepts one GPU twice if it believes that the ranks' hosts differ.
        os.environ["NCCL_HOSTID"] = f"host {os.getpid()}"
    yield None


def _deepspeed_on(gpu):
    """Have DeepSpeed use the simulated GPU's streams, and the config that a GPU gets."""
    patches = contextlib.ExitStack()
    if gpu:
        accelerator, fit = library.load().get_accelerator(), library.config_for_optimizer
        streams = {
            "Stream": property(lambda _: functools.partial(gpu.Stream, name="DeepSpeed's stream")),
            "Event": property(lambda _: gpu.Event),
            "current_stream": staticmethod(gpu.current_stream),
            "default_stream": staticmethod(lambda device=None, own=gpu.current: own),
            "stream": staticmethod(gpu.stream),
            "synchronize": staticmethod(gpu.synchronize),
            "is_synchronized_device": lambda _: False,
            "use_host_timers": lambda _: True,
        }
        patches.enter_context(mock.patch.multiple(type(accelerator), **streams))
        patches.enter_context(
            mock.patch.object(library, "config_for_optimizer", lambda c, on_cpu: fit(c, False))
        )
    return patches


def on_device(device, function, shared=False, with_numpy=False):
    """Return a function for the ranks that calls another under `using`."""

    def main(**kwargs):
        with using(device, shared) as gpu, contextlib.ExitStack() as patches:
            if with_numpy:
                patches.enter_context(_moving_arrays_to(device))
            if "HVRUN_ZERO" in os.environ:
                patches.enter_context(_deepspeed_on(gpu))
            return function(**kwargs)

    return main


def _moving_arrays_to(device):
    """Have `hvrun.numpy` hand the engine what `hvrun.torch` would for a tensor on the device."""
    index = torch.cuda.current_device() if device == "cuda" else None

    def expose(self, array, for_writing=False):
        tensor = torch.from_numpy(self.read(array, for_writing).copy())
        return bridge.expose(tensor.to(torch.device(device, index)))

    def wrap(self, array, like):
        if isinstance(array, device_array.DeviceArray):
            return array.for_program().to("cpu", copy=True).numpy()
        return array

    def write(self, target, array):
        target[...] = wrap(self, array, target)

    methods = {"view": lambda *_: None, "device": lambda *_: device_array.KIND}
    return mock.patch.multiple(NumpyBridge, expose=expose, wrap=wrap, write=write, **methods)
