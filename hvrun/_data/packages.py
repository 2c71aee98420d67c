"""Recognise the objects of optional packages, without importing them."""

from __future__ import annotations

import operator
import sys


def is_instance(value: object, module: str, *names: str) -> bool:
    """Import nothing: a module that isn't loaded has made no objects."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, operator.attrgetter(*names)(loaded))
