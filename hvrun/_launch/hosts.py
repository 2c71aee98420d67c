"""Read lists of hosts, and deal a job's ranks out to them."""

from __future__ import annotations

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_NAME = r"(\w[\w.-]*)"  # one that began with a hyphen would be an option of ssh
_LISTED = re.compile(rf"{_NAME}:(\d+)")
_FILED = re.compile(rf"{_NAME}\s+slots\s*=\s*(\d+)(?:\s+max[_-]slots\s*=\s*\d+)?", re.IGNORECASE)
_SCRIPT_SECONDS = 30


class Host(NamedTuple):
    name: str
    slots: int


def parse_list(text: str) -> list[Host]:
    entries = filter(None, map(str.strip, text.split(",")))
    return [_parse(entry, _LISTED, "The host", "name:slots") for entry in entries]


def read_file(path: str | os.PathLike[str]) -> list[Host]:
    lines = Path(path).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [
        _parse(entry, _FILED, f"{os.fspath(path)}, line {number}:", "name slots=K")
        for number, line in enumerate(lines, 1)
        if (entry := line.partition("#")[0].strip())
    ]


def discover(script: str, slots: int | None) -> list[Host]:
    """Run a shell command that prints `name:slots` on each line, or with `slots` just the name."""
    try:
        done = subprocess.run(
            script,
            shell=True,
            stdout=subprocess.PIPE,
            encoding="utf-8-sig",
            errors="replace",
            timeout=_SCRIPT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        raise ValueError(f"The host discovery script failed: {error}") from None
    entries = [e if ":" in e or slots is None else f"{e}:{slots}" for e in done.stdout.split()]
    return [_parse(entry, _LISTED, "The discovered host", "name:slots") for entry in entries]


def choose(
    ranks: int,
    listed: str | None = None,
    file: str | os.PathLike[str] | None = None,
    script: str | None = None,
    slots: int | None = None,
) -> list[Host]:
    """Return the hosts of whichever source is given."""
    if sum(source is not None for source in (listed, file, script)) > 1:
        raise ValueError("Give only one of a host list, a host file and a discovery script.")
    if listed is not None:
        return parse_list(listed)
    if file is not None:
        return read_file(file)
    return [Host("localhost", ranks)] if script is None else discover(script, slots)


def fill(hosts: Sequence[Host], ranks: int) -> list[Host]:
    """Fill each host before the next."""
    if ranks < 1:
        raise ValueError(f"The number of processes must be at least 1, not {ranks}.")
    filled, left = [], ranks
    for name, slots in merged(hosts).items():
        if taken := min(slots, left):
            filled.append(Host(name, taken))
            left -= taken
    if left:
        listed = ", ".join(f"{name}:{slots}" for name, slots in hosts) or "none"
        raise ValueError(
            f"{ranks} processes were asked for, but the hosts ({listed}) have {ranks - left} slots."
        )
    return filled


def merged(hosts: Iterable[Host]) -> Counter[str]:
    slots: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for host in hosts:
        slots[spellings.setdefault(host.name.lower(), host.name)] += host.slots
    return slots


def _parse(entry: str, pattern: re.Pattern[str], where: str, form: str) -> Host:
    if not (match := pattern.fullmatch(entry)):
        raise ValueError(
            f"{where} {entry[:200]!r} is not of the form `{form}`. A name consists of letters, "
            "digits, dots and hyphens."
        )
    return Host(match[1], int(match[2]))
