"""Time from the kill of an elastic job's rank 0 to the end of the others' next training step.

Three ranks train a small convolutional network, and commit after each step. The two that are left
take larger batches, so Keras has to trace its step again.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import horovod
import numpy as np

RANKS, ROWS, KILL_AT = 3, 96, 5


def batch(hvd, steps=1):
    rows = steps * ROWS // hvd.size()
    return np.random.rand(rows, 28, 28, 1).astype("float32"), np.random.randint(10, size=rows)


def after_step(hvd, state, note):
    """Return the pause, once there has been one."""
    state.step += 1
    if hvd.size() < RANKS:
        return time.monotonic() - float(note.read_text())
    if state.step == KILL_AT and hvd.rank() == 0:
        note.write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    state.commit()
    return None


def with_torch(note):
    import horovod.torch as hvd
    import torch
    from torch import nn

    hvd.init()
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 26 * 26, 10))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))

    @hvd.elastic.run
    def train(state):
        while True:
            images, labels = map(torch.from_numpy, batch(hvd))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.movedim(3, 1)), labels).backward()
            optimizer.step()
            if pause := after_step(hvd, state, note):
                return pause

    return train(hvd.elastic.TorchState(model, optimizer, step=0))


def with_keras(note):
    import horovod.tensorflow.keras as hvd
    from tensorflow import keras

    hvd.init()
    layers = [keras.layers.Conv2D(32, 3, activation="relu"), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers, keras.layers.Dense(10, "softmax")])
    model.compile(
        hvd.DistributedOptimizer(keras.optimizers.Adam()), "sparse_categorical_crossentropy"
    )
    pauses = []

    @hvd.elastic.run
    def train(state):
        class Steps(keras.callbacks.Callback):
            def on_train_batch_end(self, index, logs=None):
                pauses.append(after_step(hvd, state, note))

        data, size = batch(hvd, steps=2 * KILL_AT), ROWS // hvd.size()
        model.fit(*data, batch_size=size, callbacks=[Steps()], verbose=0)

    train(hvd.elastic.KerasState(model, step=0))
    return next(filter(None, pauses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    rows = ["| Framework | Median (s) | Longest (s) |", "|---|---|---|"]
    for name, train, legacy in (
        ("PyTorch", with_torch, "0"),
        ("Keras 3", with_keras, "0"),
        ("tf_keras", with_keras, "1"),
    ):
        os.environ["TF_USE_LEGACY_KERAS"] = legacy
        with tempfile.TemporaryDirectory() as folder:
            note = Path(folder, "killed")
            pauses = [max(horovod.run(train, (note,), None, RANKS, 2)) for _ in range(repeats)]
        rows.append(f"| {name} | {statistics.median(pauses):.2f} | {max(pauses):.2f} |")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
