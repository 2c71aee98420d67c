"""Gather Python source for hosts that can't see the driver's files."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import pkgutil
import site
import sys
import sysconfig
import zipfile
from collections.abc import Iterable
from pathlib import Path

_LIMIT_MIB = 32
_EXECUTORS_HAVE = {"__main__", "hvrun", "horovod", "maggy", "sparkdl", "pyspark", "py4j"}


def user_path() -> list[str]:
    """Return the entries of sys.path that are not part of the Python installation."""
    return [entry for entry in map(os.path.abspath, sys.path) if not _is_installed(entry)]


def zip_user_modules(imports: Iterable[str]) -> bytes:
    """Zip the modules that the driver can import from outside its Python installation."""
    names = {module.name for module in pkgutil.iter_modules(user_path())}
    # Folders with no __init__.py and editable installs aren't listed, and show only by use.
    names |= {name.partition(".")[0] for name in [*sys.modules, *imports]}
    places = [place for name in sorted(names - _EXECUTORS_HAVE) for place in _locate(name)]
    return _zip([place for place in places if not _is_installed(str(place))])


def zip_hvrun() -> bytes:
    return _zip([*_locate("hvrun"), *_locate("cloudpickle")])


def _is_installed(path: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _locate(name: str) -> list[Path]:
    with contextlib.suppress(ImportError, ValueError, AttributeError):  # made at run time
        if spec := importlib.util.find_spec(name):
            places = spec.submodule_search_locations or [spec.origin or ""]
            return [Path(place) for place in places if Path(place).stem == name]
    return []


def _zip(places: list[Path]) -> bytes:
    files = {
        place: [file for file in (place, *place.rglob("*.py")) if _is_source(file)]
        for place in places
    }
    sizes = {place: sum(file.stat().st_size for file in files[place]) for place in places}
    if sum(sizes.values()) > _LIMIT_MIB << 20:
        raise ValueError(
            f"Your own modules come to {sum(sizes.values()) >> 20} MiB, and at most {_LIMIT_MIB} "
            f"MiB are sent to other hosts. The largest is {max(places, key=sizes.__getitem__)}. "
            "Install it on every host, or move it off sys.path."
        )
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for place in places:
            for file in files[place]:
                archive.write(file, file.relative_to(place.parent))
    return stream.getvalue()


def _is_source(file: Path) -> bool:
    return file.suffix == ".py" and file.is_file()
