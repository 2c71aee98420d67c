"""Turn the GPUs that Spark gives to tasks into each rank's CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

VISIBLE = "CUDA_VISIBLE_DEVICES"
TASK_VARIABLE = "_HVRUN_GPUS"
"""Spark's addresses of the task's GPUs."""


def of_task(environ: Mapping[str, str]) -> tuple[str, ...]:
    return resolve(_split(environ.get(TASK_VARIABLE, "")), environ)


def visible(environ: Mapping[str, str]) -> list[str]:
    return _split(environ.get(VISIBLE, ""))


def resolve(addresses: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return what CUDA calls the GPUs that Spark knows by these addresses."""
    shown = visible(environ)
    if set(addresses) <= set(shown):
        return tuple(addresses)
    if all(address.isdigit() and int(address) < len(shown) for address in addresses):
        return tuple(shown[int(address)] for address in addresses)
    # A cluster manager has narrowed the task down already, by names of its own.
    return tuple(shown if len(shown) == len(addresses) else addresses)


def in_local_rank_order(tasks: Sequence[Sequence[str]]) -> str:
    """List a host's GPUs with each task's first one at its local rank, and any others behind."""
    layers = itertools.zip_longest(*tasks)
    return ",".join(dict.fromkeys(gpu for layer in layers for gpu in layer if gpu is not None))


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()
