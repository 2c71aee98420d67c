"""The script that each of hvrun's own processes starts from, where hvrun is installed or not."""

import importlib
import os
import sys

AGENT = "hvrun._launch.agent"


def command(module: str, python: str = "") -> list[str]:
    """Return the command that calls a module's `main`."""
    return [python or sys.executable, "-u", __file__, module]


def _run(module: str) -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    # Bind the name hvrun to this copy, and leave the order of all else alone.
    sys.path[:] = [os.path.dirname(here), *(entry for entry in sys.path if entry != here)]
    importlib.import_module("hvrun")
    sys.path.append(sys.path.pop(0))
    importlib.import_module(module).main()


if __name__ == "__main__":
    _run(sys.argv.pop(1))
