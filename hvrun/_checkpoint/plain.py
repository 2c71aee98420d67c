"""Store plain values as JSON and NumPy files, so that they come back with their types."""

from __future__ import annotations

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_TAGS = {cls: tag for tag, cls in (_COLLECTIONS | _MAPPINGS).items()} | {defaultdict: "dict"}


def write(value: Any, stem: Path) -> None:
    arrays: list[Any] = []
    Path(f"{stem}.value.json").write_text(json.dumps(_encode(value, arrays, stem.name)))
    if arrays:
        np.savez(f"{stem}.value.npz", *arrays)


def exists(stem: Path) -> bool:
    return Path(f"{stem}.value.json").exists()


def read(stem: Path) -> Any:
    encoded = json.loads(Path(f"{stem}.value.json").read_bytes())
    if not (path := Path(f"{stem}.value.npz")).exists():
        return _decode(encoded, {})
    with np.load(path, allow_pickle=False) as arrays:
        return _decode(encoded, arrays)


def _encode(value: Any, arrays: list[Any], where: str) -> Any:
    cls = type(value)  # not isinstance, as a subclass would come back as something else
    if value is None or cls in (bool, int, str):
        return value
    if cls is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if cls is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if cls is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        # NumPy would pickle the first kind, and write the second, such as bfloat16, as raw bytes.
        if value.dtype.hasobject or value.dtype.isbuiltin == 2:
            raise TypeError(f"{where} can't be saved: its dtype is {value.dtype}.")
        arrays.append(value)
        return {"scalar" if isinstance(value, np.generic) else "array": f"arr_{len(arrays) - 1}"}
    if cls is list or _TAGS.get(cls) in _COLLECTIONS:
        items = [_encode(item, arrays, f"{where}[{i}]") for i, item in enumerate(value)]
        return items if cls is list else {_TAGS[cls]: items}
    if cls in _TAGS:
        pairs = [
            [_encode(key, arrays, f"A key of {where}"), _encode(item, arrays, f"{where}[{key!r}]")]
            for key, item in value.items()
        ]
        return {_TAGS[cls]: pairs}
    raise TypeError(
        f"{where} can't be saved: it is a {cls.__module__}.{cls.__qualname__}. Give a model, an "
        "optimizer or a tensor under a name of its own. Turn anything else into numbers, strings, "
        "arrays, lists and dicts, or give it state_dict() and load_state_dict()."
    )


def _decode(encoded: Any, arrays: Any) -> Any:
    if isinstance(encoded, list):
        return [_decode(item, arrays) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    [(tag, content)] = encoded.items()
    match tag:
        case "float":
            return float(content)
        case "complex":
            return complex(*map(float, content))
        case "bytes":
            return base64.b64decode(content)
        case "array":
            return arrays[content]
        case "scalar":
            return arrays[content][()]
    items = _decode(content, arrays)
    return _MAPPINGS[tag](dict(items)) if tag in _MAPPINGS else _COLLECTIONS[tag](items)
