"""Horovod's import names for hvrun."""

__version__ = "0.28.1"
