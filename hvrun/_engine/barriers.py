"""The collectives that move no data: barrier and join."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hvrun._engine.collective import Collective
from hvrun._engine.matching import JOIN
from hvrun._transport.base import Transport

if TYPE_CHECKING:
    from hvrun._engine.group import Group


class Barrier(Collective):
    """With `terms`, it also makes sure that all ranks have been told the same thing."""

    kind = "barrier"

    def __init__(self, group: Group, name: str | None = None, terms: Any = None) -> None:
        super().__init__(group, name)
        self.terms = terms

    @classmethod
    def stand_in(cls, group: Group, terms: Any, device: str) -> Collective:
        return cls(group, None, terms)

    def execute(self, transport: Transport, particulars: dict[int, Any]) -> None:
        pass


class Join(Collective):
    """The result is the rank that joined last. Until then, this rank stands in for the others."""

    kind = JOIN

    def __init__(self, group: Group) -> None:
        super().__init__(group, None)

    @property
    def label(self) -> str:
        return "join"

    def execute(self, transport: Transport, particulars: dict[int, Any]) -> int:
        self.group.restart_counting()
        return self.group.ranks[list(particulars)[-1]]
