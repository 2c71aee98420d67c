"""Reduce all gradients of a tape or an optimizer in one blocking collective.

A reduction has two halves. `Reducer.reduce` works on the framework's tensors, so in a `tf.function`
it runs only once, when the step is traced. `Reducer._reduce_on_host` works on the engine's arrays,
and runs at every step.

The second half has two more tasks. It pairs this rank's gradients with those of the other ranks, by
their variables' names or else by position (`_pairing`). And it leaves out the gradients that a tape
or `hvd.allreduce` has reduced already, so that none is reduced twice (`_tracker`).
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvrun._common.errors import MismatchError
from hvrun._control.client.control_client import is_elastic
from hvrun._engine import runtime
from hvrun._engine.api import options
from hvrun._engine.api.options import NoneCompressor
from hvrun._engine.api.process_sets import ProcessSet, communicator_of, global_process_set
from hvrun._engine.communicator import Communicator
from hvrun._engine.ops.collective import DeviceMismatchError, new_output
from hvrun._engine.ops.gradients import Gradient
from hvrun._internals.keras import as_list, identity, library_of, model_weights
from hvrun._transport.reduce_ops import Adasum, Average, Sum
from hvrun.keras import _devices
from hvrun.keras._backend import HostGradient, HostGradients, KerasBackend
from hvrun.keras._exchange import Outcome, allreduce_with_votes, share
from hvrun.keras._fit_context import active_fits
from hvrun.keras._pairing import Pairing, check_same_variables, name_of, pairing_keys
from hvrun.keras._replicas import StepReplicas
from hvrun.keras._tracker import gradient_tracker

_NONE_IN_GRAPH = (
    "In a tf.function, a gradient that is None on one rank must be None on all. Replace it by "
    "zeros, or run eagerly."
)
_HELD = (
    "{0} passes gradients on to a distributed optimizer, so it sees them before they are reduced. "
    "Wrap the outer optimizer instead: hvd.DistributedOptimizer({0}(...))."
)


class _TracedCall(NamedTuple):
    """What `reduce` passes to its host half. The lists and positions leave out local variables."""

    names: tuple[str, ...]
    identities: list[Hashable]
    """The entry is None for a plain tensor that a tape has watched."""
    shapes: list[Any]
    variables: list[Any]
    returned: set[int]
    """The positions of the very tensors that a tape or `hvd.allreduce` has returned."""
    local: set[Hashable]
    """The identities of the local variables."""
    applying: bool
    in_graph: bool
    unordered_name: str | None


class Reducer:
    """The reduction settings of one `DistributedOptimizer` or `DistributedGradientTape`.

    A "variable" here is anything that a gradient was taken with respect to, so it may also be a
    tensor that a tape has watched. The gradients of local variables stay on their rank.
    """

    activity = 0
    """A count that grows whenever any reducer of this process is created or reduces."""

    def __init__(
        self,
        backend: KerasBackend,
        compression: Any,
        sparse_as_dense: bool,
        op: int,
        gradient_predivide_factor: float,
        process_set: ProcessSet,
        scale_local_gradients: bool,
        for_tape: bool = False,
    ) -> None:
        if not isinstance(process_set, ProcessSet):
            raise ValueError(f"process_set must be a ProcessSet, not {process_set!r}.")
        if runtime.is_usable() and runtime.current().settings.zero:
            raise ValueError(
                "zero= shards PyTorch's optimizers only, not Keras' or TensorFlow's. "
                "Run this job without it."
            )
        self.backend = backend
        self.process_set = process_set
        self.sparse_as_dense = sparse_as_dense
        self.reduction = options.gradient_reduction(op, gradient_predivide_factor)
        self.compression = compression
        self.holder: str | None = None
        """The class of a plain optimizer that passes its gradients on to this one."""
        self._scale_local_gradients = scale_local_gradients
        self._for_tape = for_tape
        self.pair_by(Pairing.NAMES)
        # Holding the variables keeps Python from reusing their ids.
        self._local_variables: dict[Hashable, Any] = {}
        self._local_layers: list[Any] = []
        self.replicas = StepReplicas(backend, for_tape, self._local_variables)
        self.steps = 0
        """An optimizer's reductions so far. An elastic reset starts the count again."""
        self._communicator: Communicator | None = None
        self._awaits_apply = False
        Reducer.activity += 1

    @property
    def has_peers(self) -> bool:
        """Whether to reduce at all. An elastic job's graph may get peers after it is traced."""
        return self.process_set.included() and (
            communicator_of(self.process_set).size > 1 or is_elastic()
        )

    @property
    def is_bound_to_process(self) -> bool:
        """Whether the settings refer to objects that mean nothing in another process."""
        is_global = self.process_set is global_process_set
        return bool(self._local_variables or self._local_layers or not is_global)

    def pair_by(self, pairing: Pairing) -> None:
        """Set the first pairing to try. The looser ones follow if the ranks' keys differ."""
        self._first_pairing = self._pairing = pairing

    def keep_local(self, variable: Any) -> None:
        """Don't reduce this variable's gradient."""
        self._local_variables[identity(variable)] = variable

    def keep_layers_local(self, local_layers: Any) -> None:
        """Don't reduce the gradients of a layer or a list of layers, which may not be built yet."""
        for layer in as_list(local_layers):
            library = library_of(layer)
            if library is None or not isinstance(layer, library.layers.Layer):
                raise ValueError(f"local_layers must hold only Keras layers, not {layer!r}.")
            self._local_layers.append(layer)

    def is_local(self, variable: Any) -> bool:
        return identity(variable) in self._local_variables

    def keys_of(self, variables: Sequence[Any]) -> dict[str, Any]:
        """Return the variables that are not local, by the keys under which they are now paired."""
        shared = [variable for variable in variables if not self.is_local(variable)]
        keys = pairing_keys(tuple(map(name_of, shared)), self._pairing)
        return dict(zip(keys, shared, strict=True))

    def mark(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        """Mark reduced gradients that go to the program, so that an optimizer knows them again."""
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None and not self.is_local(variable):
                self.backend.mark_reduced(gradient, self.process_set)

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], applying: bool = False
    ) -> tuple[list[Any], Any]:
        """Return the reduced gradients, and whether a replica check is due on all ranks.

        `applying` means that the gradients come from the program, on their way into an optimizer.
        Those that a tape or `hvd.allreduce` has reduced already are then left as they are.
        """
        backend, results = self.backend, list(gradients)
        for layer in self._local_layers:  # A layer may have been built since the last call.
            for weight in model_weights(layer):
                self.keep_local(weight)
        if not self.has_peers:
            gradient_tracker().trains_alone = True
            return results, False
        if self.sparse_as_dense:
            results = [None if g is None else backend.densify(g) for g in results]

        shared = [i for i, variable in enumerate(variables) if not self.is_local(variable)]
        inputs, shared_variables = [results[i] for i in shared], [variables[i] for i in shared]
        if self.reduction.op not in (Average, Sum) and any(map(backend.is_sparse, inputs)):
            raise NotImplementedError(
                "Sparse gradients need op=Average, op=Sum or sparse_as_dense=True."
            )
        call = _TracedCall(
            names=tuple(map(name_of, shared_variables)),
            identities=[identity(v) if hasattr(v, "assign") else None for v in shared_variables],
            shapes=[variable.shape for variable in shared_variables],
            variables=shared_variables,
            returned={
                i
                for i, gradient in enumerate(inputs)
                if applying and backend.is_reduced(gradient, self.process_set)
            },
            local={key for key, v in self._local_variables.items() if hasattr(v, "assign")},
            applying=applying,
            in_graph=backend.graph() is not None,
            unordered_name=backend.unordered_name(),
        )
        compressed = [self._compress(gradient) for gradient in inputs]
        (local_divisor, check_replicas), outputs = backend.on_host(
            functools.partial(self._reduce_on_host, call),
            2,
            [g for g, _ in compressed],
            shared_variables,
            takes_gpu_arrays=self.reduction.op != Adasum,  # Adasum computes on the host.
        )
        for i, output, (sent, context) in zip(shared, outputs, compressed, strict=True):
            if output is not None and sent is None:
                # Only other ranks had this gradient, so this rank has no context for it yet.
                _, context = self._compress(backend.zeros_like(variables[i]))
            results[i] = self._decompress(output, context)

        if self._scale_local_gradients:
            for i in set(range(len(results))).difference(shared):
                if (gradient := results[i]) is not None:
                    scaled = backend.multiply(backend.values(gradient), 1 / local_divisor)
                    results[i] = backend.with_values(gradient, scaled)
        return results, call.unordered_name is None and check_replicas

    def _compress(self, gradient: Any) -> tuple[Any, Any]:
        if gradient is None or self.compression is NoneCompressor:
            return gradient, None
        values, context = self.compression.compress(self.backend.values(gradient))
        return self.backend.with_values(gradient, values), context

    def _decompress(self, gradient: Any, context: Any) -> Any:
        if gradient is None or self.compression is NoneCompressor:
            return gradient
        values = self.compression.decompress(self.backend.values(gradient), context)
        return self.backend.with_values(gradient, values)

    def _reduce_on_host(
        self, call: _TracedCall, gradients: HostGradients
    ) -> tuple[list[int], HostGradients]:
        """Return `[divisor of local gradients, whether to check replicas]` and the gradients."""
        communicator, tracker = communicator_of(self.process_set), gradient_tracker()
        Reducer.activity += 1
        # Keras 2's `compute_gradients` and the `apply_gradients` after it are one step.
        self.steps -= call.applying and self._awaits_apply
        self._awaits_apply = not call.applying
        if is_elastic() and communicator is not self._communicator:
            # After an elastic reset, a surviving rank must behave exactly like a new one.
            self._communicator, self.steps, self._pairing = communicator, 0, self._first_pairing
        if self._for_tape:
            step = tracker.tape_steps = tracker.tape_steps + 1
        else:
            step = self.steps = self.steps + 1
        note = f" at step {step}"

        local_divisor = communicator.size
        local = {i for i, key in enumerate(call.identities) if key in tracker.local}
        if call.applying:
            if call.local and call.local <= tracker.local:  # A tape has scaled them already.
                tracker.local -= call.local
                local_divisor = 1
            handled, by_hand = tracker.take_handled(
                communicator,
                call.identities,
                gradients,
                call.returned,
                self.reduction.op,
                lambda values: share(communicator, values, note, call.unordered_name),
            )
        else:
            handled, by_hand = set(), False
            tracker.local.update(call.local)
        if active_fits:
            fit = active_fits[-1]
            fit.communicator, fit.step = fit.communicator or communicator, step
            fit.reduced.update(call.identities)
            fit.local.update(call.local)

        results = list(gradients)
        to_reduce = [i for i in range(len(gradients)) if i not in handled]
        # A tape has checked the replicas of its variables, but `hvd.allreduce` knows no variables.
        checked = [i for i in range(len(gradients)) if i not in local] if by_hand else to_reduce
        if handled and not checked:
            return [local_divisor, False], results
        if self.holder and any(gradients[i] for i in to_reduce):
            raise ValueError(_HELD.format(self.holder))
        if call.unordered_name is None:  # A session runs nothing that its results don't need.
            self.replicas.before_reduction(communicator, [call.identities[i] for i in checked])
        positions, outcome = self._pair_and_allreduce(
            communicator, call, gradients, to_reduce, note
        )
        for key, i in positions.items():
            if gradient := outcome.gradients.get(key):
                if not call.applying and call.identities[i] is not None:
                    tracker.note_reduced(call.identities[i], key, communicator, self.reduction.op)
                results[i] = HostGradient(gradient.values, gradient.indices)
        keys = pairing_keys(call.names, self._pairing)
        variables = {keys[i]: call.variables[i] for i in checked if call.identities[i]}
        trained = [keys[i] for i in checked if results[i]]
        return [local_divisor, self.replicas.after_reduction(outcome, variables, trained)], results

    def _pair_and_allreduce(
        self,
        communicator: Communicator,
        call: _TracedCall,
        gradients: HostGradients,
        to_reduce: list[int],
        note: str,
    ) -> tuple[dict[str, int], Outcome]:
        """Try each pairing in turn. Return the position of each key's gradient, and the outcome.

        Retrying is safe because every rank gets a `MismatchError` before any data has moved.
        """
        first_error: MismatchError | None = None
        for pairing in list(Pairing)[self._pairing :]:
            keys = pairing_keys(call.names, pairing)
            positions = {keys[i]: i for i in to_reduce}
            try:
                outcome = self._allreduce(communicator, call, gradients, positions, note)
            except MismatchError as error:
                first_error = first_error or error
                continue
            if first_error:
                labels = list(zip(call.names, map(str, call.shapes), strict=True))
                whole = _covers_fitted_model(call)
                check_same_variables(communicator, self.backend, labels, whole, note)
            self._pairing = pairing
            return positions, outcome
        if call.in_graph and any(gradients[i] is None for i in to_reduce):
            raise MismatchError(f"{first_error}\n{_NONE_IN_GRAPH}")
        raise MismatchError(str(first_error))

    def _allreduce(
        self,
        communicator: Communicator,
        call: _TracedCall,
        gradients: HostGradients,
        positions: dict[str, int],
        note: str,
    ) -> Outcome:
        own = {key: gradient for key, i in positions.items() if (gradient := gradients[i])}
        on_gpu = _devices.take_dense_on_gpu(communicator, own)

        def make_gradients() -> dict[str, Gradient]:
            made = {key: self._for_engine(gradient) for key, gradient in own.items()}
            for key, copy in _devices.side_by_side(on_gpu).items() if on_gpu else ():
                made[key] = Gradient(copy, self.reduction)
            return made

        def fill_missing(key: str, zero: Gradient) -> Gradient | None:
            """Contribute zeros for a gradient that only other ranks have. None is a mismatch."""
            # A graph has no output for a gradient that was None when it was traced.
            if call.in_graph or key not in positions:
                return None
            start = 0 if zero.indices is None else 1  # A sparse gradient has any number of rows.
            shape = tuple(call.shapes[positions[key]])
            return zero if shape[start:] == zero.values.shape[start:] else None

        position, fuse = self.replicas.position, _devices.fused if on_gpu else None
        try:
            return allreduce_with_votes(
                communicator,
                make_gradients,
                fill_missing,
                note,
                call.unordered_name,
                position,
                fuse,
            )
        except DeviceMismatchError:
            if not _devices.reduce_on_host_from_now_on(communicator):
                raise
        return self._allreduce(communicator, call, gradients, positions, note)

    def _for_engine(self, gradient: HostGradient) -> Gradient:
        """Give a dense gradient a separate output array, since the input must not be written to."""
        values, indices = gradient
        if indices is None:
            return Gradient(new_output(values, values.shape), self.reduction, source=values)
        return Gradient(values, self.reduction, indices.astype(np.int64, copy=False))


def _covers_fitted_model(call: _TracedCall) -> bool:
    """Return whether the call lists all trainable weights of the model in the running `fit`.

    If it does, pairing by position is safe: the ranks can't have listed different layers.
    """
    listed = {*call.identities, *call.local}
    return bool(active_fits) and all(
        identity(w) in listed for w in active_fits[-1].model.trainable_weights
    )
