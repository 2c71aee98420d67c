"""Show a rank's progress on the driver."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from hvrun._control.driver_log import log_to_driver
from hvrun.keras._callback import Callback, Logs


class LogCallback(Callback):
    """Report each epoch, and with `per_batch_log` each batch. Most programs add it on rank 0."""

    def __init__(self, per_batch_log: bool = False) -> None:
        super().__init__()
        self.per_batch_log = per_batch_log
        self._began = time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._began = time.monotonic()
        log_to_driver(f"Epoch {self._count(epoch, 'epochs')}")

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.per_batch_log:
            log_to_driver(f"Batch {self._count(batch, 'steps')}{_describe(logs)}")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        seconds = time.monotonic() - self._began
        log_to_driver(f"Epoch {self._count(epoch, 'epochs')} - {seconds:.1f} s{_describe(logs)}")

    def _count(self, index: int, kind: str) -> str:
        total = (self.params or {}).get(kind)
        return f"{index + 1}/{total}" if total else str(index + 1)


def _describe(logs: Logs) -> str:
    return "".join(f" - {name}: {_format(value)}" for name, value in (logs or {}).items())


def _format(value: Any) -> str:
    with contextlib.suppress(TypeError, ValueError):
        return f"{float(value):.4g}"
    return str(value)
