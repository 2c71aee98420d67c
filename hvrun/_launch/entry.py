"""The script that every agent and rank starts from, where hvrun is installed or not."""

import importlib
import os
import sys


def command(role: str) -> list[str]:
    return [sys.executable, "-u", __file__, role]


def _run(role: str) -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    root = os.path.dirname(os.path.dirname(here))
    # Bind the name hvrun to this copy, and leave the order of all else alone.
    sys.path[:] = [root, *(entry for entry in sys.path if entry != here)]
    importlib.import_module("hvrun")
    sys.path.append(sys.path.pop(0))
    importlib.import_module(f"hvrun._launch.{role}").main()


if __name__ == "__main__":
    _run(sys.argv[1])
