"""Make `fit` begin an epoch at a later batch, for which Keras has no option.

The object that feeds `fit` its batches is a local variable there, so it is caught as it is made.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

from hvrun.keras import _hooks
from hvrun.keras._library import is_keras_3, library_of
from hvrun.keras._progress import Fit, fits


@functools.cache
def install(library: Any) -> None:
    _hooks.install(library)
    if is_keras_3(library):
        feeder = importlib.import_module("keras.src.trainers.epoch_iterator").EpochIterator
    else:
        feeder = importlib.import_module("tf_keras.src.engine.data_adapter").DataHandler
    create = feeder.__init__

    @functools.wraps(create)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if fits and fits[-1].feeder is None:  # later ones are for validation
            fits[-1].feeder = self

    feeder.__init__ = wrapper


def enable_skipping(fit: Fit) -> None:
    """From now on, each epoch reads and drops `fit.skip` batches. The rest keep their numbers."""
    (_in_keras_3 if is_keras_3(library_of(fit.model)) else _in_tf_keras)(fit, fit.feeder)


def _in_keras_3(fit: Fit, feeder: Any) -> None:
    plain = feeder._enumerate_iterator

    def executions() -> Iterator[tuple[int, int, Any]]:
        for first, last, batches in plain():
            if last < fit.skip:
                _drop(batches, last + 1 - first)
            else:
                yield first, last, batches

    feeder._enumerate_iterator = executions


def _in_tf_keras(fit: Fit, feeder: Any) -> None:
    plain_epochs, plain_steps = feeder.enumerate_epochs, feeder.steps
    batches: Any = None

    def epochs() -> Iterator[tuple[int, Any]]:
        nonlocal batches
        for epoch, iterator in plain_epochs():
            batches = iterator
            yield epoch, iterator

    def steps() -> Iterator[int]:
        # It fails on an epoch with no batch, and one of unknown length may have none left.
        skip = fit.skip - (feeder.inferred_steps is None)
        for first in plain_steps():
            if first + feeder.step_increment < skip:
                _drop(batches, feeder.step_increment + 1)
            else:
                yield first

    feeder.enumerate_epochs, feeder.steps = epochs, steps


def _drop(batches: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(batches, None)
