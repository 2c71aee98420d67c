"""The runner in a real Jupyter kernel."""

import contextlib
import sys

import pytest
from jupyter_client import KernelManager


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(manager.shutdown_kernel, now=True)
        (client := manager.client()).start_channels()
        cleanup.callback(client.stop_channels)
        client.wait_for_ready(60)

        def execute(cell, interrupt_at=None):
            shown = []

            def collect(message):
                shown.append(text := message["content"].get("text", ""))
                if interrupt_at and interrupt_at in text:
                    manager.interrupt_kernel()

            reply = client.execute_interactive(cell, output_hook=collect, stop_on_error=False)
            return "".join(shown), reply["content"]

        yield execute


def test_cells_run_fail_get_interrupted_and_run_again(kernel):
    kernel("import time\nfrom sparkdl import HorovodRunner\nimport hvrun.numpy as hvd")
    kernel(
        "def main(divisor=1, seconds=0):\n"
        "    if hvd.rank() == 1: print('training')\n"
        "    time.sleep(seconds)\n"
        "    return int(hvd.allreduce(3, op=hvd.Sum)) // divisor"
    )
    _, reply = kernel("HorovodRunner(np=-2).run(main, divisor=0)")
    assert reply["ename"] == "RankError"
    assert "op=hvd.Sum)) // divisor" in reply["evalue"]  # the cell's own source line

    _, reply = kernel("HorovodRunner(np=-2).run(main, seconds=120)", interrupt_at="training")
    assert reply["ename"] == "KeyboardInterrupt"
    assert kernel("import psutil; print(psutil.Process().children())")[0] == "[]\n"

    shown, _ = kernel("print(HorovodRunner(np=-2).run(main))")
    assert shown.endswith("[1,1]<stdout>:training\n6\n")
