"""The few things that checkpoints ask of storage. None of them seeks, appends or renames."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator, Mapping
from typing import IO, Any, Protocol

from hvrun._extras import require

_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class Store(Protocol):
    """Paths are relative to the checkpoints' folder. A missing file is a FileNotFoundError."""

    def names(self, folder: str) -> list[str]: ...

    def reading(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    def writing(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Make the file's folder too. The file is durable once this is left."""

    def remove(self, path: str) -> None: ...

    def remove_empty(self, folder: str) -> None: ...


def open_store(folder: str, options: Mapping[str, Any]) -> Store:
    return _Local(folder) if os.path.isabs(folder) else _Remote(folder, options)


class _Local:
    def __init__(self, root: str) -> None:
        self._root = root

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(os.path.join(self._root, folder))
        except FileNotFoundError:
            return []

    def reading(self, path: str) -> IO[bytes]:
        return open(os.path.join(self._root, path), "rb")

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        path = os.path.join(self._root, path)
        if not os.path.isdir(folder := os.path.dirname(path)):
            os.makedirs(folder, exist_ok=True)
            _sync_folder(os.path.dirname(folder))
        with open(path, "wb") as file:
            yield file
            file.flush()
            _sync(file.fileno())
        _sync_folder(folder)

    def remove(self, path: str) -> None:
        os.remove(os.path.join(self._root, path))

    def remove_empty(self, folder: str) -> None:
        os.rmdir(os.path.join(self._root, folder))


class _Remote:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        fsspec = require("fsspec", f"A checkpoint at a URL, such as {url},")
        self._files, self._root = fsspec.core.url_to_fs(url, **options)

    def names(self, folder: str) -> list[str]:
        self._files.invalidate_cache()  # another process may have written since the last listing
        path = self._path(folder)
        try:
            listed = [each.strip("/") for each in self._files.ls(path, detail=False)]
        except FileNotFoundError:
            return []
        # Some object stores list a folder's placeholder among its files.
        return [posixpath.basename(each) for each in listed if each != path.strip("/")]

    def reading(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        file: IO[bytes] = self._files.open(self._path(path), "rb")
        return file

    def writing(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        self._files.makedirs(posixpath.dirname(self._path(path)), exist_ok=True)
        file: IO[bytes] = self._files.open(self._path(path), "wb")
        return file

    def remove(self, path: str) -> None:
        self._files.rm_file(self._path(path))

    def remove_empty(self, folder: str) -> None:
        if self._files.exists(self._path(folder)):  # in an object store it went with its last file
            self._files.rmdir(self._path(folder))

    def _path(self, path: str) -> str:
        return str(posixpath.join(self._root, path) if path else self._root)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:  # as on some FUSE mounts
            raise


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(PermissionError):  # a parent need not be readable
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
