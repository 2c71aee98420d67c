"""Make imports of `horovod`, `maggy` and `sparkdl` find hvrun's packages of those names."""

import os
import sys

_FOLDER = os.path.join(os.path.dirname(__file__), "aliases")
_NAMES = ("horovod", "maggy", "sparkdl")


def prefer_aliases() -> None:
    """Put hvrun's `horovod`, `maggy` and `sparkdl` first on `sys.path`.

    Call this before importing them, where an old install shadows them or where the installer
    skipped `.pth` files.
    """
    for name in _NAMES:
        location = getattr(sys.modules.get(name), "__file__", None)
        if location and not os.path.realpath(location).startswith(os.path.realpath(_FOLDER)):
            raise RuntimeError(
                f"Another `{name}` has been imported already, from {location}. "
                "Restart Python, and call hvrun.prefer_aliases() first."
            )
    sys.path[:] = [_FOLDER, *(entry for entry in sys.path if entry != _FOLDER)]
