"""The base class of all collective operations, and the two that move no data: barrier and join.

To add a collective, subclass Collective. Check the arguments and set `signature` and `metadata` in
the constructor, and move the data in `execute`. Callers use `run()`, or `start()` and `wait()`.
"""

from __future__ import annotations

import hashlib
import marshal
import math
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from hvrun._common.errors import MismatchError
from hvrun._transport.base import Transport
from hvrun._transport.reduce_ops import Array, Kernel, dtype_name

JOIN = "join"
"""Both the kind and the unique name of a join."""

Layout = tuple[tuple[str, tuple[int, ...]], ...]
"""The dtype and shape of each of a collective's arrays."""

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 64
_MIN_BYTES_TO_ALIGN = 1 << 16


class DeviceMismatchError(MismatchError):
    """The ranks agree on a collective, but not on the kind of device that holds its tensors."""


class CommunicatorLike(Protocol):
    """What a collective needs of `Communicator`, which is in a higher layer."""

    ranks: tuple[int, ...]
    """The global rank of each group rank."""
    hosts: list[str]
    """The host of each group rank."""
    group_rank: int
    """This process's group rank, which is its position in `ranks`."""
    size: int
    is_global: bool

    def group_rank_of_root(self, rank: int) -> int: ...

    def submit(self, collective: Collective, background: bool) -> None: ...

    def submit_blocking(self, collective: Collective) -> None: ...

    def wait(self, collective: Collective) -> None: ...

    def abandon(self, collective: Collective, error: BaseException) -> None: ...

    def end_join(self) -> None: ...


class CompletedCall(NamedTuple):
    """What a stall report needs of a collective that is over. It keeps no tensor alive."""

    created: float
    label: str


class Collective:
    """One rank's side of one operation. Constructing it checks the arguments and sends nothing.

    Its arrays must be C-contiguous. `signature` and `metadata` are sent with marshal, so they may
    hold only plain values, such as numbers, strings, tuples and lists.
    """

    # The request that negotiation sends to the other ranks.
    kind: ClassVar[str]
    signature: Any = None
    """What must be equal on all ranks, such as dtypes, shapes and the reduce op."""
    device = "cpu"
    """The kind of device that holds the caller's tensors. It must be equal on all ranks too.

    If the tensors are on several kinds, it lists the kind of each, with commas between them.
    """
    metadata: Any = None
    """What may differ among the ranks and all need to know, such as an allgather's row counts."""

    # What stall reports say about it.
    note = ""
    """Text that follows the name in the label, such as " of step 3"."""
    concurrent = False
    """Whether the caller is a graph that runs on during the wait, and so may still submit more."""
    may_wait_long = False
    """Whether a long wait is normal, and must not be reported as a stall."""
    overlapped = False
    """Whether it is started early, to overlap with computation, by a thread that will await it.

    The progress thread starts such a collective without waiting for the end of a burst.
    """
    ordered_with_torch = False
    """Whether all ranks reach it between the same two collectives of torch.distributed."""

    # Its progress and result.
    finish: Callable[[Any], Any] | None = None
    """Converts the output of `execute` to the result, on the thread that drives the round."""
    in_background = False
    """Whether the progress thread sees to its completion."""
    started = False
    """Whether negotiation is over, and the data have begun to move."""
    agreed_at = 0.0
    """When that was, for the timeline."""
    done = False
    result: Any = None
    error: BaseException | None = None

    def __init__(self, communicator: CommunicatorLike, name: str | None) -> None:
        check_name(name)
        self.communicator = communicator
        self.given_name = name
        self.name = ""  # At submission, the communicator sets the unique name that ranks match.
        self.created = time.monotonic()

    @property
    def label(self) -> str:
        """How messages refer to this collective, for example "allreduce 'loss'"."""
        name, communicator = self.given_name, self.communicator
        which = f"#{self.name.rpartition('.')[2]}" if name is None else repr(name)
        among = "" if communicator.is_global else f" in the process set {list(communicator.ranks)}"
        return f"{self.kind} {which}{self.note}{among}"

    @property
    def profiler_name(self) -> str:
        """The label without its counts, so that a profiler adds up the calls of all steps."""
        if self.kind == "bucket":
            return "allreduce bucket"
        kind = "allreduce" if self.kind == "gradients" else self.kind
        return f"{kind} {self.given_name}" if self.given_name else kind

    def summary(self) -> CompletedCall:
        return CompletedCall(self.created, self.label)

    @classmethod
    def describe(cls, signature: Any) -> str:
        """Put one rank's signature in words, for the error that reports a mismatch."""
        return str(signature)

    def execute(self, transport: Transport, metadata_by_rank: dict[int, Any]) -> Any:
        """Move the data, on all ranks together, and return the output.

        `metadata_by_rank` is keyed by group rank, and lacks the ranks that have joined. If this
        raises MismatchError, it must do so on every rank. Any other error ends the communicator.
        """
        raise NotImplementedError

    def execute_alike(self, transport: Transport) -> Any:
        """Do the same after a hit, where all ranks have this rank's metadata.

        The collectives of a training step override this, so that they cost nothing for each rank.
        """
        return self.execute(transport, dict.fromkeys(range(self.communicator.size), self.metadata))

    def run(self) -> Any:
        """Submit this collective, wait for it, and return its result."""
        try:
            self.communicator.submit_blocking(self)
            return self.wait()
        except BaseException as error:
            self.communicator.abandon(self, error)
            raise

    def start(self) -> None:
        """Submit this collective, to be completed in the background."""
        self.communicator.submit(self, background=True)

    def wait(self) -> Any:
        """Wait until this collective is done. Return its result, or raise its error."""
        if not self.done:
            self.communicator.wait(self)
        if self.error:
            raise self.error
        return self.result


class Plan(NamedTuple):
    """How to run a collective of one array again, if all ranks have the same metadata."""

    shape: tuple[int, ...] | None
    """The output's shape, or None if the output is the input itself."""
    combine: Kernel | None
    """Makes the output of all ranks' inputs, for inputs that are small enough to send inline."""
    move: Callable[[Transport, Array, Array], None]
    """Fills the output through the transport, given the input."""


class Transfer(Collective):
    """A collective that the response cache can repeat. Its result begins with its output."""

    @classmethod
    def of_one(
        cls, communicator: CommunicatorLike, name: str | None, array: Array, *options: Any
    ) -> Transfer:
        return cls(communicator, name, [array], *options)  # type: ignore[call-arg]

    def plan(self, like: Array) -> Plan:
        """Return the plan for arrays like this collective's only one. It keeps no array alive."""
        raise NotImplementedError


class Barrier(Collective):
    """Negotiation alone is the barrier. With a signature, it checks that the ranks agree on it."""

    kind = "barrier"

    def __init__(
        self, communicator: CommunicatorLike, name: str | None = None, signature: Any = None
    ) -> None:
        super().__init__(communicator, name)
        self.signature = signature

    @classmethod
    def for_joined_rank(
        cls, communicator: CommunicatorLike, signature: Any, device: str
    ) -> Collective:
        """Return what a rank that waits in `join` runs, when its peers run this collective."""
        return cls(communicator, None, signature)

    def execute(self, transport: Transport, metadata_by_rank: dict[int, Any]) -> None:
        pass


class Join(Collective):
    """Horovod's join. Until all ranks have joined, this rank adds zeros to the others' allreduces.

    The result is the global rank that joined last.
    """

    kind = JOIN

    def __init__(self, communicator: CommunicatorLike) -> None:
        super().__init__(communicator, None)

    @property
    def label(self) -> str:
        return "join"

    def execute(self, transport: Transport, metadata_by_rank: dict[int, Any]) -> int:
        self.communicator.end_join()
        return self.communicator.ranks[list(metadata_by_rank)[-1]]  # They are in order of arrival.


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"An operation's name must be a string or None, not {name!r}.")


def encode(value: Any) -> bytes:
    """Serialize plain values, so that equal values give equal bytes on all ranks."""
    return marshal.dumps(value, 2)  # Later versions also record which objects are shared.


def digest(value: Any) -> bytes:
    """Return a short hash of plain values, which is equal on all ranks if the values are."""
    return hashlib.sha256(encode(value)).digest()[:16]


def layout(arrays: list[Array], skip: int = 0) -> Layout:
    """Return the arrays' dtypes and shapes, without the first `skip` dimensions."""
    return tuple([(dtype_name(array.dtype), array.shape[skip:]) for array in arrays])


def describe_layout(arrays: Layout, ragged: bool = False) -> str:
    """Return text like "float32 [2, 3]". With `ragged`, a "*" stands for the first dimension."""
    shapes = (", ".join(["*"] * ragged + [str(n) for n in shape]) for _, shape in arrays)
    return "; ".join(f"{name} [{shape}]" for (name, _), shape in zip(arrays, shapes, strict=True))


def new_output(like: Array, shape: tuple[int, ...]) -> Array:
    """Allocate an array with the dtype and on the device of `like`. A large one is aligned.

    TensorFlow uses an aligned array as it is, and copies any other. And malloc often puts a block
    16 bytes past the end of the input, where memcpy is slow: see `_PAGE_OFFSET` in `shm.py`.
    """
    if not isinstance(like, np.ndarray):
        return np.empty_like(like, shape=shape)
    if (length := math.prod(shape) * like.itemsize) < _MIN_BYTES_TO_ALIGN:
        return np.empty(shape, like.dtype)
    block = np.empty(length + _ALIGNMENT, _BYTE)
    return np.ndarray(shape, like.dtype, block, _ALIGNMENT - block.ctypes.data % _ALIGNMENT)


def flat_bytes(array: Array) -> Array:
    """Return a view of a contiguous array's bytes."""
    return array.ravel().view(_BYTE)
