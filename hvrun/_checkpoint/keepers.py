"""For each kind of object, how its state gets into files and back."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hvrun._checkpoint import plain, states
from hvrun._checkpoint.sharded import Sharded

MODEL, OPTIMIZER, OTHER = range(3)
"""The order of restoring."""

# Keras comes first, since its models on the torch back end are torch modules too.
_ADAPTERS = {
    "keras": "hvrun.keras._keeper",
    "tf_keras": "hvrun.keras._keeper",
    "torch": "hvrun.torch._keeper",
    "deepspeed": "hvrun.torch._keeper",
}


class Keeper:
    """As it stands, for anything with `state_dict` and `load_state_dict`."""

    kind = "state"
    order = OTHER
    description = ""
    """If both the saved object and the restored one have one, they must be equal."""
    sharded: Sharded | None = None
    """If set, it takes the place of `state` and `load`."""
    for_torch = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def state(self) -> Any:
        return self.target.state_dict()

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def write(self, state: Any, stem: Path) -> None:
        """Write files whose names are the stem, a dot and a suffix."""
        states.write(state, stem, self.for_torch)

    def read(self, stem: Path) -> Any:
        return states.read(stem)


class ValueKeeper(Keeper):
    kind = "value"

    @property
    def is_mutable(self) -> bool:
        return isinstance(self.target, dict | list | set | np.ndarray)

    def state(self) -> Any:
        return self.target

    def write(self, state: Any, stem: Path) -> None:
        plain.write(state, stem)

    def load(self, state: Any) -> None:
        saved, given = _outline(state), _outline(self.target)
        if saved != given:
            raise ValueError(f"it was saved as {saved}, and is now {given}.")
        if isinstance(self.target, np.ndarray):
            self.target[...] = state
        elif isinstance(self.target, list):
            self.target[:] = state
        else:
            self.target.clear()
            self.target.update(state)


def keeper_for(target: Any, objects: Mapping[str, Any]) -> Keeper:
    """`objects` are all those of the call, among which an optimizer may find its weights."""
    packages = states.packages_of(target)
    for package, module in _ADAPTERS.items():
        if package in packages:
            keeper: Keeper | None = importlib.import_module(module).keeper_for(target, objects)
            if keeper:
                return keeper
    return Keeper(target) if is_stateful(target) else ValueKeeper(target)


def is_stateful(target: Any) -> bool:
    return hasattr(target, "state_dict") and hasattr(target, "load_state_dict")


def _outline(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} {list(value.shape)}"
    cls = next((cls for cls in (dict, list, set) if isinstance(value, cls)), type(value))
    return f"a {cls.__name__}"
