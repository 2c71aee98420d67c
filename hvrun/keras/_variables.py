"""Find the variables of models and optimizers, across the versions of Keras."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from hvrun.keras._library import is_keras_3, is_optimizer, library_of


def identity(variable: Any) -> Hashable:
    """The same for a Keras variable and the TensorFlow variable inside it."""
    return getattr(getattr(variable, "_value", variable), "_unique_id", id(variable))


def innermost(optimizer: Any) -> Any:
    """Look through loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def model_weights(model: Any) -> list[Any]:
    """Seed states and metrics are left out, as each rank should have its own."""
    try:
        # tf_keras also lists the tables of lookup layers, which are no variables.
        return [weight for weight in model.weights if hasattr(weight, "assign")]
    except ValueError:  # tf_keras, before the model is built
        return []


def optimizers_of(model: Any) -> list[Any]:
    """Return the compiled optimizer, and any others that a custom `train_step` may use."""
    held = (each for _, value in sorted(vars(model).items()) for each in as_list(value))
    return list({id(each): each for each in held if is_optimizer(each)}.values())


def is_built(optimizer: Any) -> bool:
    inner = innermost(optimizer)
    return bool(
        getattr(optimizer, "built", False)
        or getattr(inner, "_built", False)
        or getattr(inner, "_weights", None)
    )


def build(optimizer: Any, variables: list[Any]) -> None:
    if is_built(optimizer):
        return
    if hasattr(optimizer, "_create_all_weights"):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(variables)
    if is_keras_3(library_of(optimizer)):
        optimizer.built = True


def optimizer_state(optimizer: Any, leaving_out: Collection[Hashable]) -> list[Any]:
    """Return the optimizer's variables, but for the slots of the weights with these identities."""
    variables = optimizer.variables
    state = list(variables() if callable(variables) else variables)
    if not is_keras_3(library_of(optimizer)):  # tf_keras doesn't list these
        scale = getattr(optimizer, "_loss_scale", None)
        others = [getattr(scale, name, None) for name in ("current_loss_scale", "counter")]
        state += [each for each in (optimizer.learning_rate, *others) if hasattr(each, "assign")]
    slots = {id(slot) for slot in _slots(innermost(optimizer), leaving_out)}
    return [variable for variable in state if id(variable) not in slots]


def trained_identities(optimizer: Any) -> list[Hashable]:
    """Return those of the weights that it was built for, in their order."""
    inner = innermost(optimizer)
    return list(inner._slots if hasattr(inner, "_slots") else _positions(inner))


def learning_rate_home(optimizer: Any) -> tuple[dict[str, Any], str]:
    """Return the dict and key that hold the rate as it was given, which may be a schedule."""
    fields = vars(innermost(optimizer))
    return (fields["_hyper"], "learning_rate") if "_hyper" in fields else (fields, "_learning_rate")


def momentum_buffers(optimizer: Any) -> list[Any]:
    inner = innermost(optimizer)
    if not hasattr(inner, "momentum"):
        return []
    if hasattr(inner, "_slots"):
        return [slots["momentum"] for slots in inner._slots.values() if "momentum" in slots]
    buffers = getattr(inner, "momentums", None) or getattr(inner, "_momentums", None)
    return [each for each in as_list(buffers) if hasattr(each, "assign")]


def _slots(optimizer: Any, weights: Collection[Hashable]) -> Iterable[Any]:
    if hasattr(optimizer, "_slots"):
        return [slot for key in weights for slot in optimizer._slots.get(key, {}).values()]
    # The other optimizers keep a list for each kind of slot, in the order of their weights.
    positions = _positions(optimizer)
    return [
        slots[positions[key]]
        for name, slots in vars(optimizer).items()
        if isinstance(slots, list) and len(slots) == len(positions) and name != "_variables"
        for key in weights
        if key in positions
    ]


def _positions(optimizer: Any) -> dict[Hashable, int]:
    positions = getattr(optimizer, "_trainable_variables_indices", None)
    return positions or getattr(optimizer, "_index_dict", {})
