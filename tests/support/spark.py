"""Real Spark sessions for the tests, one at a time."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

JAVA_ADVICE = "Java was not found, so the Spark tests can't run. Install Java 17 or later."
CLASSES = Path(sys.prefix, "spark-classes.jsa")
"""Halves the time that Spark takes to start. `make test` records it, by running this file."""
_SHORT_LIVED = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xlog:disable"


def java_options():
    return _SHORT_LIVED + f" -XX:SharedArchiveFile='{CLASSES}'" * CLASSES.exists()


def has_java():
    return bool(os.environ.get("JAVA_HOME") or shutil.which("java"))


@contextlib.contextmanager
def session(master, **settings):
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master(master).config("spark.ui.enabled", "false")
    builder = builder.config("spark.ui.showConsoleProgress", "false")
    for key, value in settings.items():
        builder = builder.config("spark." + key.replace("_", "."), value)
    spark = builder.getOrCreate()
    try:
        yield spark
    finally:
        spark.stop()
        # The JVM keeps a session's settings as its own, so each session gets a new one.
        gateway, SparkContext._gateway, SparkContext._jvm = SparkContext._gateway, None, None
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait()


if __name__ == "__main__" and has_java() and not CLASSES.exists():
    os.environ["JAVA_TOOL_OPTIONS"] = f"{_SHORT_LIVED} -XX:ArchiveClassesAtExit='{CLASSES}'"
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    with session("local[2]") as spark:
        spark.range(4).repartition(2).rdd.barrier().mapPartitions(list).collect()
