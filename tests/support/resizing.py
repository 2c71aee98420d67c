"""Change the ranks of an elastic job from inside it, at chosen steps."""

import os
import signal
import time

import horovod


class Resizer:
    """It is sent to the ranks, which rewrite the file that the discovery script prints."""

    def __init__(self, folder):
        self._hosts = folder / "hosts"

    def run(self, main, size):
        """Return the value of the last rank 0."""
        self._offer(size)
        script = f"cat {self._hosts}"
        [result] = horovod.run(
            main, num_proc=size, min_num_proc=1, max_num_proc=4, host_discovery_script=script
        )
        return result

    def grow(self, hvd, state, size):
        """Call it right after a commit. It is left by the interrupt that brings the new ranks."""
        if hvd.rank() == 0:
            self._offer(size)
        while True:
            time.sleep(0.1)
            state.check_host_updates()

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def _offer(self, size):
        (draft := self._hosts.with_suffix(".new")).write_text(f"localhost:{size}\n")
        draft.replace(self._hosts)
