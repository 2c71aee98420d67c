"""The program that the chaos run attacks: least squares by SGD. Each rank marks where it is."""

import hashlib
import os
import sys
import time
from pathlib import Path

import numpy as np

import hvrun
import hvrun.numpy as hvd

STEPS, ROWS, WIDTH = 30, 12, 20_000
PHASES = ("start", "compute", "collective", "save")
PID, RANK, STEP, PHASE = range(4)


def open_mark(path, mode):
    return np.memmap(path, np.int64, mode, shape=4)


def take_step(weights, step, mark, exact):
    """With `exact`, all terms are whole numbers, whose sum is the same on any number of ranks."""
    mark[STEP], mark[PHASE] = step, PHASES.index("compute")
    inputs = np.random.default_rng(step).random((ROWS, WIDTH))[hvd.rank() :: hvd.size()] - 0.5
    terms = inputs * ((inputs * weights).sum(1) - inputs[:, 0])[:, None] * 2**30
    time.sleep(0.004)
    mark[PHASE] = PHASES.index("collective")
    total = hvd.allreduce((terms.round() if exact else terms).sum(0), op=hvd.Sum)
    mark[PHASE] = PHASES.index("save")
    return weights - total / 2**30 / WIDTH


def tell(text):
    if hvd.rank() == 0:
        print(text)


def with_restarts(folder, mark):
    weights, checkpoints = np.zeros(WIDTH), hvrun.Checkpoints(folder / "saved", keep=2)
    first = checkpoints.restore(weights=weights) or 0
    tell(f"resumed {first}")
    for step in range(first, STEPS):
        weights = take_step(weights, step, mark, exact=False)
        checkpoints.save(step + 1, weights=weights)
        tell(f"saved {step + 1}")
    return weights


def elastically(mark):
    @hvd.elastic.run
    def train(state):
        tell(f"resumed {state.step}")
        while state.step < STEPS:
            state.weights = take_step(state.weights, state.step, mark, exact=True)
            state.step += 1
            state.commit()
            tell(f"saved {state.step}")
        return state.weights

    values = {"weights": np.zeros(WIDTH), "step": 0}
    return train(hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank, **values))


def main(mode, folder):
    mark = open_mark(draft := folder / f"{os.getpid()}.new", "w+")
    mark[PID], mark[RANK] = os.getpid(), int(os.environ["HOROVOD_RANK"])
    draft.rename(draft.with_suffix(".mark"))
    hvd.init()
    weights = with_restarts(folder, mark) if mode == "restart" else elastically(mark)
    print("weights", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
