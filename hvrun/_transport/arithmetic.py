"""The arithmetic of a reduction, the same to the bit on every rank."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

Average: Final = 0
Sum: Final = 1
Adasum: Final = 2
Min: Final = 3
Max: Final = 4
Product: Final = 5
OP_NAMES = ("Average", "Sum", "Adasum", "Min", "Max", "Product")
_COMBINE: dict[int, np.ufunc] = {
    Average: np.add,
    Sum: np.add,
    Min: np.minimum,
    Max: np.maximum,
    Product: np.multiply,
}

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""NumPy has no such type, so this carries the bits. The one from ml_dtypes is accepted too."""


@functools.cache
def dtype_name(dtype: DType) -> str:
    name: str = "bfloat16" if dtype == BFLOAT16 else dtype.name
    if not (name == "bfloat16" or dtype.kind in "biufc") or not dtype.isnative:
        raise ValueError(f"Tensor type {dtype} is not supported: use numbers or booleans.")
    return name


def named_dtype(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


@functools.cache
def _is_half(dtype: DType) -> bool:
    return dtype_name(dtype) in ("float16", "bfloat16")


def widen(array: Array) -> Array:
    """Return a half type as float32, and any other as it is."""
    if not _is_half(array.dtype):
        return array
    if array.dtype == np.float16:
        return array.astype(np.float32)
    return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def store(values: Array, out: Array) -> None:
    """Convert into `out`: floats round to the nearest, integers are cut toward zero."""
    if dtype_name(out.dtype) != "bfloat16":
        np.copyto(out, values, casting="unsafe")
        return
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    np.copyto(out.view(np.uint16), np.where(np.isnan(values), 0x7FC0, rounded), casting="unsafe")


def scale(source: Array, factor: float, out: Array) -> None:
    if factor == 1:
        out[...] = source
    elif source.dtype.kind in "biu" or _is_half(source.dtype):
        store(widen(source) * factor, out)
    else:
        np.multiply(source, factor, out=out)


class Reduction(NamedTuple):
    op: int
    prescale: float = 1.0
    postscale: float = 1.0

    def __str__(self) -> str:
        scaled = f" (prescale {self.prescale:g}, postscale {self.postscale:g})"
        return OP_NAMES[self.op] + scaled * (self[1:] != (1, 1))

    def load(self, source: Array, out: Array) -> None:
        """Write this rank's contribution."""
        scale(source, self.prescale, out)

    def factor(self, size: int) -> float:
        """Return what the combination of `size` contributions is multiplied by."""
        return self.postscale / size if self.op == Average else self.postscale

    def fold(self, parts: Sequence[Array], out: Array) -> None:
        """Combine all ranks' contributions in rank order. `out` may be the first or second."""
        combine, size = _COMBINE[self.op], len(parts)
        if _is_half(out.dtype):
            store(functools.reduce(combine, map(widen, parts)) * self.factor(size), out)
        elif self.op == Average and out.dtype.kind in "iu":
            store(self._average_integers(parts), out)
        else:
            total = parts[0]
            for part in parts[1:]:
                total = combine(total, part, out=out)
            factor = self.factor(size)
            if factor != 1 or total is not out:
                scale(total, factor, out)

    def _average_integers(self, parts: Sequence[Array]) -> Array:
        size = len(parts)
        wide = np.uint64 if parts[0].dtype.kind == "u" else np.int64
        total: Array = functools.reduce(np.add, (part.astype(wide) for part in parts))
        if self.postscale != 1:
            return total * self.postscale / size
        quotient: Array = (total - np.fmod(total, size)) // size  # exact, unlike float64
        return quotient
