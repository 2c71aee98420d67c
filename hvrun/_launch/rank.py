"""A rank's life: fetch the call from the driver, make it, and report how it ended."""

from __future__ import annotations

import atexit
import faulthandler
import linecache
import os
import signal
import sys
import traceback
from types import FrameType
from typing import Any

from hvrun._aliases import prefer_aliases
from hvrun._control import link
from hvrun._errors import PeerError
from hvrun._launch import adaptations, payload, processes
from hvrun._launch.agent import MODULES_VARIABLE, TICKET_DESCRIPTOR
from hvrun._launch.protocol import Call, Raised, RankHello, Returned, Ticket


def main() -> None:
    faulthandler.enable()
    ticket = Ticket.decode(os.read(TICKET_DESCRIPTOR, 4096))
    os.set_inheritable(TICKET_DESCRIPTOR, False)
    processes.die_with_writer(TICKET_DESCRIPTOR)
    channel = ticket.connect()
    channel.send(RankHello(ticket.index))
    call: Call = channel.receive()
    link.current = own_link = link.Link(channel, ticket.index, call.hosts, ticket.secret)
    _resemble_driver(call)

    definitions: list[Any] = []
    outcome: Returned | Raised
    try:
        function, kwargs, definitions = payload.unpack_call(call.pickle, call.parts)
        del call  # the pickle may be large
        result = function(**kwargs)
        if own_link.forked:
            os._exit(0)
        own_link.finish(result)
        outcome = Returned(payload.pack_result(result, definitions) if own_link.rank == 0 else b"")
    except BaseException as error:
        if own_link.forked:
            raise
        outcome = _describe(error, definitions)
        print(outcome.traceback, end="", file=sys.__stderr__)

    signal.signal(signal.SIGTERM, _exit_without_waiting)
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_DFL)  # so no handler runs twice
    own_link.send(outcome)
    # A rank that raised is never dismissed. Its exit would fail its peers and blur the cause.
    own_link.receive()


def _resemble_driver(call: Call) -> None:
    if call.folder:
        os.chdir(call.folder)
    carried = os.environ.pop(MODULES_VARIABLE, None)
    sys.path[:] = dict.fromkeys([*([carried] if carried else []), *call.path, *sys.path])
    sys.argv = call.argv
    prefer_aliases()
    adaptations.install()
    for filename, lines in call.sources.items():
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def _describe(error: BaseException, definitions: list[Any]) -> Raised:
    own_frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, own_frames))
    if isinstance(error, SystemExit):
        summary = f"called exit({error.code!r}) before its function returned"
    else:
        lines = traceback.format_exception_only(error)
        summary = "raised " + "".join(lines[-1:] if isinstance(error, SyntaxError) else lines)
    pickle = payload.pack_exception(error, definitions)
    return Raised(os.getpid(), summary.strip(), text, pickle, _is_peers_fault(error))


def _is_peers_fault(error: BaseException | None) -> bool:
    """Frameworks wrap the engine's errors in their own."""
    seen = set()
    while error and id(error) not in seen and not isinstance(error, PeerError):
        seen.add(id(error))
        error = error.__cause__
    return isinstance(error, PeerError)


def _exit_without_waiting(number: int, frame: FrameType | None) -> None:
    """Python waits for threads that never end before it runs `atexit`; go straight there."""
    atexit._run_exitfuncs()
    os._exit(0)
