"""Adapt libraries to a rank when the program imports them, since importing them early is slow."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ADAPTERS = {"deepspeed": "hvrun.torch._zero.engines"}
"""By library, the module whose `on_import` is given it."""


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _ADAPTERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        if loader is None:  # a mere folder of that name
            return None
        execute = loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(_ADAPTERS[name]).on_import(module)

        loader.exec_module = execute_and_adapt
        return spec
