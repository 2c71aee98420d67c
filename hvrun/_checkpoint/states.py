"""Store a `state_dict()`: in torch's format if it holds anything of torch's, or else plainly."""

from __future__ import annotations

import copy
import importlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hvrun._checkpoint import plain


def packages_of(instance: object) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(instance).__mro__}


def write(state: Any, stem: Path, for_torch: bool) -> None:
    found: set[str] = set()
    _map_leaves(state, lambda leaf: found.update(packages_of(leaf)))
    if not for_torch and "torch" not in found:
        plain.write(state, stem)
        return
    # torch's safe loader refuses NumPy's types. Its file gets Python's, and ours the originals.
    originals, positions = {}, itertools.count()

    def set_aside(leaf: Any) -> Any:
        position = next(positions)
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        originals[position] = leaf
        return leaf.item() if leaf.ndim == 0 and leaf.dtype.kind in "biufcU" else None

    _torch().write_file(_map_leaves(state, set_aside), Path(f"{stem}.pt"))
    if originals:
        plain.write(originals, stem)


def read(stem: Path) -> Any:
    if not (path := Path(f"{stem}.pt")).exists():
        return plain.read(stem)
    state = _torch().read_file(path)
    if not plain.exists(stem):
        return state
    originals, positions = plain.read(stem), itertools.count()
    return _map_leaves(state, lambda leaf: originals.get(next(positions), leaf))


def reducers(stem: Path) -> dict[type, Any]:
    """Return how to pickle this state's tensors so that their data stays out of the pickle."""
    return _torch().REDUCERS if Path(f"{stem}.pt").exists() else {}


def _torch() -> Any:
    return importlib.import_module("hvrun.torch._serialization")


def _map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_map_leaves(item, function) for item in tree)
    if not isinstance(tree, dict):
        return function(tree)
    # A copy keeps the attribute in which a module notes the versions of its layers.
    mapped = {} if isinstance(tree, defaultdict) else copy.copy(tree)
    mapped.clear()
    for key, item in tree.items():
        new_key = _map_leaves(key, function)
        mapped[new_key] = _map_leaves(item, function)
    return mapped
