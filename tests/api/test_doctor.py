"""`hvrun doctor` reports what it finds, and gives each problem its cure."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import cloudpickle
import numpy
import pytest

import hvrun


@pytest.fixture
def doctor(tmp_path):
    """Return a function that runs the command in a small environment, with more files in it."""
    venv.create(home := tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # Ranks would follow a link to an installed hvrun, and find the packages beside it.
    shutil.copytree(Path(hvrun.__file__).parent, packages / "hvrun")
    for module in (numpy, cloudpickle):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)

    def doctor(files, *arguments):
        for name, text in files.items():
            (packages / name).write_text(text)
            (packages / name).chmod(0o755)
        done = subprocess.run(
            [home / "bin" / "python", "-m", "hvrun", "doctor", *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"PATH": str(packages)},
        )
        return done.returncode, done.stdout

    return doctor


def test_a_sound_installation(doctor):
    status, shown = doctor({"nvidia-smi": "#!/bin/sh\necho Tesla T4\necho Tesla T4\n"})
    assert (status, shown.splitlines()[-1]) == (0, "No problem was found.")
    for pattern in (
        rf"numpy +{re.escape(numpy.__version__)} +supported: >=1\.23\.5",
        r"torch +not installed",
        r"sparkdl +hvrun's",
        r"driver +2 x Tesla T4",
        r"driver +\d+ cores\n +Spark +no session",
        rf"2 ranks, 2 x Tesla T4, Python 3\.{sys.version_info.minor}\.\d+ \(.*/venv/bin/python\)",
        r"cpu +4 MiB in [\d.]+ ms, [\d.]+ GB/s, over shared memory",
    ):
        assert re.search(pattern, shown), pattern


def test_each_problem_comes_with_its_cure(doctor):
    torch = "import types\n__version__ = '2.0.1'\n"
    torch += "cuda = types.SimpleNamespace(is_available=lambda: False, device_count=lambda: 0)"
    status, shown = doctor(
        {
            "torch.py": torch,
            "deepspeed.py": "__version__ = '0.14.4'",
            "pandas.py": "raise ValueError('numpy.dtype size changed')",
            "sparkdl.py": "",
            "horovod.py": "",
            "petastorm.py": "from pyarrow import hdfs",
            "nvidia-smi": "#!/bin/sh\necho Tesla T4\n",
        }
    )
    notes, problems = shown.partition("\nNotes\n")[2].split("\nProblems\n")
    assert status == 1
    assert re.search(r"deepspeed 0\.14\.4 .* `pip install 'deepspeed>=.*if you use zero=", notes)
    assert re.search(r"`import horovod` .*horovod\.py.*hvrun\.prefer_aliases\(\)", notes)
    assert re.search(r"`import sparkdl` .*sparkdl\.py.*hvrun\.prefer_aliases\(\)", problems)
    assert re.search(r"petastorm\.py, which can't be imported: .*pyarrow.*\n.*prefer_alias", notes)
    assert "torch 2.0.1 on the driver is not supported. Run `pip install 'torch>=2.3'`" in problems
    assert re.search(r"pandas on .* numpy.dtype size changed\n +Run `pip check`", problems)
    assert "has GPUs, and its torch can't use them. Install a CUDA build" in problems


def test_a_job_that_cannot_start_is_a_problem(doctor):
    status, shown = doctor({}, "--np", "2")
    assert status == 1
    assert re.search(r"Problems\n- The trial job failed.*pip install 'hvrun\[spark\]'", shown)
