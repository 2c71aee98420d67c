"""The collectives that combine the ranks' values: allreduce and reducescatter."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hvrun._engine.adasum import adasum
from hvrun._engine.collective import Collective, describe_layout, layout
from hvrun._errors import HorovodInternalError, MismatchError
from hvrun._transport import arithmetic, staging
from hvrun._transport.arithmetic import Adasum, Array, Average, DType, Max, Min, Reduction, Sum
from hvrun._transport.base import Transport
from hvrun._transport.two_level import teams
from hvrun._transport.windows import shares

if TYPE_CHECKING:
    from hvrun._engine.group import Group

_MEANINGLESS = {"b": (Average, Adasum), "i": (Adasum,), "u": (Adasum,), "c": (Min, Max, Adasum)}


def check_reduction(group: Group, reduction: Reduction, arrays: Iterable[Array] = ()) -> None:
    op = reduction.op
    for array in arrays:
        if op in _MEANINGLESS.get(array.dtype.kind, ()):
            raise ValueError(f"{arithmetic.OP_NAMES[op]} is not defined for {array.dtype} tensors.")
    if op == Adasum and not group.is_global:
        raise NotImplementedError("Adasum works only on the global process set.")
    if op == Adasum and group.size.bit_count() != 1:
        raise NotImplementedError(f"Adasum needs a power of two of ranks, not {group.size}.")


@functools.lru_cache(maxsize=1024)
def _terms_of_one(dtype: DType, shape: tuple[int, ...], reduction: Reduction) -> Any:
    """Return None where `check_reduction` may have an objection."""
    if reduction.op not in (Average, Sum) or reduction.op in _MEANINGLESS.get(dtype.kind, ()):
        return None
    return (((arithmetic.dtype_name(dtype), shape),), *reduction)


def reduce_together(
    transport: Transport, group: Group, work: Sequence[tuple[Array, Array, Reduction]]
) -> None:
    """Reduce each source into its target, with one call for all that are of one kind."""
    if len(work) == 1 and work[0][2].op != Adasum:
        source, target, reduction = work[0]
        transport.allreduce([source.ravel()], [target.ravel()], reduction)
        return
    batches: dict[tuple[Reduction, str, bool], tuple[list[Array], list[Array]]] = {}
    latest = None
    for source, target, reduction in work:
        if (kind := (reduction, source.dtype, type(source))) != latest:
            key = reduction, arithmetic.dtype_name(source.dtype), isinstance(source, np.ndarray)
            (sources, targets), latest = batches.setdefault(key, ([], [])), kind
            if sources and source.dtype != sources[0].dtype:  # the two spellings of bfloat16
                source, target = source.view(sources[0].dtype), target.view(sources[0].dtype)
                latest = None
        sources.append(flat := source.ravel())
        targets.append(flat if target is source else target.ravel())
    for (reduction, _, on_host), (sources, targets) in batches.items():
        if reduction.op != Adasum:
            transport.allreduce(sources, targets, reduction)
        elif on_host:
            adasum(transport, group.index, teams(range(group.size)), sources, targets, reduction)
        else:
            # As Horovod does with NCCL, and so programs scale their rate by local_size() for it.
            copies = [cast(Any, source).to_host() for source in sources]
            adasum(transport, group.index, teams(group.hosts), copies, copies, reduction)
            for target, copy in zip(targets, copies, strict=True):
                target[:] = copy


class Allreduce(Collective):
    """The result is the list of reduced arrays, which with `in_place` are the given ones.

    It has no `execute`, since all allreduces of a round are done together.
    """

    kind = "allreduce"

    def __init__(
        self,
        group: Group,
        name: str | None,
        arrays: list[Array],
        reduction: Reduction,
        in_place: bool = False,
    ) -> None:
        super().__init__(group, name)
        if len(arrays) == 1:
            self.terms = _terms_of_one(arrays[0].dtype, arrays[0].shape, reduction)
        if self.terms is None:
            self.terms = (layout(arrays), *reduction)
            check_reduction(group, reduction, arrays)
        self.reduction = reduction
        self.sources = arrays
        self.targets = arrays if in_place else [np.empty_like(array) for array in arrays]
        if in_place and len(arrays) > 1:
            self.sources = _with_repeats_copied(arrays)

    @classmethod
    def describe(cls, terms: Any) -> str:
        return f"{Reduction(*terms[1:])} of {describe_layout(terms[0])}"

    @classmethod
    def stand_in(cls, group: Group, terms: Any, device: str) -> Collective:
        zeros = [staging.zeros(s, arithmetic.named_dtype(name), device) for name, s in terms[0]]
        return cls(group, None, zeros, Reduction(*terms[1:]), in_place=True)


def _with_repeats_copied(arrays: list[Array]) -> list[Array]:
    """A tensor that is listed twice, as tied weights are, must not be reduced twice over."""
    seen, sources = set(), []
    for array in arrays:
        place = array.ctypes.data if isinstance(array, np.ndarray) else array.address
        sources.append(np.copy(array) if place in seen else array)
        seen.add(place)
    return sources


class Reducescatter(Collective):
    """The result is the list of this rank's rows. `rows` asks for so many, not an even share."""

    kind = "reducescatter"

    def __init__(
        self,
        group: Group,
        name: str | None,
        arrays: list[Array],
        reduction: Reduction,
        rows: Sequence[int] | None = None,
    ) -> None:
        super().__init__(group, name)
        if reduction.op not in (Average, Sum):
            raise HorovodInternalError("reducescatter supports only the ops Sum and Average.")
        if any(array.ndim == 0 for array in arrays):
            raise ValueError("reducescatter needs a first dimension, and was given a scalar.")
        self.terms = (layout(arrays), *reduction)
        check_reduction(group, reduction, arrays)
        if rows is None:
            rows = [shares(len(array), group.size)[group.index] for array in arrays]
        self.particular = [int(count) for count in rows]
        self.reduction = reduction
        self._arrays = arrays

    @classmethod
    def describe(cls, terms: Any) -> str:
        return Allreduce.describe(terms)

    def execute(self, transport: Transport, particulars: dict[int, Any]) -> list[Array]:
        size, outputs = self.group.size, []
        for which, array in enumerate(self._arrays):
            rows = [particulars[member][which] for member in range(size)]
            if sum(rows) != len(array):
                raise MismatchError(f"{self.label}: the ranks want {rows} of {len(array)} rows.")
            width = math.prod(array.shape[1:])
            output = np.empty_like(array, shape=(rows[self.group.index], *array.shape[1:]))
            lengths = [count * width for count in rows]
            transport.reducescatter(array.ravel(), output.ravel(), lengths, self.reduction)
            outputs.append(output)
        return outputs
