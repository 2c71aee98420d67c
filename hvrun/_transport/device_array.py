"""Torch tensors as the engine's arrays.

A tensor in host memory becomes a NumPy array on the same memory. A tensor on a GPU is wrapped in a
DeviceArray, which imitates as much of NumPy's interface as the engine uses.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hvrun._internals.torch import copy_each
from hvrun._transport import reduce_ops, streams
from hvrun._transport.reduce_ops import BFLOAT16, Array, DType, Reduction
from hvrun._transport.streams import Fence

KIND = "cuda"
"""The type of device whose tensors stay on it. Tests change it to simulate a GPU."""

_NAMES = ["bool", "complex64", "complex128", "float16", "float32", "float64"]
_NAMES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TO_TORCH = {np.dtype(name): getattr(torch, name) for name in _NAMES} | {BFLOAT16: torch.bfloat16}
_TO_NUMPY = {torch_dtype: dtype for dtype, torch_dtype in _TO_TORCH.items()}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided

Allocator = Callable[[Sequence[int], DType], "DeviceArray"]
"""Makes an array of a shape and dtype in the GPU memory of another framework."""

_last_used: torch.device | Allocator | None = None


class _Memory(ctypes.c_char * (1 << 48)):  # type: ignore[misc]
    """A buffer that begins at a tensor's data, and keeps the tensor's storage alive."""

    __slots__ = ("storage",)


HOST_MEMORY = memoryview(_Memory.from_address(0)).cast("B")
"""This process's bytes by their addresses. A slice of it keeps no tensor alive."""


def host_address(tensor: torch.Tensor) -> int:
    """Return where a plain, contiguous tensor on the host has its values, and for any other 0."""
    if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.layout is not _STRIDED:
        return 0
    is_as_stored = tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())
    return tensor.data_ptr() if is_as_stored else 0


def view_of(tensor: torch.Tensor) -> Array | None:
    """Return an array on a tensor's own memory, if it is a plain, contiguous tensor on the host.

    `tensor.numpy()` takes longer, and forbids resizing the storage for good.
    """
    if not (address := host_address(tensor)) or (dtype := _TO_NUMPY.get(tensor.dtype)) is None:
        return None
    memory = _Memory.from_address(address)
    memory.storage = tensor.untyped_storage()
    return np.ndarray(tensor.shape, dtype, memory)


def to_array(tensor: torch.Tensor) -> Array:
    """Return a dense tensor as a C-contiguous array, on its own memory where that is possible."""
    if (array := view_of(tensor)) is not None:
        return array
    dtype = numpy_dtype(tensor)
    tensor = tensor.detach()
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.resolve_conj().resolve_neg().contiguous().cpu()
    elif type(tensor) is torch.Tensor and (array := view_of(tensor)) is not None:
        return array
    elif not tensor.numel():
        tensor = tensor.clone()
    if dtype is BFLOAT16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def numpy_dtype(tensor: torch.Tensor) -> DType:
    if tensor.dtype not in _TO_NUMPY:
        raise ValueError(f"Tensor type {tensor.dtype} is not supported.")
    return _TO_NUMPY[tensor.dtype]


def expose(tensor: torch.Tensor) -> Any:
    """Wrap a tensor on a GPU in a DeviceArray, on its own memory where that is possible."""
    note_use(tensor.device)
    return DeviceArray(tensor.detach().resolve_conj().resolve_neg().contiguous())


def note_use(memory: torch.device | Allocator) -> None:
    """Remember where the program keeps its tensors, for `zeros`."""
    global _last_used
    _last_used = memory


def zeros(shape: Sequence[int], dtype: DType, named: int, current: int) -> Any:
    """Return zeros on the `named` GPU, or else where the program's last tensor was.

    If it has had none, they are on the `current` GPU. An index of -1 stands for no GPU.
    """
    place = _last_used or (KIND if current < 0 else torch.device("cuda", current))
    if named in range(torch.cuda.device_count()):
        place = torch.device("cuda", named)
    if callable(place):
        return place(shape, dtype).zeroed()
    return DeviceArray(torch.zeros(shape, dtype=_TO_TORCH[dtype], device=place))


class DeviceArray:
    """A contiguous tensor on a GPU, with the `Fence` of its last write. Its views share that."""

    allocate: Allocator | None = None
    """Makes the arrays that are like this one or its views, if torch must not."""

    def __init__(self, tensor: torch.Tensor, base: DeviceArray | None = None) -> None:
        """Without a base, the tensor is ready once the current stream's queued work is done."""
        self.dtype = numpy_dtype(tensor)
        self.shape = tuple(tensor.shape)
        self.ndim, self.itemsize = tensor.ndim, tensor.itemsize
        self.device, self.kind = tensor.device, KIND
        self._tensor = tensor
        self.fence: Fence = Fence.after_queued_work(self.device) if base is None else base.fence
        self._whole = None if base is None else base.whole

    @property
    def whole(self) -> DeviceArray:
        """The array that this one is a view of, or else this one."""
        return self if self._whole is None else self._whole

    @property
    def size(self) -> int:
        return self._tensor.numel()

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    @property
    def address(self) -> int:
        return self._tensor.data_ptr()

    def on_current_stream(self) -> torch.Tensor:
        """Make the current stream wait for the tensor, and return the tensor."""
        self.fence.wait()
        return self._tensor

    def for_program(self) -> torch.Tensor:
        """Return the tensor once the program may use it. See `Fence.hand_over`."""
        self.fence.hand_over()
        return self._tensor

    def to_host(self) -> Array:
        return to_array(self.on_current_stream().to("cpu", copy=True))

    def copy_parts(self, parts: Sequence[Any], targets: Sequence[Any]) -> None:
        """Copy views of this array to their targets, in one kernel. Wait even if there are none."""
        self.fence.wait()
        copy_into(targets, [part._tensor for part in parts])

    def scale_from(self, source: Any, factor: float) -> None:
        """Do `reduce_ops.scale` into this array."""
        if factor == 1:
            self[...] = source
        elif self._tensor.is_floating_point():
            self._write(source.on_current_stream() * factor)
        else:
            values = source.to_host()
            reduce_ops.scale(values, factor, values)
            self[...] = values

    def reduce_from(self, parts: Sequence[Any], reduction: Reduction) -> None:
        """Do `Reduction.reduce` into this array."""
        if self._tensor.is_floating_point() and reduction.op <= reduce_ops.Sum:
            wide = torch.promote_types(self._tensor.dtype, torch.float32)
            total = torch.stack([part.on_current_stream() for part in parts]).sum(0, dtype=wide)
            self._write(total * reduction.factor(len(parts)))
        else:
            values = [part.to_host() for part in parts]
            reduction.reduce(values, values[0])
            self[...] = values[0]

    def reshape(self, shape: int | Sequence[int]) -> DeviceArray:
        # A contiguous tensor of one element or none may have any stride, which `view` can refuse.
        flat = self._tensor.as_strided((self._tensor.numel(),), (1,))
        return DeviceArray(flat if shape == -1 else flat.view(shape), self)

    def split(self, shapes: Sequence[Sequence[int]]) -> list[DeviceArray]:
        """Cut a flat array into views of these shapes."""
        parts = self._tensor.split(list(map(math.prod, shapes)))
        return [DeviceArray(p.view(shape), self) for p, shape in zip(parts, shapes, strict=True)]

    def is_split_into(self, parts: Sequence[DeviceArray]) -> bool:
        """Return whether the parts, in this order, are the whole of this array's memory."""
        *starts, end = itertools.accumulate((part.nbytes for part in parts), initial=self.address)
        return end == self.address + self.nbytes and all(
            part.address == start or not part.size
            for part, start in zip(parts, starts, strict=True)
        )

    def zeroed(self) -> DeviceArray:
        self._write(self._tensor.new_zeros(()))
        return self

    def ravel(self) -> DeviceArray:
        return self.reshape(-1)

    def view(self, dtype: Any) -> DeviceArray:
        return DeviceArray(self._tensor.view(_TO_TORCH[np.dtype(dtype)]), self)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Any) -> DeviceArray:
        return DeviceArray(self._tensor[rows], self)

    def __setitem__(self, rows: Any, values: Any) -> None:
        self[rows]._write(
            values.on_current_stream() if isinstance(values, DeviceArray) else to_tensor(values)
        )

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, kwargs: Any
    ) -> Any:
        """Implement the few NumPy functions that the engine calls on arrays."""
        if function is np.concatenate:
            return DeviceArray(
                torch.cat([part.on_current_stream().to(self.device) for part in args[0]])
            )
        if function is np.copy:
            copy = self._empty_like(self.shape, self.dtype)
            copy._write(self.on_current_stream())
            return copy
        if function in (np.empty_like, np.zeros_like):
            fresh = self._empty_like(kwargs.get("shape", self.shape), self.dtype)
            return fresh if function is np.empty_like else fresh.zeroed()
        return NotImplemented

    def _empty_like(self, shape: Sequence[int], dtype: DType) -> DeviceArray:
        if allocate := self.whole.allocate:
            return allocate(shape, dtype)
        fresh = DeviceArray(self._tensor.new_empty(shape, dtype=_TO_TORCH[dtype]))
        if fresh.fence.origin != self.fence.origin:
            # Another thread has allocated the output, but the program's stream will use it.
            # Torch's allocator must know that, or it could reuse the memory too early.
            fresh._tensor.record_stream(self.fence.origin)
            fresh.fence.origin = self.fence.origin
        return fresh

    def _write(self, values: torch.Tensor) -> None:
        with torch.inference_mode():  # As in Horovod, autograd does not see in-place collectives.
            self.on_current_stream().data.copy_(values)
        self.fence.record()


def fuse(parts: Sequence[DeviceArray], dtype: DType) -> list[DeviceArray]:
    """Return copies of the arrays in this dtype, which lie side by side in one new flat array."""
    flat = parts[0]._empty_like([sum(part.size for part in parts)], dtype)
    copies = flat.split([part.shape for part in parts])
    with streams.batch():
        copy_into(copies, [part.on_current_stream() for part in parts])
    return copies


def add_into(totals: Sequence[DeviceArray], parts: Sequence[DeviceArray]) -> None:
    with streams.batch():
        for total, part in zip(totals, parts, strict=True):
            total._write(total.on_current_stream() + part.on_current_stream().to(total.device))


def copy_into(targets: Sequence[Any], sources: Sequence[torch.Tensor]) -> None:
    """Write tensors of the current stream to DeviceArrays, unless they are in place already."""
    outputs = [target.on_current_stream().data for target in targets]
    if any(a.data_ptr() != b.data_ptr() for a, b in zip(outputs, sources, strict=True)):
        with torch.inference_mode():  # As in Horovod, autograd does not see in-place collectives.
            copy_each(outputs, tuple(sources))
    for target in targets:
        target.fence.record()
