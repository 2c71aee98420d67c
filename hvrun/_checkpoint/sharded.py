"""Objects whose state is spread over the ranks, as under ZeRO, and how to get at the whole."""

from __future__ import annotations

import weakref
from typing import Any, Protocol


class Sharded(Protocol):
    """Every rank calls these together. The state is what the object would have if it were whole."""

    def gather(self) -> dict[str, Any] | None:
        """Return the whole `state_dict()` on rank 0, and None on the others."""

    def scatter(self, state: dict[str, Any] | None) -> None:
        """Load the whole state, which only rank 0 has. If it doesn't fit, raise on all ranks."""


registry: weakref.WeakKeyDictionary[Any, Sharded] = weakref.WeakKeyDictionary()
"""By the torch module or optimizer that the user holds."""
