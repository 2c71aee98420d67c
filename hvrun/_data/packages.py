"""Recognise the objects of optional packages, and import those that reading Parquet needs."""

from __future__ import annotations

import importlib
import operator
import sys
from typing import Any


def is_instance(value: object, module: str, *names: str) -> bool:
    """Import nothing: a module that isn't loaded has made no objects."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, operator.attrgetter(*names)(loaded))


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which can't be imported. Run `pip install 'hvrun[data]'`."
        ) from error
