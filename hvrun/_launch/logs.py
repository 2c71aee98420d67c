"""Keep each rank's output whole in a file, and show it on the driver line by line."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

_LINE_END = re.compile(r"\r\n|\n|\r")
_UNFINISHED_LINE_SECONDS = 1.0
_TAIL_BYTES = 4000


def show(text: str, stream: str = "stdout") -> None:
    """Print on the driver. A closed or narrow-minded terminal is no reason to end a training."""
    with contextlib.suppress(OSError, ValueError):
        print(f"{text}\n", end="", file=getattr(sys, stream), flush=True)


def warn(text: str) -> None:
    show(f"hvrun: {text}", "stderr")


class Logs:
    def __init__(self, parent: Path | None, line_prefix: str | None) -> None:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        prefix = time.strftime("hvrun-%Y%m%d-%H%M%S-")
        self.folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
        self._line_prefix = line_prefix
        self._files: dict[int, BinaryIO] = {}
        self._screens: dict[tuple[int, str], _Screen] = {}
        self._write_failed = False

    def path(self, rank: int) -> Path:
        return self.folder / f"rank.{rank}.log"

    def write(self, rank: int, stream: str, data: bytes) -> None:
        try:
            if rank not in self._files:
                self._files[rank] = self.path(rank).open("ab", buffering=0)
            self._files[rank].write(data)
        except OSError as error:
            if not self._write_failed:
                self._write_failed = True
                warn(f"The logs in {self.folder} will be incomplete: {error}")
        if self._line_prefix is not None and data:
            if (rank, stream) not in self._screens:
                prefix = self._line_prefix.format(rank=rank, stream=stream)
                self._screens[rank, stream] = _Screen(prefix, stream)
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


class _Screen:
    """One stream of one rank, cut into prefixed lines."""

    def __init__(self, prefix: str, stream: str) -> None:
        self._prefix = prefix
        self._stream = stream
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
        self._show(lines)

    def flush(self, older_than: float) -> None:
        if self._unfinished and time.monotonic() - self._since >= older_than:
            self._show([self._unfinished])
            self._unfinished, self._line_shown = "", True

    def _show(self, lines: list[str]) -> None:
        if lines:
            show("\n".join(self._prefix + line for line in lines), self._stream)
