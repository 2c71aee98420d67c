"""A loader's place in its epochs, and the saved form of it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_VERSION = 1


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0  # of this epoch, that have been handed out
    in_use: bool = False  # by an iteration, so that the next one belongs to the next epoch

    def upcoming(self) -> Position:
        """Return where a new iteration starts."""
        return Position(self.epoch + 1) if self.in_use else Position(self.epoch, self.batches)

    def save(self, layout: Mapping[str, Any]) -> dict[str, Any]:
        return {"version": _VERSION, "epoch": self.epoch, "batches": self.batches, **layout}

    @classmethod
    def load(cls, state: Mapping[str, Any], layout: Mapping[str, Any]) -> Position:
        """`layout` is all that decides which rows are in which batch."""
        if state.get("version") != _VERSION or not {"epoch", "batches", *layout} <= state.keys():
            raise ValueError(
                f"This is not a ParquetLoader's state of version {_VERSION}: {dict(state)}."
            )
        epoch, batches = int(state["epoch"]), int(state["batches"])
        changes = [
            f"{k} was {state[k]} and is {now}" for k, now in layout.items() if state[k] != now
        ]
        if not (changes and batches):
            return cls(epoch, batches)
        if batches >= state["epoch_batches"]:
            return cls(epoch, layout["epoch_batches"])
        warnings.warn(
            f"The loader was saved {batches} batches into epoch {epoch}, but {', '.join(changes)}. "
            "That epoch starts again, so some rows are seen twice and none is missed.",
            stacklevel=3,
        )
        return cls(epoch)
