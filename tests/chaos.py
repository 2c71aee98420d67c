"""Kill, stop and cut off random ranks at random moments, and check what becomes of the job.

Run `python tests/chaos.py --rounds 200` as root, for the test hosts that are cut off.
"""

import argparse
import collections
import contextlib
import functools
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from support import cluster as clusters
from support import leaks, victim

SAMPLE = (3, 5, 7, 12, 15, 18)
"""The rounds that the tests play."""

RANKS = 3
_HANG_SECONDS = 150


class Round(NamedTuple):
    seed: int
    mode: str
    fault: str
    transport: str
    strikes: list[tuple[float, int, str]]  # which rank, as a fraction; the step; the phase

    @classmethod
    def of(cls, seed):
        dice = random.Random(seed)
        mode = dice.choice(["restart", "elastic"])
        [fault] = dice.choices(["kill", "stop", "cut"], [70, 20, 10])
        transport = "gloo" if fault != "cut" and dice.random() < 0.1 else "auto"
        steps = sorted(
            dice.sample(range(1, victim.STEPS - 5), dice.randint(1, 1 + (fault != "cut")))
        )
        strikes = [(dice.random(), step, dice.choice(victim.PHASES[1:])) for step in steps]
        if fault != "cut" and dice.random() < 0.15:
            strikes[0] = (dice.random(), 0, "start")
        return cls(seed, mode, fault, transport, strikes)


def play(plan, folder):
    """Return the phases that the ranks were in when they were hit."""
    before = leaks.LeakWatch()
    with contextlib.ExitStack() as cleanup:
        recovery = ["--max-restarts", 2] if plan.mode == "restart" else ["--min-np", 1]
        argv = [sys.executable, "-m", "hvrun", "-np", RANKS, "--transport", plan.transport]
        script = [*recovery, sys.executable, victim.__file__, plan.mode, folder]
        cluster = None
        if plan.fault == "cut":
            (folder / "cluster").mkdir()
            cluster = cleanup.enter_context(clusters.Cluster(folder / "cluster")).build()
            argv += ["-H", "head:1,alpha:1,beta:1", "-p", clusters.SSH_PORT, "-i", cluster.key]
            argv = cluster.command("head", argv)
        output = cleanup.enter_context((folder / "output").open("w+"))
        job = subprocess.Popen(
            list(map(str, argv + script)),
            stdout=output,
            stderr=output,
            env=os.environ | {"HVRUN_HOST_TIMEOUT": "3" if cluster else "30"},
        )
        cleanup.callback(job.wait)
        cleanup.callback(job.kill)
        struck = {}
        for which, step, phase in plan.strikes:
            mark = _await_moment(folder, job, struck, which, step, phase, spare_head=bool(cluster))
            if mark is None:
                break
            struck[int(mark[victim.PID])] = _strike(plan.fault, mark, cluster)
        status = job.wait(_HANG_SECONDS)
        text = (folder / "output").read_text()
        assert status == 0, text
        assert leaks.eventually(lambda: not any(map(leaks.is_alive, _marks(folder))), 15), text
    before.check()
    _check(plan, text)
    return list(struck.values())


def _marks(folder):
    return {int(path.stem): victim.open_mark(path, "r") for path in folder.glob("*.mark")}


def _await_moment(folder, job, struck, which, step, phase, spare_head):
    """Return the mark of a live rank that is there, or None if the job has ended first."""
    deadline = time.monotonic() + _HANG_SECONDS
    while job.poll() is None:
        assert time.monotonic() < deadline, (folder / "output").read_text()
        alive = [
            mark
            for pid, mark in sorted(_marks(folder).items())
            if pid not in struck and leaks.is_alive(pid) and (mark[victim.RANK] or not spare_head)
        ]
        # After a stop the others stand still, and a second fault would only be part of the first.
        if alive and not any(map(leaks.is_alive, struck)):
            mark = alive[int(which * len(alive))]
            for _ in range(100):
                if mark[victim.STEP] >= step and victim.PHASES[mark[victim.PHASE]] == phase:
                    return mark
                if mark[victim.STEP] > step + 3:
                    return mark
                time.sleep(0.0001)
        time.sleep(0.001)
    return None


def _strike(fault, mark, cluster):
    if fault == "cut":
        hosts = ["head", "alpha", "beta"]
        with cluster.cut(hosts.pop(mark[victim.RANK]), *hosts):
            phase = victim.PHASES[mark[victim.PHASE]]
            time.sleep(8)
        return phase
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(mark[victim.PID]), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    return victim.PHASES[mark[victim.PHASE]]


@functools.cache
def undisturbed(mode, transport, hosts):
    """Return the digest of the final weights. Each way to reduce rounds in its own order."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", "hvrun", "-np", RANKS, "--transport", transport, "-H", hosts]
        argv += [sys.executable, victim.__file__, mode, folder]
        return re.search(r"weights (\w+)", subprocess.check_output(list(map(str, argv))).decode())[
            1
        ]


def _check(plan, text):
    assert re.search("Restarting the job|The job goes on with", text), text
    # One rank on each host is Gloo among all.
    transport = "gloo" if plan.fault == "cut" else plan.transport
    expected = undisturbed(plan.mode, transport, f"localhost:{RANKS}")
    assert set(re.findall(r"weights (\w+)", text)) == {expected}, text
    kept = 0
    for event, step in re.findall(r"(saved|resumed) (\d+)", text):
        # A rank that survives may be one commit behind the one that was lost.
        assert event == "saved" or int(step) >= kept - (plan.mode == "elastic"), text
        kept = int(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ[leaks.MARK] = secrets.token_hex(8)
    counts, failed, began = collections.Counter(), [], time.monotonic()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.rounds):
        plan = Round.of(seed)
        with tempfile.TemporaryDirectory(prefix="hvrun-chaos-") as folder:
            os.environ["TMPDIR"] = folder
            try:
                phases = play(plan, Path(folder))
            except (AssertionError, subprocess.TimeoutExpired) as error:
                failed.append(seed)
                print(plan, "FAILED", error, Path(folder, "output").read_text(), sep="\n")
                continue
        print(plan, phases, flush=True)
        counts.update([f"rounds, {plan.mode}", *(f"faults, {plan.fault}" for _ in phases)])
        counts.update(f"hit in {phase}" for phase in phases)
    print(*(f"{count:4} {what}" for what, count in sorted(counts.items())), sep="\n")
    print(f"{len(failed)} rounds failed {failed}, in {time.monotonic() - began:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
