"""The keys under which the ranks match their gradients."""

from __future__ import annotations

import enum
import functools
import re
from collections import Counter
from typing import Any


class Pairing(enum.IntEnum):
    """How one rank's gradients are matched with another's, from the strictest way on."""

    NAMES = 0
    STEMS = 1  # Keras numbers its names, so a rank that has built one more model has others
    POSITIONS = 2


def name_of(source: Any) -> str:
    if not hasattr(source, "assign"):
        return "tensor"
    return str(getattr(source, "path", None) or source.name)


@functools.lru_cache(maxsize=64)
def keys_of(names: tuple[str, ...], pairing: Pairing) -> list[str]:
    if pairing is Pairing.POSITIONS:
        return [f"number {i + 1}" for i in range(len(names))]
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        key = re.sub(r"_\d+\b", "", name) if pairing is Pairing.STEMS else name
        seen[key] += 1
        keys.append(key if seen[key] == 1 else f"{key} ({seen[key]})")
    return keys
