"""Horovod's elastic API for `tf.keras`."""

from hvrun._elastic.retry import run
from hvrun.keras._committing import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from hvrun.keras._state import KerasState

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
