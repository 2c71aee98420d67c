"""Horovod's import names for hvrun."""

from hvrun._aliases import refuse_to_stand_in
from hvrun._frontends.horovod_run import run

__version__ = "0.28.1"
refuse_to_stand_in()
