"""Run Horovod and HorovodRunner code unchanged on today's PyTorch, TensorFlow and Spark."""

from hvrun._errors import RankError

__version__ = "0.1.0"
__all__ = ["RankError"]
