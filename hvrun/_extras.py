"""Import an optional package, or say which of hvrun's extras brings it."""

from __future__ import annotations

import importlib
import os
from typing import Any

_EXTRAS = {
    **dict.fromkeys(["PIL", "fsspec", "pandas", "pyarrow"], "data"),
    "deepspeed": "zero",
    "keras": "tensorflow",
    "mpi4py": "mpi",
    "pyspark": "spark",
    "tensorflow": "tensorflow",
    "tf_keras": "tf-keras",
    "torch": "torch",
}


def require(module: str, purpose: str) -> Any:
    """A package that is there but broken raises its own error."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in _EXTRAS:
            raise
        extra = _EXTRAS.get(module.partition(".")[0], _EXTRAS[missing])
        raise ModuleNotFoundError(
            f"{purpose} needs {missing}, which can't be imported. "
            f"Run `pip install 'hvrun[{extra}]'`.",
            name=error.name,
        ) from error


def wants_tf_keras() -> bool:
    """Return whether `tf.keras` means tf_keras, by TensorFlow's own rule."""
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
