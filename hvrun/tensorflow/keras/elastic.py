"""Horovod's elastic API for `tf.keras`."""

from hvrun.keras.elastic import *  # noqa: F403
from hvrun.keras.elastic import __all__ as __all__
