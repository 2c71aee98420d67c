"""All of hvrun's uses of torch's private names, its patches of torch, and version differences.

A private name that is missing raises an error that gives torch's version. A rank without torch
imports this module too, so torch is imported only inside functions.
"""

from __future__ import annotations

import codecs
import collections
import contextlib
import ctypes
import functools
import gc
import importlib
import io
import math
import os
import pickle
import sys
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvrun._common import libraries
from hvrun._internals import lookup, patches

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage, device
    from torch.nn import Module
    from torch.optim import Optimizer
    from torch.utils.hooks import RemovableHandle


def _attribute(owner: object, path: str) -> Any:
    return lookup.attribute("torch", owner, path)


def _get(path: str) -> Any:
    return lookup.attribute("torch", sys.modules["torch"], path)


def _set(owner: object, name: str, value: object) -> None:
    """Overwrite an attribute. Adding one that torch no longer reads would have no effect."""
    _attribute(owner, name)
    setattr(owner, name, value)


def _is_before(version: str) -> bool:
    return not libraries.at_least("torch", version)


def replace(home: object, name: str, replacement: object, scope: dict[str, Any]) -> None:
    """Replace one of torch's classes in its module, and wherever `scope` has imported it."""
    original = _attribute(home, name)
    scope.update({key: replacement for key in scope if scope[key] is original})
    setattr(home, name, replacement)


# Tensors


def is_traced() -> bool:
    """Return whether `torch.jit.trace` is recording this code, and so won't run it at a replay.

    The trace does call an `autograd.Function` again. Inside one, forward gradients are off.
    """
    torch = sys.modules["torch"]
    if not torch.jit.is_tracing():
        return False
    return bool(torch.is_inference_mode_enabled() or _get("_C._is_fwd_grad_enabled")())


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place changes. This runs per gradient, so it skips `_attribute`."""
    try:
        return tensor._version
    except AttributeError as error:
        raise lookup.missing("torch", "Tensor._version") from error


def sparse_values(tensor: Tensor) -> Tensor:
    """Return a sparse tensor's values. Unlike `values()`, this doesn't need it to be coalesced."""
    values: Tensor = _attribute(tensor, "_values")()
    return values


def sparse_indices(tensor: Tensor) -> Tensor:
    indices: Tensor = _attribute(tensor, "_indices")()
    return indices


def is_own_weight(tensor: Tensor) -> bool:
    """Return whether a tensor is a leaf that requires grad, and not just a view of one."""
    base = _attribute(tensor, "_base")
    # A view from inside `no_grad` claims to be such a leaf, or raises once its base has changed.
    return tensor.requires_grad and (base is None or not base.requires_grad) and tensor.is_leaf


def take_ownership(tensor: Tensor) -> None:
    """Keep a tensor that `gc` has found valid, even if only C++ held it and now lets go."""
    _attribute(tensor, "_fix_weakref")()


def count_users(storage: UntypedStorage) -> int:
    """Return how many tensors use a storage. A NumPy array from `numpy()` holds one of them."""
    address = _attribute(storage, "_cdata")
    if not hasattr(_get("_C"), "_storage_Use_Count") and _is_before("2.9"):
        # Old CPU builds lack the call. In their storages, the count follows the vtable's address.
        return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value - 1
    return int(_get("_C._storage_Use_Count")(address)) - 1


def with_other_users(tensors: list[Tensor]) -> list[Tensor]:
    """Return those of the tensors whose storage some tensor outside the list uses too."""
    pairs = [(each, each.untyped_storage()) for each in tensors if each.numel()]
    own = collections.Counter(id(storage) for _, storage in pairs)
    return [each for each, storage in pairs if count_users(storage) > own[id(storage)]]


def all_objects() -> list[Any]:
    """Return what the garbage collector tracks, also after `gc.freeze()`."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    gc.collect()  # so that no garbage is frozen along with the rest
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def copy_each(targets: list[Tensor], sources: tuple[Tensor, ...]) -> None:
    _get("_foreach_copy_")(targets, sources)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply a function to every tensor in nested lists, tuples and dicts."""
    return _get("utils._pytree.tree_map_only")(_get("Tensor"), function, tree)


# Tensor subclasses

_PUBLIC_OPERATORS = {
    "_amp_foreach_non_finite_check_and_unscale_": "unscale_",
    "_foreach_norm": "linalg_vector_norm",
    "_to_copy": "to",
}


def operator_name(overload: Any) -> str:
    """Return the name of an operator that `__torch_dispatch__` gets, without any "_foreach_"."""
    name: str = _attribute(overload, "overloadpacket.__name__")
    return _PUBLIC_OPERATORS.get(name) or name.removeprefix("_foreach_")


def disabled_torch_function() -> Any:
    """Return the `__torch_function__` of a subclass that has only a `__torch_dispatch__`."""
    return _get("_C._disabled_torch_function_impl")


def without_subclass_functions() -> contextlib.AbstractContextManager[None]:
    context: contextlib.AbstractContextManager[None] = _get("_C.DisableTorchFunctionSubclass")()
    return context


def make_wrapper(cls: type, like: Tensor) -> Any:
    """Return an instance of a tensor subclass that has no storage."""
    make = _get("Tensor._make_wrapper_subclass")
    return make(cls, like.shape, dtype=like.dtype, device=like.device)


# Autograd

_compiled_passes: list[list[Callable[[], None]]] = []  # the callbacks of each that is running


def queue_callback(callback: Callable[[], None]) -> None:
    """Call a function when the running backward pass ends. See `watch_compiled_autograd`."""
    if _compiled_passes:
        _compiled_passes[-1].append(callback)
    else:
        _get("autograd.Variable._execution_engine.queue_callback")(callback)


@functools.cache
def watch_compiled_autograd(check_input: Callable[[Any], None]) -> None:
    """Make `queue_callback` work under compiled autograd, which drops the engine's callbacks.

    `check_input` sees each input of a compiled pass, such as a parameter, before the pass runs.
    """
    compiler = _attribute(
        importlib.import_module("torch._dynamo.compiled_autograd"), "AutogradCompilerInstance"
    )
    end_capture = _attribute(compiler, "end_capture")

    def with_callbacks(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_pass(*args: Any, **kwargs: Any) -> Any:
            for value in (each for arg in args if isinstance(arg, list) for each in arg):
                check_input(value)
            callbacks: list[Callable[[], None]] = []
            _compiled_passes.append(callbacks)
            try:
                result = run(*args, **kwargs)
            finally:
                _compiled_passes.pop()
            while callbacks:
                callbacks.pop(0)()
            return result

        untraced: Callable[..., Any] = _get("compiler.disable")(run_pass)
        return untraced

    @functools.wraps(end_capture)
    def patched(*args: Any, **kwargs: Any) -> Any:
        # The result is the function that runs a pass. From 2.4 on, its first argument follows it.
        made = end_capture(*args, **kwargs)
        if isinstance(made, tuple):
            return with_callbacks(made[0]), *made[1:]
        return with_callbacks(made)

    _set(compiler, "end_capture", patched)


@functools.cache
def wrap_clipping(wrap: Callable[[Any], Any]) -> None:
    """Replace torch's functions that clip gradients by what `wrap` makes of them."""
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrapped = wrap(_get(f"nn.utils.clip_grad.{name}"))
        for home in ("nn.utils", "nn.utils.clip_grad"):
            _set(_get(home), name, wrapped)


def current_node() -> Any:
    """Return the node of a backward pass that this thread is running, or None."""
    return _get("_C._current_autograd_node")()


def current_pass() -> int:
    """Return the id of the backward pass that this thread is running, or -1."""
    return int(_get("_C._current_graph_task_id")())


def in_compiled_pass() -> bool:
    """Return whether compiled autograd is running a backward pass, which has no current node."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiler, "in_compiled_autograd_region", False))


def call_after(node: Any, callback: Callable[[], None]) -> bool:
    """Call a function later in the pass that is running this node, and return whether it can be."""
    if not _is_before("2.6"):
        node.register_hook(lambda inputs, outputs: callback())
        return True
    # Older versions skip a hook that is added while its node runs, so hook the next nodes.

    def once(outputs: object) -> None:
        for handle in handles:  # a parameter's node may outlive the pass
            handle.remove()
        callback()

    handles = [each.register_prehook(once) for each, _ in node.next_functions if each is not None]
    return bool(handles)


# Optimizers, schedulers and GradScaler

_SCALER_FLAG = "_step_supports_amp_scaling"
_ANNEALING = {"cos": "_annealing_cos", "linear": "_annealing_linear"}


def without_step_hooks(step: Any) -> Any:
    """Decorate a `step` that torch must not wrap in the step hooks. See `check_step_hooks`."""
    step.hooked = True
    return step


def bare_step(cls: type) -> Any:
    """Return an optimizer class's `step`, without torch's wrapper that runs the step hooks."""
    step = _attribute(cls, "step")
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def without_optimizer_hooks(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return an optimizer's attributes with empty tables in place of its hooks."""
    return {
        name: {} if name.startswith("_optimizer_") and name.endswith("_hooks") else value
        for name, value in attributes.items()
    }


@functools.cache
def check_step_hooks() -> None:
    """Raise unless `without_step_hooks` works, since the hooks would then run twice a step."""
    import torch

    step = without_step_hooks(lambda self: None)
    probe: Any = type("Probe", (torch.optim.Optimizer,), {"step": step})
    probe([torch.zeros(1, device="cpu")], {})
    if probe.step is not step:
        raise lookup.missing("torch", "Optimizer.step.hooked")


def hook_all_steps(before: Callable[..., None], after: Callable[..., None]) -> None:
    """Register global step hooks. `torch.optim` hides the module that has these functions."""
    module = lookup.module("torch", "torch.optim.optimizer")
    module.register_optimizer_step_pre_hook(before)
    module.register_optimizer_step_post_hook(after)


def has_hooks(optimizer: Optimizer) -> bool:
    """Return False for an optimizer that has never called `Optimizer.__init__`, as wrappers do."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


class WatchesScaler:
    """A mixin for an optimizer that must act before `GradScaler.step` looks for overflow.

    `GradScaler` has no hook for that. But it first reads an attribute of the optimizer, which is a
    property here. `check_scaler_order` verifies that it still does.
    """

    def _before_overflow_check(self) -> None:
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        self._before_overflow_check()
        return bool(vars(self).get(_SCALER_FLAG, False))


@functools.cache
def check_scaler_order() -> None:
    """Raise unless `GradScaler` sees what `WatchesScaler` does to the gradients."""
    import torch

    gradient = torch.zeros(1, dtype=torch.float32, device="cpu")
    (weight := torch.zeros_like(gradient)).grad = gradient

    class Probe(WatchesScaler):
        param_groups = ({"params": [weight]},)

        def _before_overflow_check(self) -> None:
            gradient.fill_(math.inf)

        def step(self) -> None:
            raise lookup.missing("torch", f"Optimizer.{_SCALER_FLAG}")

    scaler: Any = torch.amp.GradScaler("cpu")
    scaler.scale(weight)
    scaler.step(Probe())


def leave_unscaling_to_scaler(optimizer: Optimizer) -> None:
    """Have `GradScaler` unscale the gradients, which a fused optimizer would do in its step."""
    vars(optimizer).pop(_SCALER_FLAG, None)


def forget_unscaling(scaler: Any) -> None:
    """Clear a `GradScaler`'s record of the optimizers that it has unscaled in this step."""
    _attribute(scaler, "_per_optimizer_states").clear()


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that it steps before its optimizer."""
    vars(optimizer)["_step_count" if _is_before("2.4") else "_opt_called"] = True


def portable_scheduler_state(state: Any) -> Any:
    """Replace the function in the state of torch 2.3's OneCycleLR by a name, as later ones do."""

    def to_name(own: dict[str, Any]) -> None:
        names = {method: name for name, method in _ANNEALING.items()}
        if name := names.get(getattr(own.get("anneal_func"), "__name__", "")):
            del own["anneal_func"]
            own["_anneal_func_type"] = name

    return _map_scheduler_states(state, to_name)


def native_scheduler_state(state: Any) -> Any:
    """Undo `portable_scheduler_state`, if this version of torch needs that."""
    cls = _get("optim.lr_scheduler.OneCycleLR")

    def to_function(own: dict[str, Any]) -> None:
        if "_anneal_func_type" in own and not hasattr(cls, "_anneal_func"):
            own["anneal_func"] = _attribute(cls, _ANNEALING[own.pop("_anneal_func_type")])

    return _map_scheduler_states(state, to_function)


def _map_scheduler_states(state: Any, change: Callable[[dict[str, Any]], None]) -> Any:
    if type(state) is not dict:
        return state
    change(own := dict(state))
    if isinstance(parts := own.get("_schedulers"), list):  # of SequentialLR or ChainedScheduler
        own["_schedulers"] = [_map_scheduler_states(part, change) for part in parts]
    return own


# Modules

_COMPILED = "_orig_mod"


def all_modules() -> list[Module]:
    """Return every module in this process, but those whose `__init__` has not run."""
    _attribute((cls := _get("nn.Module"))(), "_modules")
    found = (each for each in all_objects() if issubclass(type(each), cls))
    return [each for each in found if "_modules" in vars(each)]


def own_parameters(module: Module) -> MutableMapping[str, Any]:
    """Return the dict of the module's own parameters. Unlike `setattr`, it accepts any tensor."""
    table: MutableMapping[str, Any] = _attribute(module, "_parameters")
    return table


def reset_parameter_table(module: Module) -> None:
    """Make `own_parameters` a plain dict again, after DeepSpeed has put its own subclass there."""
    import torch

    plain = type(own_parameters(torch.nn.Module()))
    # A wrapper from `torch.compile` would pass an assignment on to the module inside it.
    vars(module)["_parameters"] = plain(own_parameters(module).items())  # type: ignore[call-arg]


def intercept_calls(module: Module, handler: Callable[..., Any]) -> Callable[[], None]:
    """Turn `module(...)` into `handler(module, proceed, ...)`, and return what undoes that."""
    # Module.compile redirects calls through this attribute, which copies and pickles leave out.
    compiled = _attribute(module, "_compiled_call_impl")
    proceed = compiled or _attribute(module, "_call_impl")
    _set(module, "_compiled_call_impl", functools.partial(handler, module, proceed))
    return functools.partial(_set, module, "_compiled_call_impl", compiled)


def after_state_dict(module: Module, hook: Callable[..., None]) -> RemovableHandle:
    name = "_register_state_dict_hook" if _is_before("2.5") else "register_state_dict_post_hook"
    handle: RemovableHandle = _attribute(module, name)(hook)
    return handle


def before_load_state_dict(module: Module, hook: Callable[..., None]) -> RemovableHandle:
    if not _is_before("2.5"):
        return module.register_load_state_dict_pre_hook(hook)  # type: ignore[no-any-return]
    handle: RemovableHandle = _attribute(module, "_register_load_state_dict_pre_hook")(hook, True)
    return handle


def compiled_original(module: Module) -> Module | None:
    """If `module` is a wrapper from `torch.compile`, return the module inside it."""
    if not any(cls.__name__ == "OptimizedModule" for cls in type(module).__mro__):
        return None
    original: Module = _attribute(module, _COMPILED)
    return original


def uncompiled_key(key: str) -> str:
    """Return what a key of `state_dict()` would be if no part of the model were compiled."""
    return ".".join(part for part in key.split(".") if part != _COMPILED)


def is_extra_state(key: object) -> bool:
    """Return whether a key of `state_dict()` holds what `get_extra_state` has returned."""
    return bool(str(key).rpartition(".")[2] == _get("nn.modules.module._EXTRA_STATE_KEY_SUFFIX"))


def layer_versions(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the version metadata that a `state_dict()` carries for each layer, by its name."""
    return getattr(state, "_metadata", {})


def set_layer_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> None:
    vars(state)["_metadata"] = versions


def batch_norm_base() -> type:
    """Return a batch norm class for any number of dimensions, or else one that raises on use."""
    import torch

    def refuse(self: object, *args: object) -> None:
        raise lookup.missing("torch", "nn.modules.batchnorm._BatchNorm._check_input_dim")

    base = getattr(torch.nn.modules.batchnorm, "_BatchNorm", None)
    if base is None or not hasattr(base, "_check_input_dim"):
        return type("BatchNorm", (torch.nn.Module,), {"__init__": refuse})
    return type("BatchNorm", (base,), {"_check_input_dim": lambda self, input: None})


def is_joining(parallel: Module) -> bool:
    """Return whether a DistributedDataParallel is inside `Join`, with uneven inputs."""
    return bool(_attribute(parallel, "_join_config.enable"))


def has_parallel_model_without(parameters: list[Tensor]) -> bool:
    """Return whether there is a model under DDP or FSDP that has none of these parameters."""
    names = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}
    parallel = (x for x in all_modules() if names & {cls.__name__ for cls in type(x).__mro__})
    return any(set(parameters).isdisjoint(each.parameters()) for each in parallel)


def after_distributed_sampler(check: Callable[[Any], None]) -> None:
    """Have each new DistributedSampler given to `check`."""

    def create(original: Any, sampler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(sampler, *args, **kwargs)
        check(sampler)

    patches.wrap("torch", _get("utils.data.DistributedSampler"), "__init__", create)


# DTensors and FSDP2, which torch has under private names before 2.5 and 2.6

_PARALLELISM = tuple(
    f"torch.distributed.{name}" for name in ("fsdp", "_composable.fsdp", "tensor", "_tensor")
)
_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def _dtensor_module() -> Any:
    modules = map(sys.modules.get, ("torch.distributed.tensor", "torch.distributed._tensor"))
    return next((module for module in modules if hasattr(module, "DTensor")), None)


def dtensor_class() -> Any:
    """Return None unless the class has been imported."""
    return getattr(_dtensor_module(), "DTensor", None)


def is_dtensor(value: object) -> bool:
    return issubclass(type(value), dtensor_class() or ())


def replicated(like: Any) -> list[Any]:
    """Return the placements of a DTensor that is whole on every rank of another's mesh."""
    return [_dtensor_module().Replicate()] * len(like.placements)


def is_fully_sharded(module: Module) -> bool:
    """Return whether `fully_shard` has put its mixin before the module's own class."""
    return any(hasattr(base, "_get_fsdp_state") for base in type(module).__bases__)


def remove_parallelism(module: Any) -> None:
    """Undo what FSDP2 and tensor parallelism have done to one module, but for its DTensors."""
    if is_fully_sharded(module):
        module.reshard()
        module.__class__ = type(module).__bases__[-1]
        for name in [name for name in vars(module) if name.startswith("__composable_api_")]:
            del vars(module)[name]
    for name in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        vars(module).pop(name, None)
    for table in (_attribute(module, name) for name in _HOOK_TABLES):
        for key, hook in list(table.items()) if isinstance(table, dict) else ():
            function = getattr(hook, "hook", None) or getattr(hook, "func", hook)
            if str(getattr(function, "__module__", "")).startswith(_PARALLELISM):
                del table[key]


# Files

_loading = threading.Lock()


def load_safely(path: Path, mmap: bool = False) -> Any:
    """Read what `torch.save` has written, without running any code that the file names."""
    import torch

    if not _is_plain_archive(path):
        raise pickle.UnpicklingError(f"{path} is not in the format that torch.save writes.")
    with _newer_safe_types() if _is_before("2.6") else contextlib.nullcontext():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def _is_plain_archive(path: Path) -> bool:
    """Rule out tar files and TorchScript, which `weights_only` doesn't restrict before 2.6."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04" or not zipfile.is_zipfile(file):
            return False
        names = zipfile.ZipFile(file).namelist()
    return not any(name.endswith("/constants.pkl") for name in names)


@contextlib.contextmanager
def _newer_safe_types() -> Iterator[None]:
    """Let the safe loader take the data types that it takes from 2.6 on, such as Counter."""
    import torch

    constants = [x for x in vars(torch).values() if type(x) in (torch.dtype, torch.qscheme)]
    rebuilders = ("_rebuild_parameter_with_state", "_rebuild_qtensor")
    newer = {
        "_codecs.encode": codecs.encode,  # pickle rebuilds bytes with this
        "collections.Counter": collections.Counter,
        "torch.device": torch.device,
        **{str(constant): constant for constant in constants},
        **{f"torch._utils.{name}": _get(f"_utils.{name}") for name in rebuilders},
        **{f"__builtin__.{cls.__name__}": cls for cls in (bytearray, complex, set)},
    }
    allowed = _get("_weights_only_unpickler._get_allowed_globals")()
    with _loading:
        added = {name: value for name, value in newer.items() if name not in allowed}
        allowed.update(added)
        try:
            yield
        finally:
            for name in added:
                del allowed[name]


# Pickles


def relocate_storages(item: object, choose: Callable[[str], str]) -> tuple[Any, ...] | None:
    """For a `reducer_override`, have the receiver of a pickle choose its CUDA tensors' device.

    A tensor's pickle calls a function of torch's, which loads the data onto the sender's device. If
    `item` is that function, return how to pickle one that asks `choose` instead.
    """
    if item is getattr(sys.modules.get("torch.storage"), "_load_from_bytes", None):
        return functools.partial, (_load_storage, choose)
    return None


def same_gpu_if_present(location: str) -> str:
    cuda, index = _get("cuda"), int(location.removeprefix("cuda:"))
    return location if cuda.is_available() and index < cuda.device_count() else "cpu"


def current_gpu(location: str) -> str:
    cuda = _get("cuda")
    return f"cuda:{cuda.current_device()}" if cuda.is_available() else "cpu"


def _load_storage(choose: Callable[[str], str], data: bytes) -> Any:
    import torch

    def restore(storage: Any, location: str) -> Any:
        chosen = choose(location) if location.startswith("cuda:") else location
        return _get("serialization.default_restore_location")(storage, chosen)

    return torch.load(io.BytesIO(data), map_location=restore, weights_only=False)


# Process groups and GPUs

_NCCL_VARIABLES_TURNED_OFF = (
    "TORCH_NCCL_BLOCKING_WAIT",
    # Torch's watchdog would kill the process a minute after an error.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
    # Its monitor would kill the process if an abort blocks, as one does during a start.
    "TORCH_NCCL_ENABLE_MONITORING",
    # After an error the monitor would sleep for 8 minutes, and the group's destructor waits for it.
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
)


def gloo_options(address: str, timeout: timedelta) -> Any:
    backend = _get("distributed.ProcessGroupGloo")
    options = _attribute(backend, "_Options")()
    _set(options, "_devices", [backend.create_device(hostname=address)])
    _set(options, "_threads", 1)
    _set(options, "_timeout", timeout)
    return options


def create_nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a ProcessGroupNCCL that leaves NCCL's errors to its owner, and can be aborted."""
    group_class = _get("distributed.ProcessGroupNCCL")
    options = _attribute(group_class, "Options")()
    _set(options, "is_high_priority_stream", True)
    _set(options, "_timeout", timeout)
    # NCCL can safely abort only a nonblocking communicator. But those hang at random in NCCL 2.26,
    # which torch 2.7 has, and earlier versions of torch handle them only in part.
    if not _is_before("2.8"):
        _set(_attribute(options, "config"), "blocking", 0)
    # The group reads these as it is constructed, so the program's own groups are not affected.
    before = {name: os.getenv(name) for name in _NCCL_VARIABLES_TURNED_OFF}
    try:
        os.environ.update(dict.fromkeys(before, "0"))
        return group_class(store, rank, size, options)
    finally:
        for name, value in before.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value


def aborter(group: Any) -> Callable[[], None]:
    """Return the method that ends an NCCL group without waiting for its other ranks."""
    method: Callable[[], None] = _attribute(group, "_shutdown" if _is_before("2.6") else "abort")
    return method


def has_nccl_failed(work: Any) -> bool:
    """Return whether NCCL has reported an asynchronous error. Before 2.6, torch doesn't tell.

    `work.wait()` would raise that error, but first aborts the communicator. The GPU would then go
    on with invalid results before the caller could stop the program from using them.
    """
    if not (work.is_completed() and hasattr(work, "get_future_result")):  # The first call polls.
        return False
    result = work.get_future_result()
    return bool(result.done() and result.wait())  # WorkResult.SUCCESS is 0.


def is_nccl_error(error: RuntimeError) -> bool:
    """Torch's alltoall raises NCCL's errors as plain RuntimeErrors."""
    return isinstance(error, _get("distributed.DistError")) or str(error).startswith("NCCL Error")


def never_destroy(group: Any) -> None:
    """Leak a Gloo group, since its destructor would wait for unfinished work, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def allgather_into(group: Any, target: Tensor, source: Tensor) -> Any:
    return _attribute(group, "_allgather_base")(target, source)


def reducescatter_into(group: Any, target: Tensor, source: Tensor) -> Any:
    return _attribute(group, "_reduce_scatter_base")(target, source)


def current_stream_handle(gpu: device) -> int:
    """Identify the current stream. Unlike `current_stream`, this only reads a thread-local."""
    return int(_get("_C._cuda_getCurrentRawStream")(gpu.index))


def libuv_store_takes_a_socket() -> bool:
    """Return whether TCPStore's libuv server can listen on a socket that is already bound."""
    return not _is_before("2.9")


def gpu_uuid(gpu: device) -> str:
    import torch

    properties = torch.cuda.get_device_properties(gpu)  # this also initializes the CUDA driver
    if hasattr(properties, "uuid"):
        return str(properties.uuid)
    # torch 2.3 doesn't give the UUID, so ask the driver, which numbers the GPUs as torch does.
    index = torch.cuda.current_device() if gpu.index is None else gpu.index
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    found = ctypes.create_string_buffer(16)
    status = driver.cuDeviceGet(ctypes.pointer(handle), index)
    if status := status or driver.cuDeviceGetUuid(found, handle):
        raise RuntimeError(f"The CUDA driver gave error {status} for the UUID of GPU {index}.")
    return str(uuid.UUID(bytes=found.raw))


def count_torch_calls(subgroups: bool = False) -> int:
    """Return how many collectives have been begun on torch's process groups of all ranks.

    A background thread calls this to diagnose a stall. Where torch can't tell, the count is 0 and
    the stall is reported as an ordinary wait, so a missing name is no error here.
    """
    try:
        distributed = sys.modules["torch.distributed"]
        groups = list(distributed.distributed_c10d._world.pg_map)
        size = distributed.get_world_size()
        counted = (each for each in groups if subgroups or each.size() == size)
        return sum(each._get_sequence_number_for_group() for each in counted)
    except (AttributeError, KeyError, RuntimeError, ValueError):  # no process group can be counted
        return 0
