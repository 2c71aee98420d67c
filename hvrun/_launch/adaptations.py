"""Adapt libraries to a rank when the program imports them, since importing them early is slow."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

_ADAPTERS = {"deepspeed": "hvrun.torch._zero.engines"}
"""By library, the module whose `on_import` is given it."""
_LARGE = {*_ADAPTERS, "keras", "tensorflow", "torch", "torch._dynamo"}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _LARGE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # other hooks keep their say
        # Before Python 3.12 a finder may have only `find_module`, as that of an old six does.
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        if not (spec := next(filter(None, specs), None)):
            return None
        loader = spec.loader
        if not isinstance(loader, SourceFileLoader):  # the only kind that is this module's alone
            return spec
        execute = loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            with _without_collections():
                execute(module)
            if name in _ADAPTERS:
                importlib.import_module(_ADAPTERS[name]).on_import(module)

        vars(loader)["exec_module"] = execute_and_adapt
        return spec


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A framework's import leaves next to no garbage, and looking for it takes a fifth longer."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
