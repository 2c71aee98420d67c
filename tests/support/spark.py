"""Real Spark sessions for the tests, one at a time."""

import contextlib
import os
import shutil

JAVA_ADVICE = "Java was not found, so the Spark tests can't run. Install Java 17 or later."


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
