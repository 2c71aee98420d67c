"""Convert between torch tensors and the engine's arrays, and make collectives differentiable.

The engine works on NumPy arrays. A dense CPU tensor is passed as a view of its memory where that is
possible, a CUDA tensor as a `DeviceArray`, and a sparse tensor as its values and indices.
`hvd.Compression`, which converts a tensor to a smaller type before it is sent, is here too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from hvrun._engine.api import derivatives
from hvrun._engine.api.bridge import Bridge
from hvrun._engine.api.derivatives import Builder
from hvrun._engine.api.options import Compressor, NoneCompressor
from hvrun._engine.api.process_sets import ProcessSet, communicator_of, global_process_set
from hvrun._engine.ops.collective import Collective
from hvrun._engine.ops.gradients import Gradient, Gradients
from hvrun._internals.torch import is_traced, sparse_indices, sparse_values
from hvrun._transport import device_array
from hvrun._transport.device_array import DeviceArray, to_array, to_tensor, view_of
from hvrun._transport.reduce_ops import Array, Average, Reduction, Sum

_P = ParamSpec("_P")
_R = TypeVar("_R")
_MAX_COPIED_BYTES = 1 << 16
_UNTRACEABLE = (
    "torch.jit.trace can't record an in-place or asynchronous collective, so a replay would skip "
    "it. Use the blocking form that returns a new tensor, or call it outside the traced function."
)


def eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep `torch.compile` from tracing a function.

    Decorating it with `torch.compiler.disable` would import the compiler, which takes a second.
    """
    is_compiling = torch.compiler.is_compiling

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_compiling():
            result: _R = torch.compiler.disable(function)(*args, **kwargs)
            return result
        return function(*args, **kwargs)

    return wrapper


class _TorchBridge(Bridge[torch.Tensor]):
    """The conversions that the engine's operations need. `Bridge` documents each method."""

    def read(self, tensor: torch.Tensor, for_writing: bool = False) -> Array:
        return to_array(_checked(tensor))

    def view(self, tensor: torch.Tensor, for_writing: bool = False) -> Array | None:
        try:
            if tensor.requires_grad and not for_writing and torch.is_grad_enabled():
                return None
            is_plain = self.device(tensor) == "cpu" and not torch.jit.is_tracing()
            return view_of(tensor) if is_plain else None
        except (AttributeError, RuntimeError):
            return None  # the value is no tensor, or has no memory of its own

    def expose(self, tensor: torch.Tensor, for_writing: bool = False) -> Array:
        if self.device(_checked(tensor)) != device_array.KIND:
            return to_array(tensor)
        array: Array = device_array.expose(tensor)
        return array

    def write(self, tensor: torch.Tensor, array: Array) -> None:
        shares_memory = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if isinstance(array, DeviceArray):
            array.for_program()
        elif not tensor.is_cpu:
            shares_memory = False
        if not shares_memory:
            with torch.inference_mode():  # as in Horovod, autograd doesn't see an in-place result
                tensor.data.copy_(_as_tensor(array))
            if isinstance(array, DeviceArray):  # the program may read it on another stream
                device_array.expose(tensor.new_empty(0)).for_program()

    def wrap(self, array: Array, like: torch.Tensor) -> torch.Tensor:
        tensor = _as_tensor(array)
        is_on_host = like.is_cpu and not isinstance(array, DeviceArray)
        return resizable(tensor) if is_on_host else tensor.to(like.device)

    def device(self, tensor: torch.Tensor) -> str:
        return "cpu" if tensor.is_cpu else tensor.device.type

    def run(self, build: Builder, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if is_traced() or (
            torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)
        ):
            return list(_DifferentiableCollective.apply(build, *tensors))
        return super().run(build, tensors)

    def prepare(self, *args: Any, **kwargs: Any) -> Collective:
        if is_traced():
            raise RuntimeError(_UNTRACEABLE)
        return super().prepare(*args, **kwargs)


def resizable(tensor: torch.Tensor) -> torch.Tensor:
    """Move a result out of NumPy's memory, which torch can't resize, unless the copy takes long."""
    return tensor.clone() if tensor.nbytes <= _MAX_COPIED_BYTES else tensor


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.layout is not torch.strided:
        raise ValueError(
            "This operation needs a dense tensor. For a sparse one, use sparse_allreduce_async."
        )
    return tensor


def _as_tensor(array: Array | DeviceArray) -> torch.Tensor:
    return array.for_program() if isinstance(array, DeviceArray) else to_tensor(array)


bridge = _TorchBridge()


class _DifferentiableCollective(torch.autograd.Function):
    """A collective as a node of autograd's graph. Its backward pass is another collective."""

    @staticmethod
    def forward(ctx: Any, build: Builder, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # A trace calls this function again at each replay, so it skips the bridge's refusal.
        collective = Bridge.prepare(bridge, build, list(tensors), tuple)
        outputs: tuple[torch.Tensor, ...] = collective.run()
        ctx.adjoint, ctx.inputs = derivatives.adjoint(collective), len(tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *bridge.run(ctx.adjoint, list(upstream[: ctx.inputs]))[: ctx.inputs]


def pack_sparse(tensor: torch.Tensor, reduction: Reduction) -> Gradient:
    """Convert a COO tensor, which need not be coalesced, to the engine's sparse form."""
    values, indices = sparse_values(tensor), sparse_indices(tensor).t()
    return Gradient(bridge.read(values), reduction, bridge.read(indices))


def unpack_sparse(gradient: Gradient, like: torch.Tensor) -> torch.Tensor:
    """Convert the engine's sparse form to a COO tensor with the shape and device of `like`."""
    assert gradient.indices is not None
    indices = bridge.wrap(gradient.indices, like).t().contiguous()
    values = bridge.wrap(gradient.values, like)
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=True)


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start reducing a COO tensor, and return a function that waits for the result.

    The result holds every rank's entries, and is not coalesced. Any op but Average acts as Sum.
    """
    if not tensor.is_sparse:
        raise ValueError(
            f"sparse_allreduce_async needs a sparse COO tensor, not one of layout {tensor.layout}."
        )
    if is_traced():
        raise RuntimeError(_UNTRACEABLE)
    # With the size in the key, and no zeros for an unknown key, different sizes are a mismatch.
    key = f"a sparse tensor of size {list(tensor.shape)}"
    own = {key: pack_sparse(tensor, Reduction(Average if op == Average else Sum))}
    collective = Gradients(communicator_of(process_set), name, own, lambda key, zero: None)
    collective.start()
    return lambda: unpack_sparse(collective.wait()[key], tensor)


class FP16Compressor(Compressor):
    """Sends floating-point tensors as float16."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: torch.dtype) -> torch.Tensor:
        return tensor.to(ctx)


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
