"""Tell Keras 3 from tf_keras, and choose the one that `tf.keras` means."""

from __future__ import annotations

import importlib
from typing import Any

from hvrun._extras import require, wants_tf_keras

keras: Any = require("tf_keras" if wants_tf_keras() else "keras", "horovod.keras")
"""Supplies the base classes. Optimizers and models of the other Keras are accepted too."""


def library_of(instance: object) -> Any:
    """Return the Keras that an object's class derives from, or None."""
    for cls in type(instance).__mro__:
        package, _, rest = cls.__module__.partition(".")
        if package in ("keras", "tf_keras") and rest.startswith("src."):
            return importlib.import_module(package)
    return None


def is_keras_3(library: Any) -> bool:
    return bool(library.__name__ == "keras")


def is_optimizer(instance: object) -> bool:
    if (library := library_of(instance)) is None:
        return False
    optimizers = library.optimizers
    if is_keras_3(library):
        return isinstance(instance, optimizers.Optimizer)
    return isinstance(instance, optimizers.Optimizer | optimizers.legacy.Optimizer)
