"""The back end that runs each rank's agent as a task of one Spark barrier job."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from hvrun._errors import RankError
from hvrun._launch import logs, modules, spark_rows, spark_session
from hvrun._launch.per_rank import SPOOL_VARIABLE, Cut, Delivery
from hvrun._launch.protocol import Ticket

_FIRST_NOTICE_SECONDS = 5.0
_NOTICE_SECONDS = 30.0
_STOP_SECONDS = 15.0
_JAVA_STACK = re.compile(r"^(\s+at |\s+\.\.\. \d+ more|An error occurred while calling).*\n?", re.M)


class SparkBackend:
    def __init__(self, ranks: int, timeout: float) -> None:
        self._spark = spark_session.context(ranks)
        self.description = f"in a Spark barrier job on {self._spark.master}"
        self.slots = [1] * spark_session.claim_size(self._spark, ranks, timeout)
        self.path = modules.user_path()
        conf = self._spark.getConf()
        if str(self._spark.master).startswith("local"):
            self.listen_host = self.driver_host = "127.0.0.1"
        else:
            self.driver_host = conf.get("spark.driver.host", "").strip("[]")
            self.listen_host = conf.get("spark.driver.bindAddress", self.driver_host).strip("[]")
        prefix = "spark.executorEnv."
        self.variables = {
            key.removeprefix(prefix): value
            for key, value in conf.getAll()
            if key.startswith(prefix) and key.endswith("_THREADS")
        }
        self._timeout = timeout
        self._next_notice = min(_FIRST_NOTICE_SECONDS, timeout / 2)
        self._tag = f"hvrun-{uuid.uuid4()}"
        self._submitter: threading.Thread | None = None
        self._running = False
        self._error: Exception | None = None
        self._frames: list[tuple[Any, Cut]] = []
        self._submitted: float | None = None  # when the barrier job began to wait for slots

    def deliver(self, frame: Any, cut: Cut, cleanup: contextlib.ExitStack) -> Delivery:
        self._frames.append((frame, cut))
        return Delivery(str(len(self._frames) - 1), spooled=True)

    def start(self, ticket: Ticket) -> None:
        from pyspark import InheritableThread

        size = len(self.slots)
        tickets = [dataclasses.replace(ticket, index=index).encode() for index in range(size)]
        task = _make_task(modules.zip_hvrun(), tickets)

        def submit() -> None:
            try:
                self._spark.addJobTag(self._tag)
                self._spark.setJobDescription(f"hvrun, {size} ranks")
                with contextlib.ExitStack() as cleanup:
                    if self._frames:
                        files = spark_rows.deal(self._spark, self._frames, size, cleanup)
                    else:
                        files = self._spark.parallelize([], size)
                    self._submitted = time.monotonic()
                    files.barrier().mapPartitionsWithIndex(task).collect()
            except ValueError as error:  # from a cut, so it is about the data
                self._error = error
            except Exception as error:
                reason = _JAVA_STACK.sub("", str(error)).strip(": \n")
                self._error = RankError(f"Spark ended the job: {reason}")

        submitter = InheritableThread(submit, name="hvrun-spark", daemon=True)
        submitter.start()
        self._submitter = submitter

    def check(self, waited: float | None) -> None:
        self._running = waited is None
        if self._error is not None:
            raise self._error
        if waited is None or self._submitted is None:
            return
        waited = time.monotonic() - self._submitted
        if waited > min(self._timeout, self._next_notice) and self._frames and self._has_slots():
            self._submitted = None  # the tasks are fetching their rows, which may take long
            return
        wanted = f"{len(self.slots)} Spark task slots to be free at once"
        if waited > self._timeout:
            raise RankError(
                f"Gave up after waiting {self._timeout:g} s for {wanted}. Other jobs may hold "
                "them. HOROVOD_SPARK_START_TIMEOUT sets how long to wait."
            )
        if waited > self._next_notice:
            self._next_notice = waited + _NOTICE_SECONDS
            logs.warn(f"Waiting for {wanted} ({waited:.0f} of at most {self._timeout:g} s).")

    def _has_slots(self) -> bool:
        """The tasks of a barrier stage start together, so one that runs shows that all do."""
        tracker = self._spark.statusTracker()
        tagged = self._spark._jsc.sc().statusTracker().getJobIdsForTag(self._tag)
        jobs = [job for job in map(tracker.getJobInfo, tagged) if job and job.status == "RUNNING"]
        stages = [tracker.getStageInfo(stage) for job in jobs for stage in job.stageIds]
        return any(stage and stage.numActiveTasks for stage in stages)

    def stop(self) -> None:
        if self._submitter is None:
            return
        if self._running:
            self._submitter.join(2)  # the tasks end with their agents
        # A job that is still being submitted can't be cancelled yet, so try until it is gone.
        for _ in range(int(_STOP_SECONDS / 0.25)):
            if not self._submitter.is_alive():
                return
            if self._spark._jsc is not None:
                self._spark.cancelJobsWithTag(self._tag)
            self._submitter.join(0.25)


def _make_task(hvrun_zip: bytes, tickets: list[bytes]) -> Callable[..., list[None]]:
    spool_variable = SPOOL_VARIABLE

    # Being nested, the task is pickled by value. It uses no global, so executors need no hvrun.
    def task(index: int, files: Iterable[tuple[int, tuple[str, bytes]]]) -> list[None]:
        import io
        import os
        import socket
        import subprocess
        import sys
        import tempfile
        import zipfile

        # Spark clears its own scratch folder, even after it has killed this task.
        scratch = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or None
        with tempfile.TemporaryDirectory(prefix="hvrun-", dir=scratch) as folder:
            zipfile.ZipFile(io.BytesIO(hvrun_zip)).extractall(folder)
            spool = os.path.join(folder, "spool")
            for _, (name, data) in files:
                os.makedirs(os.path.dirname(path := os.path.join(spool, name)), exist_ok=True)
                with open(path, "wb") as file:
                    file.write(data)
            agent = subprocess.run(
                [sys.executable, os.path.join(folder, "hvrun", "_launch", "entry.py"), "agent"],
                input=tickets[index],
                env={**os.environ, spool_variable: spool},
                capture_output=True,
                start_new_session=True,
            )
        # An agent that reaches the driver reports its rank's failure there, and exits cleanly.
        if agent.returncode > 0:
            output = agent.stderr.decode(errors="replace")
            raise RuntimeError(f"hvrun's agent failed on {socket.gethostname()}:\n{output}")
        return []

    return task
