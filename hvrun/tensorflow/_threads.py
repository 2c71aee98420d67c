"""Make TensorFlow report the thread counts that it takes from the environment."""

from __future__ import annotations

import contextlib
import os

import tensorflow as tf


def adopt_thread_counts() -> None:
    """A count that the program has set stays, and so do both once TensorFlow has started."""
    threading = tf.config.threading
    for kind, variable in (
        ("intra", "TF_NUM_INTRAOP_THREADS"),
        ("inter", "TF_NUM_INTEROP_THREADS"),
    ):
        count = os.environ.get(variable, "")
        if count.isdecimal() and not getattr(threading, f"get_{kind}_op_parallelism_threads")():
            with contextlib.suppress(RuntimeError):
                getattr(threading, f"set_{kind}_op_parallelism_threads")(int(count))


adopt_thread_counts()
