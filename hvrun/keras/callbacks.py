"""Horovod's callbacks for Keras."""

from hvrun.keras._api import BestModelCheckpoint
from hvrun.keras._broadcasting import BroadcastGlobalVariablesCallback
from hvrun.keras._logging import LogCallback, ProgressCallback
from hvrun.keras._metrics import MetricAverageCallback
from hvrun.keras._schedules import LearningRateScheduleCallback, LearningRateWarmupCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "LogCallback",
    "MetricAverageCallback",
    "ProgressCallback",
]
