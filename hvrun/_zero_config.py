"""Read what the user gives as `zero=`, and fit a DeepSpeed config to where it will run."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_ZERO = "zero_optimization"
_LIMIT_BYTES = 64 << 10  # it travels in an environment variable
# DeepSpeed's own are a hundred times as large, and leave most models whole on every rank.
_SMALL_BUCKETS = {
    "reduce_bucket_size": 5_000_000,
    "allgather_bucket_size": 5_000_000,
    "stage3_prefetch_bucket_size": 5_000_000,
    "stage3_max_live_parameters": 5_000_000,
    "stage3_max_reuse_distance": 5_000_000,
}
_OFFLOADS = ("offload_optimizer", "offload_param")
_NEED_A_COMPILER = (
    "aio",
    "amp",
    "optimizer.params.bias_correction",
    "optimizer.params.set_grad_none",
    *(f"{_ZERO}.{name}" for name in ("zenflow", "reflow", "zero_hpz_partition_size")),
    *(f"{_ZERO}.zero_quantized_{x}" for x in ("weights", "gradients", "nontrainable_weights")),
    *(f"{_ZERO}.{offload}.{name}" for offload in _OFFLOADS for name in ("nvme_path", "ratio")),
)
_NEED_A_GPU = (f"{_ZERO}.overlap_comm", *(f"{_ZERO}.{each}.pin_memory" for each in _OFFLOADS))
# With DistributedOptimizer, the optimizer, the schedule and the batches are the program's.
_FOR_ANY_LOOP = (_ZERO, "bf16", "bfloat16", "fp16", "gradient_clipping", "communication_data_type")


def read(zero: object) -> Config:
    """Turn a stage, a config or the path of one into a config that names its stage."""
    if isinstance(zero, str | os.PathLike):
        config = _parse(Path(zero).expanduser())
    elif isinstance(zero, Mapping):
        config = copy_of(zero)
    elif isinstance(zero, int) and not isinstance(zero, bool):
        config = {_ZERO: {"stage": zero}}
    else:
        raise TypeError(f"zero must be a stage, a DeepSpeed config or its path, not {zero!r}.")
    if not isinstance(section := config.setdefault(_ZERO, {}), dict):
        raise ValueError(f"{_ZERO} must be like {{'stage': 2}}, not {section!r}.")
    if repr(section.setdefault("stage", 2)) not in ("1", "2", "3"):
        raise ValueError(f"The ZeRO stage must be 1, 2 or 3, not {section['stage']!r}.")
    if not isinstance(limit := config.get("gradient_clipping", 0), int | float) and limit != "auto":
        raise ValueError(f"gradient_clipping must be a number, not {limit!r}.")
    if len(json.dumps(config)) > _LIMIT_BYTES:
        raise ValueError(f"A DeepSpeed config may be at most {_LIMIT_BYTES >> 10} KiB long.")
    return config


def read_setting(text: str) -> Config | None:
    """Return None for stage 0, which is no ZeRO."""
    if text.isdigit():
        return read(int(text)) if int(text) else None
    return read(json.loads(text) if text.startswith("{") else text)


def copy_of(config: Mapping[str, Any]) -> Config:
    try:
        copy: Config = json.loads(json.dumps(dict(config)))
    except TypeError as error:
        raise TypeError(f"A DeepSpeed config holds only what JSON can: {error}.") from None
    return copy


def stage_of(config: Config) -> int:
    return int(config[_ZERO]["stage"])


def merged(first: Config, second: Config) -> Config:
    """Return the first, with what it lacks from the second."""
    both = second | first
    for key in first.keys() & second.keys():
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            both[key] = merged(first[key], second[key])
    return both


def for_optimizer(given: Config, on_cpu: bool) -> tuple[Config, list[str]]:
    """Return the config for `DistributedOptimizer`, and the options that were left out."""
    config = copy_of(given)
    ignored = _drop(config, [key for key in config if key not in _FOR_ANY_LOOP])
    ignored += _drop(config, list(_left_to_a_trainer(config))) + _simplify(config, on_cpu)
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    return _completed(config, small_buckets=True), ignored


def for_engine(given: Config, on_cpu: bool) -> tuple[Config, list[str]]:
    """The same for a program that calls `deepspeed.initialize` itself."""
    config = copy_of(given)
    ignored = _drop(config, list(_left_to_a_trainer(config)))
    if on_cpu:
        ignored += _simplify(config, on_cpu)
    if str(config.get("optimizer", {}).get("type")).lower() in ("adam", "adamw"):
        options = config["optimizer"].setdefault("params", {})
        if on_cpu or options.get("torch_adam", True):
            options["torch_adam"] = True  # DeepSpeed's own Adam is compiled at first use
            options.setdefault("weight_decay", 0.0)  # as there, and unlike torch's AdamW
    if "train_batch_size" not in config:
        config.setdefault("train_micro_batch_size_per_gpu", 1)
    return _completed(config, small_buckets=on_cpu), ignored


def _parse(path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"The DeepSpeed config {path} can't be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"The DeepSpeed config {path} must hold a JSON object.")
    return config


def _left_to_a_trainer(config: Config, prefix: str = "") -> Iterator[str]:
    """Hugging Face's Trainer fills in the options that say "auto"."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _left_to_a_trainer(value, f"{prefix}{key}.")
        elif value == "auto":
            yield prefix + key


def _simplify(config: Config, on_cpu: bool) -> list[str]:
    ignored = _drop(config, [*_NEED_A_COMPILER, *(_NEED_A_GPU if on_cpu else ())])
    for name in _OFFLOADS:
        offload = isinstance(config.get(_ZERO), dict) and config[_ZERO].get(name)
        if isinstance(offload, dict) and offload.get("device") == "nvme":
            offload["device"] = "cpu"
            ignored.append(f"{_ZERO}.{name}.device (main memory stands in for nvme)")
    return ignored


def _drop(config: Config, paths: list[str]) -> list[str]:
    """Remove options, and return those that asked for something."""
    dropped = []
    for path in paths:
        *parents, key = [path] if path in config else path.split(".")
        section: Any = config
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if isinstance(section, dict) and section.pop(key, None):
            dropped.append(path)
    return dropped


def _completed(config: Config, small_buckets: bool) -> Config:
    config.setdefault("gradient_clipping", 0.0)  # or DeepSpeed clips to 1
    config.setdefault("zero_allow_untested_optimizer", True)
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    if small_buckets and isinstance(section := config.get(_ZERO), dict):
        for name, size in _SMALL_BUCKETS.items():
            if name.removeprefix("stage3_") not in section:
                section.setdefault(name, size)
    return config
