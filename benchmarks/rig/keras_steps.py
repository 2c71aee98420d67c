"""Time the steps of Keras' `fit` in a rank, from batch to batch, with and without communication."""

from __future__ import annotations

import statistics
import time

import horovod.tensorflow.keras as hvd
import numpy as np
from tensorflow import keras

_BATCH, _BLOCKS = 64, 3


class _Clock(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.moments: list[float] = []

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.moments.append(time.perf_counter())


def steps(name: str, digits: str, count: int) -> tuple[float, float]:
    """Return a step's seconds alone and together. The two take turns, in blocks of `count`."""
    hvd.init()
    with np.load(digits) as file:
        images, labels = file["images"], file["labels"]
    alone, together, joined = _model(False), _model(True), _model(False)
    first = slice(_BATCH * hvd.size())
    own = [each[hvd.rank() :: hvd.size()] for each in (images, labels)]
    joined.train_on_batch(images[first], labels[first])
    together.train_on_batch(*(each[:_BATCH] for each in own))
    for found, expected in zip(together.get_weights(), joined.get_weights()):  # noqa: B905
        np.testing.assert_allclose(found, expected, atol=1e-6)

    data = [np.resize(each, (count * _BATCH, *each.shape[1:])) for each in own]
    ways = [(alone, []), (together, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])]
    seconds: list[list[float]] = [[], []]
    for _ in range(_BLOCKS):
        for (model, callbacks), record in zip(ways, seconds):  # noqa: B905
            clock, meeting = _Clock(), keras.callbacks.LambdaCallback(on_epoch_begin=_meet)
            model.fit(*data, _BATCH, verbose=0, callbacks=[*callbacks, meeting, clock])
            record.extend(np.diff(clock.moments))
    return statistics.median(seconds[0]), statistics.median(seconds[1])


def _meet(epoch: int, logs: object) -> None:
    hvd.allreduce(np.zeros(1, np.float32))


def _model(distributed: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "relu") for width in (128, 64)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer) if distributed else optimizer
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
