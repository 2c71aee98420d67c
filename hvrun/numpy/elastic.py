"""Horovod's elastic API, with no framework."""

from hvrun._elastic.retry import run
from hvrun._elastic.state import ObjectState, State

__all__ = ["ObjectState", "State", "run"]
