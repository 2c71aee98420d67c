"""Send Python objects between ranks."""

from __future__ import annotations

import hmac
import pickle
from typing import Any

import cloudpickle
import numpy as np

from hvrun._engine import runtime
from hvrun._engine.collective import Collective
from hvrun._engine.group import Group
from hvrun._engine.process_sets import ProcessSet, global_process_set, group_of
from hvrun._engine.transfers import Allgather, Broadcast, gather_rows
from hvrun._errors import HorovodInternalError
from hvrun._transport.arithmetic import Array
from hvrun._transport.base import Transport
from hvrun._transport.windows import cut

_SEAL_BYTES = 32


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's object on every rank. The root gets its own back, not a copy."""
    group = group_of(process_set)
    root = group.index_of_root(root_rank)
    sealed = _seal(obj) if group.index == root and group.size > 1 else np.empty(0, np.uint8)
    received = _BroadcastObject(group, name, sealed, group.ranks[root]).run()
    return obj if group.index == root else _unseal(received)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's object, in rank order."""
    return gather_objects(group_of(process_set), name, obj)


def gather_objects(group: Group, name: str | None, obj: Any, lockstep: bool = False) -> list[Any]:
    collective = _AllgatherObject(group, name, _seal(obj))
    collective.lockstep = lockstep
    return [_unseal(part) for part in collective.run()]


class _BroadcastObject(Collective):
    kind = Broadcast.kind

    def __init__(self, group: Group, name: str | None, sealed: Array, root: int) -> None:
        super().__init__(group, name)
        self.terms = ((("object", ()),), root)
        self.particular = len(sealed)
        self._sealed, self._root = sealed, group.index_of_root(root)

    def execute(self, transport: Transport, particulars: dict[int, Any]) -> Array:
        is_root = self.group.index == self._root
        buffer = self._sealed if is_root else np.empty(particulars[self._root], np.uint8)
        transport.broadcast([buffer], self._root)
        return buffer


class _AllgatherObject(Collective):
    kind = Allgather.kind

    def __init__(self, group: Group, name: str | None, sealed: Array) -> None:
        super().__init__(group, name)
        self.terms = (("object", ()),)
        self.particular = len(sealed)
        self._sealed = sealed

    def execute(self, transport: Transport, particulars: dict[int, Any]) -> list[Array]:
        lengths = [particulars[member] for member in range(self.group.size)]
        return cut(gather_rows(transport, self._sealed, lengths), lengths)


def _signature(data: bytes | memoryview) -> bytes:
    """Gloo's connections are not authenticated, so each pickle is."""
    link = runtime.current().link
    return hmac.new(b"objects:" + (link.secret if link else b""), data, "sha256").digest()


def _seal(obj: Any) -> Array:
    data = cloudpickle.dumps(obj)
    return np.frombuffer(_signature(data) + data, np.uint8)


def _unseal(sealed: Array) -> Any:
    data = sealed[_SEAL_BYTES:].data
    if not hmac.compare_digest(sealed[:_SEAL_BYTES].tobytes(), _signature(data)):
        raise HorovodInternalError("An object arrived that no rank of this job has sent.")
    return pickle.loads(data)
