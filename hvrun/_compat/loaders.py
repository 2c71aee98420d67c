"""Base classes for a program's own data loaders."""

import contextlib
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

_END = object()


class BaseDataLoader:
    """Override `__len__` and `_iterate`, and `_process_batch` to change each batch."""

    def __len__(self) -> int:
        raise NotImplementedError

    def _iterate(self) -> Iterable[Any]:
        raise NotImplementedError

    def _process_batch(self, batch: Any) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        return (self._process_batch(batch) for batch in self._iterate())


class AsyncDataLoaderMixin:
    """Put before a BaseDataLoader among the bases, it has a thread fetch batches ahead."""

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._prefetch: _Prefetch | None = None
        super().__init__(*args, **kwargs)

    def close_async_loader(self) -> None:
        if self._prefetch:
            self._prefetch.close()

    def __iter__(self: Any) -> Iterator[Any]:
        self.close_async_loader()
        batches = self._iterate()
        if self.async_loader_queue_size > 0:
            batches = self._prefetch = _Prefetch(batches, self.async_loader_queue_size)
        for batch in batches:
            yield self._process_batch(batch)


class _Prefetch:
    def __init__(self, batches: Iterable[Any], depth: int) -> None:
        self._ready: queue.Queue[Any] = queue.Queue(depth)
        self._closed = False
        self._error: Exception | None = None
        self._thread = threading.Thread(
            target=self._fetch, args=(batches,), name="hvrun-prefetch", daemon=True
        )
        self._thread.start()

    def __iter__(self) -> Iterator[Any]:
        try:
            while not self._closed and (batch := self._ready.get()) is not _END:
                yield batch
        finally:
            self.close()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._closed = True
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                self._ready.get_nowait()
            self._thread.join(0.001)

    def _fetch(self, batches: Iterable[Any]) -> None:
        try:
            for batch in batches:
                self._ready.put(batch)
                if self._closed:
                    return
        except Exception as error:
            self._error = error
        self._ready.put(_END)
