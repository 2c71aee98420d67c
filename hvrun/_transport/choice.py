"""Choose a group's transport, and connect it."""

from __future__ import annotations

import importlib.util

from hvrun._control.messages import Notice
from hvrun._errors import HorovodInternalError
from hvrun._transport.base import Meeting, Transport
from hvrun._transport.shm import SharedMemory


def require_gloo(reason: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise HorovodInternalError(
            f"This job needs Gloo, as {reason}. Gloo comes with torch, whose CPU build will do: "
            "run `pip install 'hvrun[torch]'` on every host."
        )


def connect(meeting: Meeting, wanted: str) -> Transport:
    if wanted == "gloo":
        reason = "transport='gloo' asks for it"
    elif len({meeting.link.hosts[rank] for rank in meeting.ranks}) > 1:
        reason = "its ranks are on several hosts"
    else:
        try:
            return SharedMemory(meeting)
        except OSError as error:
            if wanted == "shm":
                raise HorovodInternalError(f"transport='shm' was asked for, but {error}") from None
            reason = str(error)
            meeting.link.send(Notice(f"Using Gloo, which is slower, because {reason}"))
    require_gloo(reason)
    from hvrun._transport.gloo import Gloo

    return Gloo(meeting)
