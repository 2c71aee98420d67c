"""Hand gradients to a DeepSpeed engine, and reach this rank's pieces of the reduced ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hvrun.torch._zero.pieces import Piece


class Reduced:
    def __init__(self, engine: Any, parameters: list[Any], located: list[Piece]) -> None:
        """`parameters` are DeepSpeed's, in the order of the user's optimizer."""
        self._engine, self._zero = engine, engine.optimizer
        self._parameters, self._located = parameters, located
        self._partitioned = engine.zero_optimization_stage() == 3
        self._offloaded = (
            self._zero.offload_optimizer if self._partitioned else self._zero.cpu_offload
        )
        self._exists = False

    @property
    def loss_scale(self) -> float:
        return float(self._zero.loss_scale)

    def feed(self, index: int, gradient: torch.Tensor | None) -> None:
        """At stages 1 and 2. Every rank feeds the same parameters in the same order."""
        parameter = self._parameters[index]
        parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient
        self._zero.process_gradients(parameter, 0)

    def finish(self) -> None:
        """Reduce the rest of what has been fed, and add it all to the pieces."""
        self._engine.allreduce_gradients()
        self._zero.backward_epilogue()
        self._exists = True

    def step(self) -> None:
        """Use up the gradients. If they have overflowed, no step is taken."""
        if self._offloaded:  # DeepSpeed measured them on their way out, before any edit
            norms = self._zero.norm_for_param_grads
            for index, parameter in enumerate(self._parameters):
                if buffers := self._buffers(index):
                    norms[self._zero.get_param_id(parameter)] = buffers[0].norm()
            self._zero.local_overflow = False
        self._engine.step()
        self._exists = False

    def read(self, index: int) -> torch.Tensor:
        buffers = self._buffers(index) or [self._located[index].master[:0]]
        return buffers[0].float() if self.loss_scale == 1 else buffers[0].float() / self.loss_scale

    def edit(self, index: int, change: Callable[[torch.Tensor], object]) -> None:
        if buffers := self._buffers(index):
            values = self.read(index)
            change(values)
            if self.loss_scale != 1:
                values *= self.loss_scale
            for buffer in buffers:
                buffer.copy_(values)

    def _buffers(self, index: int) -> list[torch.Tensor]:
        """Return where the step reads the piece, and where the next pass adds to it."""
        zero, parameter, piece = self._zero, self._parameters[index], self._located[index]
        if not (self._exists and len(piece.working)):
            return []
        buffers = []
        if self._offloaded:
            if parameter.is_cuda:
                torch.cuda.synchronize(parameter.device)
            assert piece.flat is not None
            assert piece.flat.grad is not None
            buffers.append(piece.within(piece.flat.grad))
        if self._partitioned:
            partitions = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
            buffers.append(partitions[parameter.ds_id][: len(piece.working)])
        elif not self._offloaded:
            buffers.append(zero.averaged_gradients[0][parameter._index_in_param_group].view(-1))
        elif zero.accumulated_grads_in_cpu[0] is not None:
            buffers.append(zero._get_cpu_offload_accumulator_slice(parameter))
        return buffers
