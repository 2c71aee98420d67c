"""Pickle the user's call for the ranks, and their result or exception for the driver."""

from __future__ import annotations

import contextlib
import io
import linecache
import marshal
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from hvrun._launch import captures

_LARGE_BYTES = 10 << 20


@dataclass(frozen=True)
class Payload:
    name: str
    pickle: bytes
    definitions: list[Any]  # the classes and functions pickled by value, as a notebook's are
    global_names: list[str]
    imports: set[str]
    sources: dict[str, list[str]]


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def pack_call(function: Callable[..., Any], kwargs: dict[str, Any]) -> Payload:
    """Raise PicklingError, naming the variable, if anything that the call needs can't be sent."""
    name = getattr(function, "__name__", "main")
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump((function, kwargs))
    except Exception as error:
        roots = [captures.Route(function, "function", name)]
        roots += [captures.Route(value, "argument", key) for key, value in kwargs.items()]
        raise pickler.explain(f"{name} cannot be sent to the ranks", roots, error) from None
    definitions = list(pickler.by_value.values())
    pickler.dump(definitions)
    functions = [item for item in definitions if isinstance(item, FunctionType)]
    if stream.tell() >= _LARGE_BYTES:
        _warn_of_large_captures(name, functions)
    filenames = {item.__code__.co_filename for item in functions}
    return Payload(
        name=name,
        pickle=stream.getvalue(),
        definitions=definitions,
        global_names=sorted({key for item in functions for key in captures.used_globals(item)}),
        imports={module for item in functions for module in captures.imported_names(item)},
        sources={file: lines for file in filenames if (lines := linecache.getlines(file))},
    )


def unpack_call(data: bytes) -> tuple[Callable[..., Any], dict[str, Any], list[Any]]:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    function, kwargs = unpickler.load()
    definitions = unpickler.load()
    for item in definitions:
        # Plain pickle, as in torch.save(model) and multiprocessing, looks these up by name.
        if item.__module__ == "__main__" and item.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], item.__qualname__, item)
    return function, kwargs, definitions


def pack_result(result: object, definitions: Sequence[Any]) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream, definitions)
    try:
        pickler.dump(result)
    except Exception as error:
        roots = [captures.Route(result, "value", "result")]
        raise pickler.explain("The result cannot be sent to the driver", roots, error) from None
    return stream.getvalue()


def pack_exception(error: BaseException, definitions: Sequence[Any]) -> bytes:
    """Return a pickle that loads as this exception, as nearly as possible; or else nothing."""
    with contextlib.suppress(Exception):
        data = pack_result(error, definitions)
        if str(unpack_result(data, definitions)) == str(error):
            return data
    # Its constructor takes other arguments than its `args`, or it holds something unpicklable.
    with contextlib.suppress(Exception):
        return pack_result(_ExceptionParts(error), definitions)
    return b""


def unpack_result(data: bytes, definitions: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _sent_definition.__name__):
                return definitions.__getitem__
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


def _sent_definition(index: int) -> Any:
    """Stand in a pickle for a class or function that the driver sent.

    Sent back by value, a class would overwrite the driver's own methods with copies that no
    longer see the notebook's globals.
    """
    raise pickle.UnpicklingError("only unpack_result can load this")


class _Pickler(cloudpickle.Pickler):
    """Keeps track of what it meets, and refuses what would be pickled wrongly or obscurely."""

    def __init__(self, stream: Any, sent: Sequence[Any] = ()) -> None:
        super().__init__(stream, protocol=5)
        self.by_value: dict[int, object] = {}
        self._met: list[object] = []
        self._sent = {id(item): index for index, item in enumerate(sent)}

    def reducer_override(self, item: object) -> Any:
        if id(item) in self._sent:
            return _sent_definition, (self._sent[id(item)],)
        if isinstance(item, CodeType):
            # cloudpickle drops the file name, which tracebacks, AutoGraph and TorchScript need.
            return marshal.loads, (marshal.dumps(item),)
        self._met.append(item)
        captures.refuse_driver_objects(item)
        reduced = super().reducer_override(item)
        if reduced is not NotImplemented:
            self.by_value[id(item)] = item
        return reduced

    def explain(self, lead: str, roots: list[captures.Route], error: Exception) -> Exception:
        routes = captures.reachable(roots, self.by_value.keys())
        # The last thing met is what failed, unless some __reduce__ made it on the way.
        for item in reversed(self._met):
            if id(item) in routes and _size(item) is None:
                return pickle.PicklingError(f"{lead}: {captures.describe(routes[id(item)], error)}")
        return pickle.PicklingError(f"{lead}: {error!r}")


class _Counter:
    count = 0

    def write(self, data: bytes) -> None:
        self.count += memoryview(data).nbytes


def _size(item: object) -> int | None:
    """Return the size of an item's pickle, or None if it has none."""
    counter = _Counter()
    try:
        _Pickler(counter).dump(item)
    except Exception:
        return None
    return counter.count


def _warn_of_large_captures(name: str, functions: list[FunctionType]) -> None:
    variables = {
        id(value): (key, value)
        for function in functions
        for _, key, value in captures.variables(function)
        if not isinstance(value, FunctionType)
    }
    for key, value in variables.values():
        if (size := _size(value) or 0) >= _LARGE_BYTES:
            warnings.warn(
                f"{name} captures `{key}` ({format_bytes(size)}), which is copied to every rank. "
                "To start faster and save memory, load it inside the function.",
                stacklevel=4,
            )


class _ExceptionParts:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        args = [arg if _size(arg) is not None else repr(arg) for arg in self._error.args]
        state = {key: value for key, value in vars(self._error).items() if _size(value) is not None}
        return _assemble_exception, (type(self._error), args, state)


def _assemble_exception(
    cls: type[BaseException], args: list[object], state: dict[str, object]
) -> BaseException:
    error = cls.__new__(cls)
    error.args = tuple(args)
    vars(error).update(state)
    return error
