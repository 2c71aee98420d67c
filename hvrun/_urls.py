"""Tell paths from URLs, in the spellings of Spark, Databricks and fsspec."""

from __future__ import annotations

import os
import re

_DBFS_MOUNT = "/dbfs"


def locate(given: str | os.PathLike[str], has_options: bool) -> str:
    """Return a URL for fsspec, or an absolute path, which means the same in another folder."""
    url = re.sub(r"^file:(//)?(?=/)", "", os.fspath(given))
    if url.startswith("dbfs:/") and not has_options and os.path.isdir(_DBFS_MOUNT):
        return os.path.join(_DBFS_MOUNT, url.removeprefix("dbfs:").lstrip("/"))
    url = re.sub(r"^(\w+):/(?!/)", r"\1:///", url)  # as in hdfs:/runs
    return url if "://" in url else os.path.abspath(os.path.expanduser(url))
