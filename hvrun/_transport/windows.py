"""Pack small arrays together and cut large ones, into windows of a fixed size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hvrun._transport.arithmetic import Array

Piece = tuple[int, slice, slice]
"""Which array, the part of that array, and the part of the window."""


def plan(arrays: Sequence[Array], capacity: int) -> Iterator[tuple[list[Piece], int]]:
    """Yield each window's pieces and its length, in elements."""
    pieces: list[Piece] = []
    used = 0
    for index, array in enumerate(arrays):
        start, length = 0, len(array)
        while start < length:
            count = min(length - start, capacity - used)
            pieces.append((index, slice(start, start + count), slice(used, used + count)))
            start += count
            used += count
            if used == capacity:
                yield pieces, used
                pieces, used = [], 0
    if pieces:
        yield pieces, used


def packed(
    sources: Sequence[Array], targets: Sequence[Array], capacity: int
) -> Iterator[tuple[Array, Array]]:
    """Yield each window's source and a target to fill. Only packing several arrays costs copies."""
    if len(sources) == 1 and 0 < len(sources[0]) <= capacity:
        yield sources[0], targets[0]
        return
    for pieces, _length in plan(sources, capacity):
        if len(pieces) == 1:
            which, part, _ = pieces[0]
            yield sources[which][part], targets[which][part]
        else:
            window = np.concatenate([sources[which][part] for which, part, _ in pieces])
            yield window, window
            for which, part, place in pieces:
                targets[which][part] = window[place]


def shares(length: int, size: int) -> list[int]:
    """Divide a length into consecutive shares; the first ones are longer by one."""
    return [length // size + (index < length % size) for index in range(size)]


def cut(array: Array, lengths: Sequence[int]) -> list[Array]:
    parts, start = [], 0
    for length in lengths:
        parts.append(array[start : start + length])
        start += length
    return parts
