"""Finish a round without negotiation when all ranks ask for the same thing.

Usually all ranks make the same calls in the same order. So each rank begins a round with an
*attempt*: it sends its message, and compares the others' messages with its own, byte for byte.

- On a **hit** they are identical. The ranks agree on names and signatures, and the data move at
  once. Every rank sees the same messages, so all ranks agree on whether they are identical.
- On a **miss**, the communicator passes the requests in the messages to the matcher.

A rank that is in `join` treats identical requests as a miss too (`may_hit`).
Its matcher then runs the same collectives as its peers do, in the same order.

Every round works this way, whether for one blocking collective of any kind or for a burst of async
ones. Only the message differs. `attempt_requests` encodes the requests afresh. The reductions that
a training loop repeats have a CachedResponse instead, which, as in Horovod's response cache, keeps
the work from one call for the next: the checks of the arguments, a digest of the signature, and an
eager exchange that sends a small array inline. Its message is an empty request list followed by the
digest. After a miss the other ranks parse only that list, and the caller submits the full request.
The other collectives of one array have a CachedResponse too, whose message is their full request.
"""

from __future__ import annotations

import marshal
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from hvrun._engine import negotiation
from hvrun._engine.negotiation import Outcomes, RequestsByRank
from hvrun._engine.ops.collective import (
    Collective,
    CommunicatorLike,
    Transfer,
    check_name,
    digest,
    encode,
    new_output,
)
from hvrun._engine.ops.gradients import Gradient, Gradients
from hvrun._engine.ops.reductions import Allreduce, Work, check_reduction, fused_allreduce
from hvrun._transport.base import EagerExchange, Transport
from hvrun._transport.chunks import cut
from hvrun._transport.reduce_ops import Adasum, Array, Reduction

_NO_REQUESTS = encode([])  # marshal ignores whatever follows the first value in a message.
_CACHED = b"cached"
_MAX_INLINE_TRANSFER_BYTES = 16 << 10
_CAPACITY = 512
_MAX_GENERATED_NAME_BYTES = 48
_MAX_GRADIENTS_MESSAGE_BYTES = 256

Attempt = Callable[..., RequestsByRank | None]
"""Exchanges the messages of one round.

On a hit it runs the collectives and returns None. On a miss it returns every rank's requests.
"""


class FastPathResult(NamedTuple):
    """What came of `Communicator.try_fast_path`."""

    tried: bool
    """Whether a round took place. If not, nothing has been sent or changed."""
    hit: bool
    """Whether all ranks sent the same message, so that the call is complete."""
    name: str = ""
    """After a miss, the unique name that the call was given. Its full request must reuse that."""


HIT = FastPathResult(tried=True, hit=True)
NOT_TRIED = FastPathResult(tried=False, hit=False)


class CachingCommunicator(CommunicatorLike, Protocol):
    """What this module needs of `Communicator`, which is in the layer above."""

    transport: Transport | None
    cached_responses: dict[Any, CachedResponse]

    def take_over(self, collective: Collective) -> None: ...

    def try_fast_path(
        self, collective: Collective, attempt: Attempt, *args: Any
    ) -> FastPathResult: ...


def attempt_requests(
    communicator: CachingCommunicator,
    collectives: list[Collective],
    complete: Callable[[Outcomes], None],
    may_hit: bool,
) -> RequestsByRank | None:
    """The Attempt for any collectives: one that blocks, or all that have been queued.

    A hit can't affect requests that wait in the matcher, since the names are new on every rank.
    Without `may_hit` this rank goes through the matcher even if its peers hit. That is safe,
    because the matcher then releases the same collectives in the same order.
    """
    transport = communicator.transport
    assert transport
    requests = [(each.name, (each.device, each.signature), each.metadata) for each in collectives]
    message = encode(requests)
    messages = transport.exchange(message)
    if not (may_hit and requests and messages.count(message) == len(messages)):
        return [requests if each == message else marshal.loads(each) for each in messages]
    agreed = [(each, None) for each in collectives]
    for outcomes in negotiation.execute_agreed(communicator, transport, agreed):
        complete(outcomes)
    return None


def allreduce(
    communicator: CachingCommunicator,
    name: str | None,
    source: Array,
    target: Array,
    reduction: Reduction,
) -> None:
    """Do a blocking allreduce of one host array, through its cached response if possible."""
    if name is not None:
        check_name(name)
    key = (name, source.dtype, source.shape, reduction)
    response = communicator.cached_responses.get(key) or _add(
        communicator, key, _CachedAllreduce, name, source, reduction
    )
    result = NOT_TRIED
    if response:
        result = communicator.try_fast_path(response, response.attempt, source, target)
    if result is not HIT:
        collective = Allreduce(communicator, name, [source], reduction, in_place=True)
        collective.name, collective.targets = result.name, [target]
        collective.run()


def transfer(
    communicator: CachingCommunicator,
    cls: type[Transfer],
    name: str | None,
    source: Array,
    *options: Any,
) -> Array:
    """Run any other blocking collective of one host array, and return its output."""
    if name is not None:
        check_name(name)
    key = (cls.kind, name, source.dtype, source.shape, options)
    response: Any = communicator.cached_responses.get(key) or _add(
        communicator, key, _CachedTransfer, cls, name, source, options
    )
    missed: list[Collective] = []
    try:
        if response:
            target = source if response.shape is None else new_output(source, response.shape)
            attempt = response.attempt
            if communicator.try_fast_path(response, attempt, source, target, missed) is HIT:
                return target
        outputs: list[Array] = (
            missed[0].wait() if missed else cls.of_one(communicator, name, source, *options).run()
        )
    except BaseException as error:
        for collective in missed:
            communicator.abandon(collective, error)
        raise
    return outputs[0]


def gradients(
    communicator: CachingCommunicator,
    name: str,
    own: dict[str, Gradient],
    step_metadata: Any,
    note: str,
) -> bool:
    """Try to reduce a step's gradients through their cached response. Return whether that worked.

    It works if all ranks have the same dense gradients, and the same `step_metadata`.
    If not, nothing has changed, and the caller must run a `Gradients` collective of this name.
    """
    specs, work = [], []
    for label, (values, reduction, indices, source) in sorted(own.items()):
        if indices is not None:
            return False
        specs.append((label, values.dtype, values.shape, type(values), reduction))
        work.append((values if source is None else source, values, reduction))
    key = (name, *specs)
    response = communicator.cached_responses.get(key) or _add(
        communicator, key, _CachedGradients, name, own
    )
    if not response:
        return False
    response.note = note
    return communicator.try_fast_path(response, response.attempt, encode(step_metadata), work).hit


def _add(
    communicator: CachingCommunicator, key: Hashable, cls: Callable[..., CachedResponse], *args: Any
) -> CachedResponse | None:
    """Make and cache a response. Return None if the transport is not connected."""
    if communicator.transport is None:
        return None
    # Messages hold digests and not positions in the cache, so each rank may evict as it likes.
    if len(communicator.cached_responses) >= _CAPACITY:
        communicator.cached_responses.clear()
    response = communicator.cached_responses[key] = cls(communicator, *args)
    return response


class CachedResponse(Collective):
    """A prepared way to run all calls that have one name and signature. It holds no tensor.

    It is a Collective only so that stall reports can show it as pending during its round.
    """

    def __init__(self, communicator: CachingCommunicator, name: str | None, signature: Any) -> None:
        super().__init__(communicator, name)
        assert communicator.transport
        self._transport = communicator.transport
        self.signature = signature
        self._header = _NO_REQUESTS + digest(signature)
        self._eager_exchange: EagerExchange | None = None

    def attempt(self, *args: Any) -> RequestsByRank | None:
        """The Attempt for one call, given that call's arrays."""
        raise NotImplementedError

    def _reduce_inline(self, like: Array, reduction: Reduction, max_message_bytes: int) -> None:
        reduce = reduction.kernel(like.dtype, self.communicator.size)
        self._eager_exchange = self._transport.eager_exchange(
            like, reduce, reduction.prescale, max_message_bytes
        )

    def _exchange_then_reduce(self, message: bytes, work: Work) -> RequestsByRank | None:
        """Attempt a call whose arrays can't be sent inline."""
        messages = self._transport.exchange(message)
        if messages.count(message) < len(messages):
            return _decode(messages)
        self.started, self.agreed_at = True, time.monotonic()
        fused_allreduce(self._transport, self.communicator, work)
        self.started = False
        return None


class _CachedAllreduce(CachedResponse):
    """The message ends in the call's unique name, which differs for each unnamed call."""

    kind = Allreduce.kind

    def __init__(
        self, communicator: CachingCommunicator, name: str | None, like: Array, reduction: Reduction
    ) -> None:
        checked = Allreduce(communicator, name, [like], reduction, in_place=True)
        super().__init__(communicator, name, checked.signature)
        self._reduction = reduction
        if reduction.op != Adasum:
            longest = len(self._header) + _MAX_GENERATED_NAME_BYTES + len(ascii(name))
            self._reduce_inline(like, reduction, longest)

    def attempt(self, source: Array, target: Array) -> RequestsByRank | None:
        message = self._header + self.name.encode("utf-8", "surrogatepass")
        if not self._eager_exchange:
            return self._exchange_then_reduce(message, [(source, target, self._reduction)])
        messages = self._eager_exchange(message, source, target)
        return None if messages is None else _decode(messages)


class _CachedTransfer(CachedResponse):
    """The message is the full request, since an allgather of unequal lengths misses every time.

    After a miss the real collective takes this one's place, and is negotiated in the same round.
    """

    def __init__(
        self,
        communicator: CachingCommunicator,
        cls: type[Transfer],
        name: str | None,
        like: Array,
        options: tuple[Any, ...],
    ) -> None:
        checked = cls.of_one(communicator, name, like, *options)
        super().__init__(communicator, name, checked.signature)
        vars(self)["kind"] = cls.kind
        self._take_over, self._class, self._options = communicator.take_over, cls, options
        self._request = (checked.device, checked.signature), checked.metadata
        self.shape, combine, self._move = checked.plan(like)
        if combine and like.nbytes <= _MAX_INLINE_TRANSFER_BYTES:
            longest = len(self._message()) + _MAX_GENERATED_NAME_BYTES + len(ascii(name))
            self._eager_exchange = self._transport.eager_exchange(like, combine, 1, longest)

    def attempt(
        self, source: Array, target: Array, missed: list[Collective]
    ) -> RequestsByRank | None:
        message = self._message()
        if self._eager_exchange:
            if (messages := self._eager_exchange(message, source, target)) is None:
                return None
        elif (messages := self._transport.exchange(message)).count(message) == len(messages):
            self.started, self.agreed_at = True, time.monotonic()
            self._move(self._transport, source, target)
            self.started = False
            return None
        real = self._class.of_one(self.communicator, self.given_name, source, *self._options)
        real.name, real.created = self.name, self.created
        missed.append(real)
        self._take_over(real)
        return _decode(messages)

    def _message(self) -> bytes:
        # The suffix keeps this from hitting an uncached request, which expects nothing inline.
        return encode([(self.name, *self._request)]) + _CACHED


class _CachedGradients(CachedResponse):
    """The message ends in the step metadata. Gradients that are few and small are sent inline."""

    kind = Gradients.kind

    def __init__(
        self, communicator: CachingCommunicator, name: str, own: dict[str, Gradient]
    ) -> None:
        for reduction in {gradient.reduction for gradient in own.values()}:
            check_reduction(communicator, reduction)
        specs = [(key, own[key].spec()) for key in sorted(own)]
        super().__init__(communicator, name, (name, specs))
        kinds = {(g.spec()[-1], g.values.dtype, g.reduction) for g in own.values()}
        if len(kinds) == 1:  # Only gradients of one kind can be fused into one payload.
            [(device, dtype, reduction)] = kinds
            if device == "cpu" and dtype.kind == "f" and reduction.op != Adasum:
                length = sum(gradient.values.size for gradient in own.values())
                like = np.broadcast_to(np.zeros((), dtype), length)  # This allocates no memory.
                self._reduce_inline(like, reduction, _MAX_GRADIENTS_MESSAGE_BYTES)

    @property
    def label(self) -> str:
        return super().label.replace(self.kind, Allreduce.kind, 1)

    def attempt(self, step_metadata: bytes, work: Work) -> RequestsByRank | None:
        message = self._header + step_metadata
        if not self._eager_exchange or len(message) > _MAX_GRADIENTS_MESSAGE_BYTES:
            return self._exchange_then_reduce(message, work)
        fused = np.concatenate([source for source, _, _ in work], axis=None)
        if (messages := self._eager_exchange(message, fused, fused)) is not None:
            return _decode(messages)
        parts = cut(fused, [target.size for _, target, _ in work])
        for (_, target, _), part in zip(work, parts, strict=True):
            target[...] = part.reshape(target.shape)
        return None


def _decode(messages: list[bytes]) -> RequestsByRank:
    return [marshal.loads(message) for message in messages]
