"""Databricks' name for hvrun's runner."""

from hvrun import HorovodRunner
