"""Keep each rank's output whole in a file, and show it on the driver line by line."""

from __future__ import annotations

import codecs
import contextlib
import functools
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TextIO

_LINE_END = re.compile(r"\r\n|\n|\r")
_UNFINISHED_LINE_SECONDS = 1.0
_TAIL_BYTES = 4000


def show(text: str, file: TextIO | None = None) -> None:
    """Print on the driver. A closed or narrow-minded terminal is no reason to end a training."""
    with contextlib.suppress(OSError, ValueError):
        print(f"{text}\n", end="", file=file, flush=True)


def warn(text: str) -> None:
    show(f"hvrun: {text}", sys.stderr)


def horovod_prefix(under_mpi: bool, timestamp: bool) -> str:
    return "{time}" * timestamp + f"[{'1,' * under_mpi}{{rank}}]<{{stream}}>:"


@dataclass(frozen=True)
class Display:
    """How a job appears on the driver."""

    prefix: str | None
    """Of each line of output, with {rank}, {stream} and {time}. None shows no output."""
    announce: bool = True
    files: Mapping[str, TextIO | None] = field(default_factory=dict)
    """By stream, what takes the place of the driver's own."""
    copies: Path | None = None
    """A folder for the lines as shown, by rank and stream."""


class Logs:
    def __init__(self, parent: Path | None, display: Display, size: int) -> None:
        self._display = display
        self._copies = [
            _start_copies(display.copies, r, size) for r in range(size) if display.copies
        ]
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        prefix = time.strftime("hvrun-%Y%m%d-%H%M%S-")
        self.folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
        self._files: dict[int, BinaryIO] = {}
        self._screens: dict[tuple[int, str], _Screen] = {}
        self._write_failed = False

    def path(self, rank: int) -> Path:
        return self.folder / f"rank.{rank}.log"

    def write(self, rank: int, stream: str, data: bytes) -> None:
        with self._writing(self.folder):
            if rank not in self._files:
                self._files[rank] = self.path(rank).open("ab", buffering=0)
            self._files[rank].write(data)
        if self._display.prefix is not None and data:
            if (rank, stream) not in self._screens:
                self._screens[rank, stream] = _Screen(functools.partial(self._show, rank, stream))
            self._screens[rank, stream].write(data)

    def tick(self) -> None:
        for screen in self._screens.values():
            screen.flush(_UNFINISHED_LINE_SECONDS)

    def tail(self, rank: int) -> str:
        """Return the last whole lines that a rank wrote."""
        with contextlib.suppress(OSError), self.path(rank).open("rb") as file:
            if file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES)):
                file.readline()
            return file.read().decode(errors="replace").strip()
        return ""

    def close(self) -> None:
        for screen in self._screens.values():
            screen.flush(0)
        for file in self._files.values():
            file.close()

    def _show(self, rank: int, stream: str, lines: list[str]) -> None:
        prefix = (self._display.prefix or "").format(rank=rank, stream=stream, time=time.asctime())
        text = "\n".join(prefix + line for line in lines)
        show(text, self._display.files.get(stream) or getattr(sys, stream))
        if self._copies:
            path = self._copies[rank] / stream
            with self._writing(path.parent), path.open("a", encoding="utf-8") as file:
                print(text, file=file)

    @contextlib.contextmanager
    def _writing(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._write_failed:
                self._write_failed = True
                warn(f"The logs in {folder} will be incomplete: {error}")


def _start_copies(parent: Path, rank: int, size: int) -> Path:
    folder = parent / f"rank.{rank:0{len(str(size - 1))}}"
    folder.mkdir(parents=True, exist_ok=True)
    for stream in ("stdout", "stderr"):
        (folder / stream).write_bytes(b"")
    return folder


class _Screen:
    """One stream of one rank, cut into lines."""

    def __init__(self, show: Callable[[list[str]], None]) -> None:
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""
        self._since = 0.0
        self._line_shown = False  # so the line ending that comes next adds no empty line

    def write(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        *lines, rest = _LINE_END.split(self._unfinished + text)
        if lines or not self._unfinished:
            self._since = time.monotonic()
        if lines and not lines[0] and (self._line_shown or text.startswith("\r")):
            del lines[0]
        self._unfinished, self._line_shown = rest, text.endswith("\r")
        if lines:
            self._show(lines)

    def flush(self, older_than: float) -> None:
        if self._unfinished and time.monotonic() - self._since >= older_than:
            self._show([self._unfinished])
            self._unfinished, self._line_shown = "", True
