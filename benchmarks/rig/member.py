"""One rank of a team: it sleeps until it is asked to measure something."""

import contextlib
import importlib
import os
import sys
from multiprocessing.connection import Client


def serve(address: str, library: str) -> None:
    with Client(address) as connection, contextlib.suppress(EOFError):
        connection.send(os.getpid())
        while True:
            module, function, args = connection.recv()
            measure = getattr(importlib.import_module(f"rig.{module}"), function)
            connection.send(measure(library, *args))


if __name__ == "__main__":
    serve(*sys.argv[1:])
