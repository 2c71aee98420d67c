"""HorovodRunner, the front door: it checks its options and turns a call into a job."""

from __future__ import annotations

import json
import operator
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_VERBOSITIES = ("all", "log_callback_only")


class HorovodRunner:
    """Runs a function as the ranks of a Horovod job.

    Args:
        np: Below 0, that many processes on this machine. Above 0, that many tasks of a Spark
            barrier job. 0, one task in each of Spark's slots.
        driver_log_verbosity: "all" shows the ranks' output on the driver as it comes, which a
            negative `np` always does. "log_callback_only" shows only `log_to_driver`'s.
        transport: "shm" or "gloo", in place of the best one that the ranks' hosts allow.
        zero: A ZeRO stage from 1 to 3, a DeepSpeed config or its path. PyTorch only.
        env: Environment variables for the ranks.
        log_dir: Where each job gets its folder of logs, by default the temporary folder.
    """

    def __init__(
        self,
        *,
        np: int,
        driver_log_verbosity: str = "log_callback_only",
        transport: str | None = None,
        zero: int | Mapping[str, Any] | str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(np, bool) or not hasattr(np, "__index__"):
            raise TypeError(f"np must be an integer, not {np!r}.")
        if driver_log_verbosity not in _VERBOSITIES:
            raise ValueError(
                f"driver_log_verbosity must be one of {_VERBOSITIES}, not {driver_log_verbosity!r}."
            )
        self.num_processor = operator.index(np)
        shown = driver_log_verbosity == "all" or self.num_processor < 0
        self._line_prefix = "[1,{rank}]<{stream}>:" if shown else None
        self._env = _checked_variables(env or {})
        if transport is not None:
            from hvrun._settings import TRANSPORTS

            if transport not in TRANSPORTS:
                raise ValueError(f"transport must be one of {TRANSPORTS}, not {transport!r}.")
            self._env["HVRUN_TRANSPORT"] = transport
        if zero not in (None, 0):
            from hvrun import _zero_config

            self._env["HVRUN_ZERO"] = json.dumps(_zero_config.read(zero))
        self._log_dir = None if log_dir is None else Path(log_dir).expanduser()

    def run(self, main: Callable[..., _Result], **kwargs: Any) -> _Result:
        """Call `main(**kwargs)` on every rank, and return rank 0's value.

        Raises:
            pickle.PicklingError: Something that the call uses can't be sent to the ranks.
            RankError: A rank failed, or the ranks could not be started.
        """
        if sys.platform != "linux":
            raise RuntimeError(f"hvrun starts ranks only on Linux, and this is {sys.platform}.")
        if not callable(main):
            raise TypeError(f"main must be a function, not {main!r}. Pass it without calling it.")
        # Imported here, so that `import hvrun` stays quick.
        from hvrun._control import link
        from hvrun._launch import environment, job, local, payload, supervisor
        from hvrun._settings import Settings

        if link.current:
            raise RuntimeError(
                "A rank can't start a job of its own. If a module calls HorovodRunner.run when "
                "it is imported, put that call under `if __name__ == '__main__':`."
            )
        variables = environment.forwarded(os.environ) | self._env
        settings = Settings.read(variables)
        call = payload.pack_call(main, kwargs)
        np = self.num_processor
        backend: job.Backend
        if np < 0:
            backend = local.LocalBackend(-np)
        else:
            from hvrun._launch.spark import SparkBackend

            backend = SparkBackend(np, settings.start_timeout)
        log_dir = self._log_dir or settings.log_dir
        description = job.Job(call, settings, variables, log_dir, self._line_prefix)
        result: _Result = supervisor.run(description, backend)
        return result


def _checked_variables(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"env must map strings to strings, and its entry {name!r} doesn't.")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env's entry {name!r} can't be an environment variable.")
    return dict(env)
