"""A checkpoint callback that is made before its path is known."""

from __future__ import annotations

from hvrun.keras._callback import Logs
from hvrun.keras._library import keras


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keep only the best model. Set `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",  # Keras checks the suffix
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath: str | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("Set the filepath of BestModelCheckpoint before training.")
        super().on_train_begin(logs)
