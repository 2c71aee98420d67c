"""Serve the programs that call `deepspeed.initialize` themselves."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from hvrun._checkpoint import sharded
from hvrun._engine import runtime
from hvrun._engine.notices import warn_once
from hvrun.torch._zero import fitting, library, pieces
from hvrun.torch._zero.flat_state import FlatState
from hvrun.torch._zero.meetings import FORWARD, Meetings, Want
from hvrun.torch._zero.weights import Weights

_NO_CLIPPING = (
    "The DeepSpeed config sets no gradient_clipping, so nothing is clipped, though DeepSpeed by "
    "itself would clip to 1.0. Set it, to 0 for none, to silence this."
)


def on_import(deepspeed: ModuleType) -> None:
    library.prepare(deepspeed)
    original = deepspeed.initialize

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        return _initialize(deepspeed, original, given) if runtime.is_usable() else original(**given)

    vars(deepspeed)["initialize"] = initialize


def _initialize(deepspeed: ModuleType, original: Callable[..., Any], given: dict[str, Any]) -> Any:
    current, kind = runtime.current(), deepspeed.get_accelerator().device_name()
    arguments = given.get("args")
    from_flag = getattr(arguments, "deepspeed_config", None)
    own = given.get("config") or given.get("config_params") or from_flag or {}
    if not isinstance(own, Mapping):
        own = deepspeed.load_ds_config(os.fspath(own))
    if not (own or current.settings.zero):
        return original(**given)  # which says what is missing
    if not (current.settings.zero or "gradient_clipping" in own) and current.is_rank_zero:
        warn_once(_NO_CLIPPING)
    config = fitting.merged(dict(own), current.settings.zero or {})
    given["config"], ignored = fitting.for_engine(config, on_cpu=kind == "cpu")
    library.report(ignored)
    if from_flag:  # DeepSpeed takes a config from one place only
        given["args"] = copy.copy(arguments)
        given["args"].deepspeed_config = None
    if given.get("model_parameters") is not None:
        given["model_parameters"] = list(given["model_parameters"])
    groups = _groups(given)
    library.join_ranks(torch.device(kind, int(os.environ["LOCAL_RANK"])))
    weights = Weights(given["model"])
    engine, *others = original(**given)
    if _is_only_data_parallel(engine):
        _Adopted(engine, weights, groups)
    else:
        for each in (engine, engine.module, engine.optimizer or engine):
            sharded.registry[each] = _Unreachable()
    return engine, *others


def _groups(given: dict[str, Any]) -> list[list[torch.Tensor]]:
    """Return the optimizer's parameters as they are before DeepSpeed flattens them."""
    listed = getattr(given.get("optimizer"), "param_groups", None) or given.get("model_parameters")
    if not (listed and isinstance(listed[0], dict)):
        return [listed or list(given["model"].parameters())]
    for group in listed:
        if not isinstance(parameters := group["params"], list):
            group["params"] = [parameters] if torch.is_tensor(parameters) else list(parameters)
    return [list(group["params"]) for group in listed if group["params"]]


def _is_only_data_parallel(engine: Any) -> bool:
    on_disk = any(
        getattr(engine.optimizer, x, 0) for x in ("swap_optimizer", "params_in_nvme_and_cpu")
    )
    alike = engine.dp_world_size == runtime.current().placement.size and not engine.has_moe_layers
    return alike and not (on_disk or engine.pipeline_parallelism)


class _Adopted:
    """Makes an engine's stalls visible, its state fit for Checkpoints, and its model returnable."""

    def __init__(self, engine: Any, weights: Weights, groups: list[list[Any]]) -> None:
        self._engine, self._weights = engine, weights
        self._meetings = Meetings.current()
        for number, member in list(self._meetings.members.items()):
            if isinstance(member, _Adopted) and getattr(member._engine, "_destroyed", False):
                del self._meetings.members[number]
                member._forget()
        self._number = self._meetings.enrol(self)
        self._pass = -1
        weights.attach(engine, pieces.locate(engine))
        if weights.pieces and engine.basic_optimizer:
            for optimizer in (engine.optimizer, engine.basic_optimizer):
                sharded.registry[optimizer] = FlatState(engine.optimizer, groups, weights.pieces)
        self._meet_before("save_checkpoint", "engine.save_checkpoint()")
        self._meet_before("_backward_prologue", "engine.backward()", self._is_new_pass)
        if engine.zero_optimization_stage() == 3:
            engine.forward = self._forward

    def fetch(self, want: Want, keep: bool) -> Any:
        raise NotImplementedError("DeepSpeed's own state_dict() methods stay as they are.")

    def make_whole(self, keep: bool) -> None:
        self._weights.release(keep)
        self._forget()
        module = self._engine.module
        self._engine.__reduce_ex__ = lambda protocol: (operator.getitem, ([module], 0))

    def is_in(self, result: object) -> bool:
        return self._weights.is_in(result)

    def _forget(self) -> None:
        self._weights.disown()
        for optimizer in filter(None, (self._engine.optimizer, self._engine.basic_optimizer)):
            sharded.registry.pop(optimizer, None)

    def _meet(self, kind: str) -> None:
        if runtime.active and runtime.active.world is self._meetings.group:
            self._meetings.meet(kind, self._number)

    def _meet_before(self, name: str, kind: str, due: Callable[[], bool] = lambda: True) -> None:
        original = getattr(self._engine, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if due():
                self._meet(kind)
            return original(*args, **kwargs)

        setattr(self._engine, name, method)

    def _is_new_pass(self) -> bool:
        previous, self._pass = self._pass, torch._C._current_graph_task_id()
        return previous != self._pass

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._weights.engine:
            self._meet(FORWARD)
        if self._weights.engine:
            return type(self._engine).forward(self._engine, *args, **kwargs)
        return self._engine.module(*args, **kwargs)


class _Unreachable:
    def gather(self) -> dict[str, Any] | None:
        raise NotImplementedError(
            "Checkpoints can't hold an engine with pipeline, tensor or expert parallelism, or with "
            "offload to NVMe. Use its save_checkpoint and load_checkpoint."
        )

    def scatter(self, state: dict[str, Any] | None) -> None:
        self.gather()
