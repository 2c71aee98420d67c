"""The wheel is pure Python, and works in a fresh environment that has no tools at all."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
JOB = """
from sparkdl import HorovodRunner
import hvrun

def main():
    {imports}
    hvd.init()
    return hvd.allreduce({one}, op=hvd.Sum).item(), hvd.__file__

print(hvrun.__file__, *HorovodRunner(np=-2, transport={transport!r}).run(main))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "hvrun", source / "hvrun")
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    # This builds an sdist, and the wheel from that.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_is_pure_and_overwrites_no_other_packages_files(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        [metadata] = [name for name in archive.namelist() if name.endswith("/METADATA")]
        requirements = archive.read(metadata).decode().splitlines()
    assert {name.partition("/")[0] for name in names} == {"hvrun", "hvrun-aliases.pth"}
    assert {Path(name).suffix for name in names} == {".py", ".pth", ".typed"}
    required = [r for r in requirements if r.startswith("Requires-Dist") and "extra ==" not in r]
    assert [line.split()[1].partition(">")[0] for line in required] == [
        "cloudpickle",
        "numpy",
        "pyyaml",
    ]


@pytest.mark.parametrize("torch_first", [False, True])
def test_a_fresh_environment_with_torch_added_before_or_after(wheel, tmp_path, torch_first):
    """Other packages are linked in from this environment, so that the test needs no index."""
    venv.create(home := tmp_path / "venv", symlinks=True)
    python = home / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))

    def link(*names):
        for distribution in map(importlib.metadata.distribution, names):
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                (packages / top).symlink_to(distribution.locate_file(top))

    def add_torch():
        (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))

    def job(imports, one, transport="auto"):
        code = JOB.format(imports=imports, one=one, transport=transport)
        bare = {"PATH": "", "TMPDIR": str(tmp_path)}
        return subprocess.run([python, "-c", code], cwd=tmp_path, env=bare, capture_output=True)

    def check(done):
        driver_side, total, rank_side = done.stdout.decode().splitlines()[-1].split()
        assert total == "2", done.stderr
        assert all(Path(file).is_relative_to(packages) for file in (driver_side, rank_side))

    link("numpy", "cloudpickle")
    if torch_first:
        add_torch()
    install = [
        "--python",
        python,
        "install",
        "--no-index",
        "--no-deps",
        "--ignore-installed",
        wheel,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], env={"PATH": ""}, check=True)
    if not torch_first:
        check(job("import hvrun.numpy as hvd", "1"))
        assert b"pip install 'hvrun[torch]'" in job("import hvrun.numpy as hvd", "1", "gloo").stderr
        add_torch()
    check(job("import torch, horovod.torch as hvd", "torch.tensor(1)"))
