"""Start, step and stop the DeepSpeed engine behind a `ZeroOptimizer`.

The DeepSpeed engine is given a delegate optimizer, which runs the user's own `step` on this rank's
shard of each parameter. So parameter groups, schedulers and unused parameters behave as they do
without ZeRO.

At stages 1 and 2, DeepSpeed holds shadow parameters, which share the memory of the real ones. The
user's model then carries none of DeepSpeed's hooks, and hvrun decides the order of reduction.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from hvrun._common.errors import MismatchError
from hvrun._common.zero_config import SECTION, Config
from hvrun._engine import runtime
from hvrun._engine.runtime import warn_once
from hvrun._internals import deepspeed as deepspeed_internals
from hvrun._internals import torch as torch_internals
from hvrun.torch._zero import library, precision, shards
from hvrun.torch._zero.gradients import BackwardNegotiator, GradientShards, ZeroReducer, in_backward
from hvrun.torch._zero.guard import STATE, WEIGHTS, CollectiveGuard, GuardRequest
from hvrun.torch._zero.model import ModelHooks
from hvrun.torch._zero.module_state import ShardedWeights
from hvrun.torch._zero.optimizer_state import OptimizerState
from hvrun.torch._zero.results import Result
from hvrun.torch._zero.shards import ParamState, Shard
from hvrun.torch._zero.writes import OffloadedWrites, ReplicatedWrites, check_apart

_NO_MODEL = (
    "ZeRO stage 3, bf16 and fp16 need one module that holds all of the optimizer's parameters, and "
    "that the loop calls as model(...), not as model.forward(...) or in a compiled function."
)
_UNSHARDED = (
    "This optimizer can't train any more: its shards were given up when a newer one took its "
    "parameters, another rank finished, or hvd.shutdown() was called."
)
_STATE_GONE = (
    "This rank no longer has this ZeRO optimizer's state. Call its state_dict() before "
    "hvd.shutdown(), and before a newer optimizer takes its parameters."
)
_ADDED_LATE = (
    "Under ZeRO, an optimizer can't gain parameters in the middle of a step. Call add_param_group "
    "after step(), and before the model's next call."
)
_STEP_IN_BACKWARD = (
    "At ZeRO stages 2 and 3, optimizer.step() can't run in a hook of backward(), where the "
    "gradients are not yet reduced. Call it after backward(): ZeRO frees gradients early anyway."
)
_SKIPPED = "The gradients were not finite, so ZeRO has skipped the step."
# Holding as many gradients as fill DeepSpeed's default bucket, of 5e8, would double its memory.
_HELD_ELEMENTS_ON_GPU = 50_000_000


class ZeroTrainer:
    """One optimizer's DeepSpeed engine and sharded state. It is a `Participant` of the guard.

    The DeepSpeed engine starts late, so that the program can first load or broadcast weights:
    at the first call of the model where that is needed, and otherwise at the first reduction.
    It can't take further parameters, so when the optimizer gains some, a new one starts likewise.
    """

    def __init__(self, optimizer: Any, config: Config, summed: bool) -> None:
        self._groups = optimizer.param_groups
        self._config, stage = config, int(config[SECTION]["stage"])
        on_cpu = all(p.is_cpu for group in self._groups for p in group["params"])
        # This checks the config and warns of ignored options. The device may yet change.
        may_move = stage == 3 and torch.cuda.is_available()
        fitted = library.config_for_optimizer(config, on_cpu and not may_move)
        self._dtype = precision.dtype_of(fitted)
        # A weak reference lets the DeepSpeed engine be freed once the program drops the optimizer.
        self.optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self.guard = guard = CollectiveGuard.current()
        self.id = guard.register(self)
        self.engine: Any = None
        self.shards: list[Shard] = []
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []
        """These are removed when the optimizer retires."""
        self._indices: dict[int, int] = {}  # in the reducer, by the parameter's id
        self._loss_scale: float | None = None
        self._shadows: list[Any] = []
        self._writes: ReplicatedWrites | None = None
        self._offloaded_writes = OffloadedWrites([])
        self._is_unsharded = False
        self._step: Callable[[Any], Any] | None = None
        self._step_result: Any = None

        def make_negotiator() -> BackwardNegotiator:
            precision.ToScale.wanted = self._smallest_loss_scale
            elements = fitted[SECTION].get("reduce_bucket_size", _HELD_ELEMENTS_ON_GPU)
            return BackwardNegotiator(guard, int(elements))

        self._negotiator = runtime.current().shared(BackwardNegotiator, make_negotiator)
        factor = guard.communicator.size if summed else 1
        self.reducer = ZeroReducer(
            self._negotiator,
            self.id,
            stage,
            factor,
            self._start_without_model,
            self._add_new_parameters,
        )
        self.state = OptimizerState(self.reducer.parameters, optimizer.state)
        self._negotiator.reducers[self.id] = self.reducer
        self._model = ModelHooks(guard, self.id, self._dtype, self)
        self._needs_model = stage == 3 or self._dtype != torch.float32
        try:
            self._add_new_parameters()
        except ValueError:
            self._retire()
            raise

    def step(self, step: Callable[[Any], Any]) -> Any:
        """Have `step` run the user's optimizer on the shards, and return its result."""
        if self._is_unsharded:
            raise RuntimeError(_UNSHARDED)
        reducer, weights = self.reducer, self._model.weights
        if reducer.stage > 1 and in_backward():
            raise RuntimeError(_STEP_IN_BACKWARD)
        reducer.flush()
        reducer.check_complete(self._order())
        self._update_shadows()

        def detail() -> tuple[Any, ...]:
            written = self._writes.summary() if self._writes else weights and weights.take_writes()
            held = weights.held() if weights else set()
            return reducer.present, self.state.loaded is not None, written, held

        present, have_loaded, writes, held = zip(
            *self.guard.agree("optimizer.step()", self.id, detail), strict=True
        )
        if self._writes:
            self._writes.compare(writes)
        elif weights:
            weights.compare_writes(writes)
        reducer.present = set().union(*present)
        if not reducer.present:
            return None
        gradients = reducer.ready_to_step()
        self.state.take_changes(self.shards)
        self.state.scatter_loaded(self.shards, list(have_loaded), self._groups)
        had_placeholders = reducer.remove_placeholders()  # DeepSpeed must not see them
        for shard in self._offloaded_writes.changed() if gradients.is_offloaded else self.shards:
            shard.refresh_master()
        self._step, self._step_result = step, None
        is_applied = gradients.step()
        if gradients.is_offloaded:
            self._offloaded_writes.remember()
        self._follow_shadows()
        if weights and is_applied and any(held):
            stepped = {reducer.parameters[index] for index in set().union(*present)}
            weights.update_held(set().union(*held), stepped)
        self.state.show()
        reducer.after_step(had_placeholders)
        if not is_applied and self._dtype != torch.half:  # there, the loss scale causes skips
            warn_once(_SKIPPED)
        result, self._step, self._step_result = self._step_result, None, None
        return result

    def set_loss_scale(self, scale: float | None) -> None:
        """Set a saved loss scale now, or as soon as the DeepSpeed engine starts."""
        self._loss_scale = scale
        if scale and self.engine and deepspeed_internals.has_dynamic_loss_scale(self.engine):
            deepspeed_internals.set_loss_scale(self.engine, scale)

    # The optimizer's state. A `state_dict()` numbers the parameters by their place in the groups.

    def whole_state(self) -> dict[int, ParamState]:
        if self.state.loaded is not None:
            return self.state.loaded
        if runtime.active is not self._negotiator.runtime or self.id not in self.guard.participants:
            raise RuntimeError(_STATE_GONE)
        whole: dict[int, ParamState] = self.guard.agree(STATE, self.id)
        return whole

    def gather_state(self, keep: bool) -> dict[int, ParamState]:
        self._follow_optimizer()
        return self.state.gather(self.shards, keep)

    def to_state_dict(self, whole: dict[int, ParamState]) -> dict[str, Any]:
        by_place = {place: whole[i] for place, i in enumerate(self._order()) if i in whole}
        saved = shards.to_state_dict(self._groups, by_place)
        if self.engine and self.engine.fp16_enabled():
            saved["loss_scale"] = deepspeed_internals.loss_scale(self.engine)
        return saved

    def load_state(self, saved: dict[str, Any] | None) -> None:
        """Take a `state_dict()`, or None if another rank has the one that is to be scattered."""
        self.state.loaded = None
        if saved:
            order, by_place = self._order(), shards.from_state_dict(saved)
            self.state.loaded = {order[place]: state for place, state in by_place.items()}

    # The guard's calls

    def gather(self, request: GuardRequest, keep: bool) -> Any:
        return self.gather_state(keep) if request.kind == STATE else self._model.serve(request)

    def needed_by(self, result: Result) -> list[str]:
        weights, optimizer = self._model.weights, self.optimizer()
        needed = (
            [WEIGHTS] if result.program_continues or (weights and weights.is_in(result)) else []
        )
        # Without knowing what the program will return, only rank 0 spends memory on the state.
        if result.holds([optimizer or self, self.state.visible]) and (
            not result.program_continues or (optimizer and self.guard.communicator.group_rank == 0)
        ):
            needed.append(STATE)
        return needed

    def restore(self, kind: str, keep: bool) -> None:
        if kind == WEIGHTS:
            self._unshard(keep)
            return
        whole = self.gather_state(keep)
        if keep:
            self.state.show_whole(whole)

    # The model's calls

    def is_outdated(self) -> bool:
        """Return whether the optimizer has parameters that the DeepSpeed engine lacks."""
        self._add_new_parameters()
        return bool(self.engine) and not self.reducer.shards

    def stop_engine(self) -> None:
        """Make the weights whole on all ranks, and the state on rank 0, for another start."""
        self.reducer.drop_discarded()
        if self.reducer.has_reduced_gradients():
            raise RuntimeError(
                "At ZeRO stage 3, a model can't gain or lose parameters in the middle of a step."
            )
        self.guard.agree("a change of the parameters", self.id)
        is_first = self.guard.communicator.group_rank == 0
        whole = self.gather_state(keep=is_first)
        self.state.sharded, self.state.loaded = {}, whole if is_first else None
        if self.engine.fp16_enabled():
            self._loss_scale = deepspeed_internals.loss_scale(self.engine)
        self._destroy_engine(keep=True)
        self.shards, self._shadows, self.engine, self.reducer.shards = [], [], None, None
        if self._needs_model:
            self._model.find_model(self.reducer.parameters)

    def start_engine(self, weights: ShardedWeights | None, gpu: torch.device | None = None) -> None:
        """Start DeepSpeed, on all ranks together.

        `weights` are the model's, if that is needed, and `gpu` is the one that holds its inputs.
        """
        parameters = self.reducer.parameters
        self._agree_to_start(weights)
        check_apart(zip(self._labels(), parameters, strict=True))
        originals = [parameter.data.cpu() for parameter in parameters] if weights else []
        at_stage_3, device = self.reducer.stage == 3, parameters[0].device
        if at_stage_3 and weights and gpu and all(each.is_cpu for each in weights.parameters):
            weights.home, device = device, gpu
        given = (
            parameters if at_stage_3 else [nn.Parameter(p.data.contiguous()) for p in parameters]
        )
        rounded: dict[torch.Tensor, torch.Tensor] = {}  # the weights that the optimizer lacks
        if weights and self._dtype != torch.float32:
            others = (p for p in weights.parameters if id(p) not in self._indices)
            rounded = {p: p.data.cpu() for p in others if p.dtype == torch.float32}
            precision.cast(weights.module, self._dtype)
        # DeepSpeed leaves out frozen parameters for good, and the program may unfreeze them later.
        frozen = [parameter for parameter in given if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        module = weights.module if weights and at_stage_3 else nn.ParameterList(given)
        delegate = _DelegateOptimizer(given, self._update)
        config = library.config_for_optimizer(self._config, on_cpu=device.type == "cpu")
        self.engine = library.start_engine(module, delegate, config, device)
        for parameter in frozen:
            parameter.requires_grad_(False)
        located = shards.locate_shards(self.engine)
        self.shards = [located[parameter] for parameter in given]
        # DeepSpeed has made its float32 masters from weights that were already rounded to half.
        for shard, original in zip(self.shards, originals, strict=False):
            shard.master.copy_(shard.slice_whole(original))
        if not at_stage_3:
            located = dict(zip(parameters, self.shards, strict=True))
            self._shadows = given
            self._follow_shadows()
            flat = deepspeed_internals.flat_weights(self.engine)
            self._writes = ReplicatedWrites(parameters, self._labels(), flat)
        if weights:
            weights.attach(self.engine, located)
            weights.keep_unrounded(rounded)
        self._offloaded_writes = OffloadedWrites(self.shards)
        self.set_loss_scale(self._loss_scale)
        self.reducer.shards = GradientShards(self.engine, list(given), self.shards)

    def _follow_optimizer(self) -> None:
        """The program may have assigned to `optimizer.param_groups` or `optimizer.state`."""
        if optimizer := self.optimizer():
            self._groups, self.state.visible = optimizer.param_groups, optimizer.state

    def _order(self) -> list[int]:
        """Return the reducer's index of each parameter in the optimizer's groups."""
        self._add_new_parameters()
        return [self._indices[id(p)] for group in self._groups for p in group["params"]]

    def _add_new_parameters(self) -> None:
        """Hook the parameters that are new in the optimizer's groups, however they got there."""
        self._follow_optimizer()
        known = self._indices
        new = {id(p): p for group in self._groups for p in group["params"] if id(p) not in known}
        if not new:
            return
        parameters = list(new.values())
        if self._is_unsharded:
            raise RuntimeError(_UNSHARDED)
        self.reducer.drop_discarded()
        if self.reducer.has_reduced_gradients() or (self._needs_model and in_backward()):
            raise RuntimeError(_ADDED_LATE)
        for other in self._others():
            if not new.keys().isdisjoint(other._indices):
                other._retire()
        if unsupported := {p.dtype for p in parameters} - {torch.float32, self._dtype}:
            raise ValueError(
                f"ZeRO trains float32 parameters, and some are {unsupported.pop()}. For half "
                "precision, give zero= a config that enables bf16 or fp16."
            )
        known.update({key: index for index, key in enumerate(new, len(known))})
        self.reducer.add_parameters(parameters)
        if self._needs_model and not self.engine:
            self._model.find_model(self.reducer.parameters)

    def _unshard(self, keep: bool) -> None:
        self._is_unsharded = True
        self._negotiator.reducers.pop(self.id, None)
        self.reducer.close()
        self._destroy_engine(keep)

    def _destroy_engine(self, keep: bool) -> None:
        self._model.remove(keep)
        self._writes, self._offloaded_writes = None, OffloadedWrites([])
        if self.engine and not self._needs_model:
            self.engine.destroy()

    def _retire(self) -> None:
        """Give the whole weights back to the model on every rank, and free everything else."""
        self._unshard(keep=True)
        del self.guard.participants[self.id]
        for hook in self.hooks:
            hook.remove()
        self.state.sharded, self.shards, self._shadows, self.engine = {}, [], [], None

    def _others(self) -> list[ZeroTrainer]:
        participants = self.guard.participants.values()
        return [each for each in participants if isinstance(each, ZeroTrainer) and each is not self]

    def _smallest_loss_scale(self) -> float:
        """Return the scale for a backward pass, which may reach any DeepSpeed engine."""
        engines = [each.engine for each in (self, *self._others()) if each.engine]
        return min(map(deepspeed_internals.loss_scale, engines), default=1.0)

    def _start_without_model(self) -> GradientShards:
        if self._needs_model:
            raise RuntimeError(_ADDED_LATE if self.engine else _NO_MODEL)
        if self.engine:
            self.stop_engine()
        self.start_engine(None)
        assert self.reducer.shards
        return self.reducer.shards

    def _labels(self) -> list[str]:
        names = getattr(self.optimizer(), "_parameter_names", {})
        parameters = self.reducer.parameters
        return [names.get(p) or f"a parameter of shape {list(p.shape)}" for p in parameters]

    def _untied(self) -> dict[torch.Tensor, torch.Tensor]:
        """Return the parameters whose memory or layout is not their shadows', with those."""
        return {
            each: shadow
            for each, shadow in zip(self.reducer.parameters, self._shadows, strict=False)
            if (each.data_ptr(), each.shape) != (shadow.data_ptr(), shadow.shape)
            or not each.is_contiguous()
        }

    def _update_shadows(self) -> None:
        if not (untied := self._untied()):
            return
        check_apart(zip(self._labels(), self.reducer.parameters, strict=True))
        flat = deepspeed_internals.flat_weights(self.engine)
        # After a swap or a transposition, one copy would overwrite the source of another.
        for parameter in untied:
            if 0 <= parameter.data_ptr() - flat.data_ptr() < flat.nbytes:
                parameter.data = parameter.data.clone()
        for parameter, shadow in untied.items():
            now, before = ((x.dtype, x.device, x.shape) for x in (parameter, shadow))
            if now != before:
                raise RuntimeError(
                    "Under ZeRO, a parameter must keep its shape, dtype and device once it has "
                    "trained. Resize, move or cast it before the first backward pass."
                )
            shadow.data.copy_(parameter.data)
        # The first backward pass has kept the parameters in their own memory. Free that now,
        # since the update has the peak of the memory use.
        self._follow_shadows()

    def _follow_shadows(self) -> None:
        """Give each parameter its shadow's memory, or else a copy of its values.

        A parameter stays in its own memory while a tensor or a NumPy array shares that.
        """
        untied = self._untied()
        shared = set(torch_internals.with_other_users(list(untied)))
        for parameter, shadow in untied.items():
            if parameter in shared:
                parameter.data.copy_(shadow.data)
            else:
                # A plain view would take the whole flat buffer along into a pickle. Unlike a
                # tensor, a capsule is also accepted while another GPU is the current one.
                parameter.data = from_dlpack(to_dlpack(shadow.data))

    def _agree_to_start(self, weights: ShardedWeights | None) -> None:
        """Check that the ranks have the same parameters, and retire optimizers that all dropped."""
        others = self._others()
        names = getattr(self.optimizer(), "_parameter_names", {})
        layout = [(names.get(p), list(p.shape)) for p in self.reducer.parameters]
        dropped = {other.id for other in others if other.optimizer() is None}
        digest = zlib.crc32(repr(layout).encode())
        details = self.guard.agree("the start of training", self.id, lambda: (digest, dropped))
        if len({digest for digest, _ in details}) > 1:
            raise MismatchError(
                "Under ZeRO, the ranks' optimizers must list the same parameters in one order."
            )
        for other in others:
            theirs = other._model.weights
            if all(other.id in dropped for _, dropped in details):
                other._retire()  # as between two folds of a cross-validation
            elif weights and theirs and not set(weights.parameters).isdisjoint(theirs.parameters):
                raise RuntimeError(
                    "ZeRO stage 3, bf16 and fp16 allow only one optimizer for each model. "
                    "Use one optimizer with several parameter groups instead."
                )

    def _update(self, flat: torch.Tensor) -> None:
        """Step on the shards in one flat buffer. The other shards have no gradient meanwhile."""
        assert flat.grad is not None
        assert self._step
        chosen: dict[torch.Tensor, tuple[torch.Tensor, ParamState]] = {}
        for index, shard in enumerate(self.shards):
            master = shard.master.requires_grad_()
            if index in self.reducer.present and shard.flat is flat:
                master.grad = shard.slice_flat(flat.grad)
            chosen[self.reducer.parameters[index]] = (
                master,
                self.state.sharded.setdefault(index, {}),
            )
        self._step_result = shards.step_on_shards(self.optimizer(), chosen, self._step)


class _DelegateOptimizer(torch.optim.Optimizer):
    """The optimizer that DeepSpeed is given. DeepSpeed replaces its parameters by flat buffers."""

    def __init__(self, parameters: list[Any], update: Callable[[torch.Tensor], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._update = update

    @torch_internals.without_step_hooks  # global step hooks must run only for the user's step
    def step(self, closure: None = None) -> None:
        for flat in self.param_groups[0]["params"]:
            self._update(flat)
