"""Horovod's elastic API for TensorFlow."""

from hvrun._elastic.retry import run
from hvrun.tensorflow._elastic import TensorFlowKerasState, TensorFlowState

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]
