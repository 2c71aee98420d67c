"""Find or start the Spark application that a job runs in, and count its task slots."""

from __future__ import annotations

import os
import re
import shutil
import sys
import threading
import time

from hvrun._control import host
from hvrun._errors import RankError
from hvrun._launch import logs

try:
    from pyspark import SparkConf, SparkContext
    from pyspark.sql import SparkSession
    from pyspark.sql.utils import is_remote
except ImportError as error:
    raise ImportError(
        "np >= 0 runs on Spark, and pyspark can't be imported. Run `pip install 'hvrun[spark]'`, "
        "or use a negative np to run on this machine."
    ) from error

_SETTLE_SECONDS = 4.0
_YOUNG_APPLICATION_SECONDS = 60.0
_starting = threading.Lock()


def context(ranks: int) -> SparkContext:
    """Return the active Spark context; start one, with room for the ranks, if there is none."""
    if is_remote():
        raise RuntimeError(
            "HorovodRunner needs a classic Spark session, and this one uses Spark Connect. "
            "A negative np runs on this machine, with no Spark."
        )
    with _starting:
        spark = SparkContext._active_spark_context or _start(ranks)
    dynamic = spark.getConf().get("spark.dynamicAllocation.enabled", "false").lower() == "true"
    if dynamic and not _is_in_process(spark):
        raise RuntimeError(
            "Spark runs no barrier job under dynamic allocation. "
            "Start the session with spark.dynamicAllocation.enabled=false."
        )
    return spark


def claim_size(spark: SparkContext, ranks: int, timeout: float) -> int:
    """Return the job's size, which for 0 ranks is every slot. Raise if Spark has too few slots.

    Left to itself, Spark would retry such a job in silence for ten minutes.
    """
    began = changed = time.monotonic()
    slots, announced = _count_slots(spark), False
    while not 0 < ranks <= slots:
        now = time.monotonic()
        # The executors of a new application register one by one.
        young = time.time() - spark.startTime / 1000 < _YOUNG_APPLICATION_SECONDS
        growing = young and now - changed < _SETTLE_SECONDS and not _is_in_process(spark)
        if (slots and not growing) or now - began > timeout:
            break
        if not announced and now - began > _SETTLE_SECONDS:
            announced = True
            logs.warn(f"Waiting up to {timeout:g} s for Spark's executors to register.")
        time.sleep(0.1)
        if (counted := _count_slots(spark)) != slots:
            slots, changed = counted, time.monotonic()
    if slots < max(ranks, 1):
        cpus = spark.getConf().get("spark.task.cpus", "1")
        raise RankError(
            f"np={ranks} needs {max(ranks, 1)} Spark task slots at once, but {spark.master} has "
            f"{slots} (with spark.task.cpus={cpus}). Lower np, add executors, or use np=0 to "
            "take the slots that there are."
        )
    return ranks or slots


def _is_in_process(spark: SparkContext) -> bool:
    return re.fullmatch(r"local(\[.*\])?", spark.master or "") is not None


def _count_slots(spark: SparkContext) -> int:
    # Unlike defaultParallelism, this takes spark.task.cpus and GPUs into account.
    scala = spark._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def _start(ranks: int) -> SparkContext:
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise RuntimeError(
            "np >= 0 runs on Spark, which needs Java, and none was found. "
            "Install Java 17 or later, or use a negative np to run on this machine."
        )
    SparkContext._ensure_initialized()  # starts the JVM, which alone reads spark-defaults.conf
    conf = SparkConf().setIfMissing("spark.app.name", "hvrun")
    local = conf.get("spark.master", "local[*]") == "local[*]"  # what spark-submit fills in
    if local:
        cpus = int(conf.get("spark.task.cpus", "1"))
        conf.setMaster(f"local[{max(ranks * cpus, cpus, host.cores())}]")
        conf.setIfMissing("spark.driver.host", "127.0.0.1")
        conf.setIfMissing("spark.ui.enabled", "false")
    spark = SparkSession.builder.config(conf=conf).getOrCreate().sparkContext
    if local and "PYSPARK_PYTHON" not in os.environ:
        spark.pythonExec = sys.executable  # not whichever python3 comes first on the PATH
    return spark
