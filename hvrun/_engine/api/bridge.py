"""The adapter between a framework's tensors and the engine's arrays.

A framework implements `read`, `write` and `wrap`, and `Operations` then works on its tensors.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from hvrun._common.errors import HorovodInternalError
from hvrun._engine.api.derivatives import Builder
from hvrun._engine.ops.collective import Collective
from hvrun._transport.reduce_ops import Array

T = TypeVar("T")


class Bridge(abc.ABC, Generic[T]):
    """Converts tensors of type T to arrays and back, and runs collectives on them."""

    @abc.abstractmethod
    def read(self, tensor: T, for_writing: bool = False) -> Array:
        """Return a C-contiguous array, on the tensor's own memory where that is possible."""

    def view(self, tensor: T, for_writing: bool = False) -> Array | None:
        """Return the tensor's own memory, if it is on the host, contiguous and outside any graph.

        A call can then skip the conversion, the copy back, and the recording for autograd.
        Autograd never records a call in place, so `for_writing` admits a tensor in a graph.
        """
        return None

    def expose(self, tensor: T, for_writing: bool = False) -> Array:
        """Like `read`, but a tensor on a GPU may stay there, as a DeviceArray.

        Use it only for a collective whose tensors are on the same kind of device on all ranks.
        """
        return self.read(tensor, for_writing)

    @abc.abstractmethod
    def write(self, tensor: T, array: Array) -> None:
        """Copy an array from `read` or `expose` back into its tensor, unless they share memory."""

    @abc.abstractmethod
    def wrap(self, array: Array, like: T) -> T:
        """Return the array as a tensor on the same device as `like`."""

    def device(self, tensor: T) -> str:
        """Return the kind of device that holds the tensor."""
        return "cpu"

    def run(self, build: Builder, tensors: list[T]) -> list[T]:
        """Run a collective and return new tensors. A framework with autograd overrides this."""
        outputs: list[T] = self.prepare(build, tensors).run()
        return outputs

    def run_in_place(self, build: Builder, tensors: list[T]) -> list[T]:
        self.prepare(build, tensors, in_place=True).run()
        return tensors

    def prepare(
        self,
        build: Builder,
        tensors: list[T],
        to_result: Callable[[list[T]], Any] = list,
        in_place: bool = False,
    ) -> Collective:
        """Build a collective on the tensors. Its result is `to_result(list of output tensors)`."""
        array = self.view(tensors[0], in_place) if len(tensors) == 1 else None
        if array is not None:
            collective = build([array])
        else:
            collective = build([self.expose(tensor, in_place) for tensor in tensors])
            devices = {self.device(tensor) for tensor in tensors}
            if len(devices) > 1:
                raise HorovodInternalError(
                    f"A grouped operation mixes tensors on {' and '.join(sorted(devices))}. "
                    "Move them to one kind of device, or make a call for each kind."
                )
            collective.device = devices.pop() if devices else "cpu"
        if in_place and array is not None:
            collective.finish = lambda arrays: to_result(tensors)
            return collective
        own_finish = collective.finish

        def finish(arrays: list[Array]) -> Any:
            if in_place:
                for tensor, array in zip(tensors, arrays, strict=True):
                    self.write(tensor, array)
                return to_result(tensors)
            arrays = own_finish(arrays) if own_finish else arrays
            last = len(tensors) - 1  # An alltoall has more outputs than inputs.
            return to_result([self.wrap(a, tensors[min(i, last)]) for i, a in enumerate(arrays)])

        collective.finish = finish
        return collective
