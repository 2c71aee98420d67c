"""Change the ranks of an elastic job from inside it, at chosen steps."""

import os
import signal
import time

import horovod


class Resizer:
    """It is sent to the ranks, and keeps what they must share in files."""

    def __init__(self, folder):
        self._hosts, self._killed, self._resumed = (folder / n for n in ("hosts", "kill", "resume"))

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
        self._killed.write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)

    def note_step(self, hvd, size):
        """Call it after each step. `size` is that of the job after the kill."""
        is_first = self._killed.exists() and not self._resumed.exists()
        if is_first and (hvd.rank(), hvd.size()) == (0, size):
            self._resumed.write_text(str(time.time()))

    def pause(self):
        """Return the seconds from the kill to the end of the next step."""
        return float(self._resumed.read_text()) - float(self._killed.read_text())

    def _offer(self, size):
        (draft := self._hosts.with_suffix(".new")).write_text(f"localhost:{size}\n")
        draft.replace(self._hosts)
