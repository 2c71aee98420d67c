"""Decide when gradients are reduced: as `backward()` ends, or else when `step()` needs them."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

import torch

from hvrun._engine import runtime
from hvrun._engine.gradients import Gradient, Gradients
from hvrun._engine.group import Group
from hvrun._engine.process_sets import ProcessSet, group_of
from hvrun._errors import PeerError
from hvrun._transport.arithmetic import Average, Sum
from hvrun.torch._slots import Packing, Slot

_ALTERED = (
    "Gradients were changed before they had been reduced, as this step came after fewer passes "
    "than backward_passes_per_step. If that was clipping, it saw one rank's gradients only: "
    "call optimizer.synchronize() before it."
)


class Reducer:
    """Watches one optimizer's parameters."""

    def __init__(self, process_set: ProcessSet, packing: Packing, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self.passes = 0
        self._process_set = process_set
        self._packing = packing
        self._slots: list[Slot] = []
        self._pool = _Pool.of(group_of(process_set))
        self._restarted_after = self._pool.reductions

    def watch(self, parameter: torch.Tensor, name: str) -> None:
        if parameter.is_floating_point() or parameter.is_complex():
            pool = self._current_pool()
            self._slots.append(slot := Slot(parameter, name, self._packing, self._notice))
            pool.enrol(slot)

    def flush(self, again: bool = False) -> None:
        """Make sure that the gradients are reduced. With `again`, reduce them even if they are."""
        pool = self._current_pool()
        if any(slot.is_altered() for slot in pool.unreduced):
            warnings.warn(_ALTERED, stacklevel=2)
        # Without a backward pass here, the other ranks may still have had one.
        owed = again or pool.reductions == self._restarted_after
        chosen = []
        for slot in self._slots:
            if slot.reduced_in <= self._restarted_after and slot.is_altered():
                slot.take_as_local()  # the program has computed this one by itself
                chosen.append(slot)
            elif owed:
                chosen.append(slot)
        if owed or chosen or pool.unreduced:
            pool.reduce(chosen)
        self.passes = 0

    def restart(self, stepped: bool) -> None:
        """Begin the next step."""
        self.passes = 0
        pool = self._pool
        self._restarted_after = pool.reductions
        if stepped:
            pool.count_step()
        elif pool.unreduced:
            for slot in self._slots:
                pool.unreduced.pop(slot, None)

    def _notice(self, slot: Slot) -> None:
        # A model stays usable after shutdown, and after its process set has been removed.
        if runtime.active and self._process_set.process_set_id is not None:
            self._current_pool().notice(self, slot)

    def _current_pool(self) -> _Pool:
        group = group_of(self._process_set)
        if group is not self._pool.group:  # there has been another init
            self._pool = _Pool.of(group)
            self._restarted_after = self._pool.reductions
            for slot in self._slots:
                slot.reduced_in = 0
                self._pool.enrol(slot)
        return self._pool


class _Pool:
    """The gradients of all optimizers on one process set. They travel together, so the ranks
    needn't agree on which optimizers a backward pass has touched."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.reductions = 0
        self.unreduced: dict[Slot, None] = {}
        self._slots: weakref.WeakValueDictionary[str, Slot] = weakref.WeakValueDictionary()
        self._names: Counter[str] = Counter()
        self._steps: Counter[int] = Counter()  # by joins so far, after each of which ranks differ
        self._touched: set[Reducer] = set()
        self._queued: Callable[[], object] = lambda: None

    @classmethod
    def of(cls, group: Group) -> _Pool:
        shared = runtime.current().shared
        if (cls, group.key) not in shared:
            shared[cls, group.key] = cls(group)
        pool: _Pool = shared[cls, group.key]
        return pool

    def enrol(self, slot: Slot) -> None:
        self._names[slot.name] += 1
        count = self._names[slot.name]
        slot.key = slot.name if count == 1 else f"{slot.name} (in optimizer {count})"
        self._slots[slot.key] = slot

    def count_step(self) -> None:
        self._steps[self.group.joins] += 1

    def notice(self, reducer: Reducer, slot: Slot) -> None:
        self.unreduced[slot] = None
        # Autograd holds the callback for as long as the pass lasts, whether it fails or not.
        if self._queued() is None:
            callback = self._end_pass
            self._queued, self._touched = weakref.ref(callback), set()
            torch.autograd.Variable._execution_engine.queue_callback(callback)
        self._touched.add(reducer)

    def reduce(self, more: Iterable[Slot] = ()) -> None:
        slots = {s.key: s for s in (*self.unreduced, *more) if s.parameter.grad is not None}

        def supply(key: str, zero: Gradient) -> Gradient | None:
            if (slot := self._slots.get(key)) is None:
                return None
            slots[key] = slot
            return slot.supply(zero)

        steps = self._steps[self.group.joins]
        with torch.no_grad():
            own = {key: slot.pack() for key, slot in slots.items()}
            collective = Gradients(self.group, "gradients", own, supply, steps)
            collective.note = f" of step {steps + 1}"
            results: dict[str, Gradient] = collective.run()
            self.reductions += 1
            self.unreduced.clear()
            count = collective.contributors
            weights: dict[int, float] = {Sum: count, Average: count / self.group.size}
            for key, gradient in results.items():
                slots[key].unpack(gradient, weights.get(gradient.reduction.op, 1))
                slots[key].reduced_in = self.reductions

    def _end_pass(self) -> None:
        touched, self._touched, self._queued = self._touched, set(), lambda: None
        for reducer in touched:
            reducer.passes += 1
        if any(reducer.passes >= reducer.passes_per_step for reducer in touched):
            # One rank may go on alone with a pass that leads to no step, as for a saliency map.
            # If a step does follow, it raises this error again.
            with contextlib.suppress(PeerError):
                self.reduce()
