"""Run the operations that a round has matched, or fail them where the ranks disagree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hvrun._engine.barriers import Barrier, Join
from hvrun._engine.buckets import Bucket
from hvrun._engine.collective import Collective
from hvrun._engine.gradients import Gradients
from hvrun._engine.matching import Match
from hvrun._engine.reductions import Allreduce, Reducescatter, reduce_together
from hvrun._engine.transfers import Allgather, Alltoall, Broadcast
from hvrun._errors import MismatchError
from hvrun._transport.base import Transport
from hvrun._wording import name_ranks, tabulate

if TYPE_CHECKING:
    from hvrun._engine.group import Group

Outcomes = Sequence[tuple[Collective, Any]]
"""Operations that have ended together, each with its outcome or its MismatchError."""

_CLASSES = (
    Allgather,
    Allreduce,
    Alltoall,
    Barrier,
    Broadcast,
    Bucket,
    Gradients,
    Join,
    Reducescatter,
)
_KINDS: dict[str, type[Collective]] = {cls.kind: cls for cls in _CLASSES}
_TENSORS_SHOWN = 4
_OUT_OF_STEP = (
    "Between two optimizer steps, every rank must run backward() equally often, unless "
    "backward_passes_per_step covers all its passes; and all ranks must take the same steps."
)


def execute(
    group: Group, transport: Transport, matches: list[Match], own: Mapping[str, Collective]
) -> Iterator[Outcomes]:
    """Run what has been matched, or fail it where the ranks disagree."""
    agreed = []
    for match in matches:
        collective = own[match.name] if group.index in match.terms else None
        try:
            agreed.append((_agree(group, match, collective), match.particulars))
        except MismatchError as error:
            if collective:
                yield [(collective, error)]
    yield from execute_agreed(group, transport, agreed)


def execute_agreed(
    group: Group, transport: Transport, agreed: Sequence[tuple[Collective, dict[int, Any] | None]]
) -> Iterator[Outcomes]:
    """Each comes with the members' particulars, or with None if those are all this rank's own.

    Allreduces travel together.
    """
    work, fused, others = [], [], []
    for collective, particulars in agreed:
        collective.started = True
        if isinstance(collective, Allreduce):
            for which, source in enumerate(collective.sources):
                work.append((source, collective.targets[which], collective.reduction))
            fused.append((collective, collective.targets))
        else:
            others.append((collective, particulars))
    if fused:
        reduce_together(transport, group, work)
        yield fused
    for collective, particulars in others:
        particulars = particulars or dict.fromkeys(range(group.size), collective.particular)
        yield [(collective, _outcome(transport, collective, particulars))]


def _outcome(transport: Transport, collective: Collective, particulars: dict[int, Any]) -> Any:
    try:
        return collective.execute(transport, particulars)
    except MismatchError as error:
        return error


def _agree(group: Group, match: Match, collective: Collective | None) -> Collective:
    """Return this rank's side of the match: its own operation, or a stand-in if it has joined."""
    views = list(match.terms.values())
    unanimous = views.count(views[0]) == len(views)
    if collective and unanimous and len(views) == group.size:
        return collective
    cls = _KINDS[match.name.partition(".")[0]]
    label = collective.label if collective else match.name
    if not unanimous:
        mixed = len({device for device, _ in views}) > 1
        words = {
            group.ranks[member]: cls.describe(terms) + f" on {device}" * mixed
            for member, (device, terms) in match.terms.items()
        }
        table = tabulate(_only_differences(words))
        cure = f"\n{_OUT_OF_STEP}" if cls is Gradients else ""
        raise MismatchError(f"The ranks disagree on {label}:\n{table}{cure}")
    if issubclass(cls, (Allreduce, Barrier, Bucket, Gradients)):
        return collective or cls.stand_in(group, views[0][1], views[0][0])
    joined = [rank for member, rank in enumerate(group.ranks) if member not in match.terms]
    raise MismatchError(
        f"{label} is not supported while {name_ranks(joined)} waits in join(): "
        "a rank that has joined takes part only in allreduces and barriers."
    )


def _only_differences(views: dict[int, str]) -> dict[int, str]:
    """Shorten the views of many tensors, such as a model's, to where they first differ."""
    parts = {rank: view.split("; ") for rank, view in views.items()}
    longest = max(map(len, parts.values()))
    if longest <= _TENSORS_SHOWN:
        return views
    differing = (
        i for i in range(longest) if len({tuple(p[i : i + 1]) for p in parts.values()}) > 1
    )
    first = next(differing, 0)
    return {
        rank: f"{len(own)} tensors; from number {first + 1} on: "
        + ("; ".join(own[first : first + _TENSORS_SHOWN]) or "none")
        for rank, own in parts.items()
    }
