"""Horovod's import names for hvrun."""

from hvrun import _aliases
from hvrun._frontends.horovod_run import run

__version__ = "0.28.1"
_aliases.refuse_to_stand_in()
