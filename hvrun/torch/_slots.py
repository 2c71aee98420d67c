"""One parameter's gradient, on its way to the other ranks and back.

A rank's `grad` is kept a share of the true gradient: reducing the ranks' shares gives it. An
average that all hold is such a share, so gradients can be reduced, added to and reduced again.
A sum has to be divided first, and `weight` says by how much.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hvrun._engine.compression import NoneCompressor
from hvrun._engine.gradients import Gradient
from hvrun._transport.arithmetic import Reduction
from hvrun.torch import _sparse
from hvrun.torch._bridge import bridge

_hooks = WeakIdKeyDictionary()
"""The handles of hvrun's hooks on each parameter, so that its newest optimizer can take it over."""


@dataclass(frozen=True)
class Packing:
    reduction: Reduction
    compression: Any
    sparse_as_dense: bool
    needs_sparse: bool  # the optimizer takes no dense gradient


class Slot:
    def __init__(
        self, parameter: torch.Tensor, name: str, packing: Packing, notify: Callable[[Slot], None]
    ) -> None:
        self.parameter = parameter
        self.name = name
        self.key = ""
        self.reduced_in = 0  # the number of the last reduction that it was part of
        self._packing = packing
        self._notify = notify
        self._weight = 1.0
        self._seen: tuple[Callable[[], object], int] = (lambda: None, 0)  # a grad and its version
        self._context: Any = None
        for handle in _hooks.pop(parameter, ()):
            handle.remove()
        self._handles = _hooks[parameter] = []
        # A frozen parameter takes no hook, but keeps one for when it thaws.
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        self._handles.append(parameter.register_post_accumulate_grad_hook(self._accumulated))
        parameter.requires_grad_(trainable)

    def is_altered(self) -> bool:
        """Has the program put values in the gradient since autograd or hvrun last did?"""
        grad, (seen, version) = self.parameter.grad, self._seen
        if grad is None or (grad is seen() and grad._version == version):
            return False
        return bool((grad._values() if grad.is_sparse else grad).any())

    def take_as_local(self) -> None:
        self._weight = 1.0

    def pack(self) -> Gradient:
        self._make_share()
        packing, grad = self._packing, self.parameter.grad
        assert grad is not None
        if grad.is_sparse and not packing.sparse_as_dense:
            return _sparse.to_gradient(grad.detach().coalesce(), packing.reduction)
        dense = grad.to_dense() if grad.is_sparse else grad
        compressed, self._context = packing.compression.compress(dense)
        return Gradient(bridge.read(compressed), packing.reduction)

    def supply(self, zero: Gradient) -> Gradient:
        """Take part in a reduction that only other ranks have a new gradient for."""
        parameter = self.parameter
        if parameter.grad is None:
            if zero.indices is not None:
                return zero
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if self._packing.needs_sparse else zeros
        return self.pack()

    def unpack(self, gradient: Gradient, weight: float) -> None:
        parameter, compression = self.parameter, self._packing.compression
        grad = parameter.grad
        if grad is None or gradient.indices is not None:
            parameter.grad = _sparse.from_gradient(gradient, parameter)
        elif compression is NoneCompressor and not grad.is_sparse:
            bridge.write(grad, gradient.values)
        else:
            dense = compression.decompress(bridge.wrap(gradient.values, grad), self._context)
            if grad.is_sparse:
                parameter.grad = dense.to_sparse(grad.sparse_dim())
            else:
                grad.data.copy_(dense)
        if weight != 1 and len(self._handles) == 1 and parameter.requires_grad:
            self._handles.append(parameter.register_hook(self._before_accumulating))
        self._weight = weight
        self._remember()

    def _accumulated(self, parameter: torch.Tensor) -> None:
        self._weight = 1.0
        self._remember()
        self._notify(self)

    def _remember(self) -> None:
        if (grad := self.parameter.grad) is not None:
            self._seen = weakref.ref(grad), grad._version

    def _before_accumulating(self, incoming: torch.Tensor) -> None:
        if self._make_share():
            self._notify(self)  # now, since torch.autograd.grad gets here and accumulates nothing

    def _make_share(self) -> bool:
        """Return whether the gradient had to change."""
        grad = self.parameter.grad
        if self._weight == 1 or grad is None or grad is not self._seen[0]():
            return False
        (grad._values() if grad.is_sparse else grad.data).div_(self._weight)
        self._weight = 1.0
        self._remember()
        return True
