"""List and open the files at a path or URL.

pyarrow's wrapper of fsspec is not used, since it can't turn off reading ahead.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from hvrun._extras import require
from hvrun._urls import locate

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):[/:]", re.I)
_ARROW_SCHEMES = {"abfs", "abfss", "gcs", "gs", "hdfs", "s3", "s3a", "viewfs"}
# Without a buffer, pyarrow reads a row group's whole column at once, however large it is.
_BUFFER_BYTES = 1 << 20


class Location:
    """A file or folder. Its pickle holds no connection, so each process makes its own."""

    def __init__(self, url: str | os.PathLike[str], options: Mapping[str, Any] | None) -> None:
        self.url = locate(url, bool(options))
        self._options = dict(options or {})
        self._system, root = _connect(self.url, self._options)
        self.root: str = root.rstrip("/") or root

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self.url, self._options)

    def name(self, path: str) -> str:
        """Return a file's name for messages."""
        inside = path.startswith(self.root)
        return self.url.rstrip("/") + path.removeprefix(self.root) if inside else path

    def is_file(self, path: str) -> bool:
        if isinstance(self._system, pyarrow.fs.FileSystem):
            return bool(self._system.get_file_info(path).is_file)
        return bool(self._system.isfile(path))

    def beside_table(self, name: str) -> str | None:
        """Return the path of a file or folder in the table that this is, or is a part of."""
        folder = posixpath.dirname(self.root) if self.is_file(self.root) else self.root
        while not self._exists(path := posixpath.join(folder, name)):
            folder, left = posixpath.split(folder)
            if "=" not in left:
                return None
        return path

    def files(self) -> list[str]:
        if self.is_file(self.root):
            return [self.root]
        if isinstance(self._system, pyarrow.fs.FileSystem):
            selector = pyarrow.fs.FileSelector(self.root, allow_not_found=True, recursive=True)
            return sorted(
                each.path for each in self._system.get_file_info(selector) if each.is_file
            )
        return sorted(self._system.find(self.root))

    @contextlib.contextmanager
    def open(self, path: str, metadata: Any = None) -> Iterator[Any]:
        """Yield a ParquetFile. Whatever goes wrong with it meanwhile is an error that names it."""
        try:
            with self._open_bytes(path) as stream:
                yield pq.ParquetFile(
                    stream,
                    metadata=metadata,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit="us",  # Spark's; nanoseconds overflow in silence
                )
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name(path)} has gone, or can't be seen from this host."
            ) from error
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            # pyarrow reports damage as an OSError too, but with no errno.
            is_access = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
            kind = OSError if is_access else ValueError
            raise kind(f"{self.name(path)} can't be read as Parquet: {error}") from error

    def _exists(self, path: str) -> bool:
        if isinstance(self._system, pyarrow.fs.FileSystem):
            return bool(self._system.get_file_info(path).type != pyarrow.fs.FileType.NotFound)
        return bool(self._system.exists(path))

    def _open_bytes(self, path: str) -> Any:
        if isinstance(self._system, pyarrow.fs.FileSystem):
            return self._system.open_input_file(path)
        # Columns are read in turns, so what fsspec would read ahead is thrown away.
        return self._system.open(path, "rb", cache_type="none")


def _connect(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    if not (match := _SCHEME.match(url)):
        return pyarrow.fs.LocalFileSystem(), url
    scheme = match[1]
    try:
        fsspec = require("fsspec", f"A {scheme} URL")
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError):
        if options or scheme not in _ARROW_SCHEMES:
            raise
        system, root = pyarrow.fs.FileSystem.from_uri(re.sub("^s3a:", "s3:", url))
    else:
        system, root = fsspec.core.url_to_fs(url, **options)
    return system, root
