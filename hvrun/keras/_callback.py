"""The base of hvrun's callbacks, which the models of either Keras accept."""

from __future__ import annotations

from typing import Any

from hvrun.keras._library import keras

Logs = dict[str, Any] | None


class Callback(keras.callbacks.Callback):
    """Has what tf_keras asks of a callback, for a program that imports it beside Keras 3."""

    def __init__(self) -> None:
        super().__init__()
        self._supports_tf_logs = True  # or tf_keras would wait for each batch's metrics

    def _implements_train_batch_hooks(self) -> bool:
        own, base = type(self), keras.callbacks.Callback
        hooks = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
        return any(getattr(own, hook) is not getattr(base, hook) for hook in hooks)

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False
