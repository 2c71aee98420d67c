"""HorovodRunner on local processes: calls, results, output and the ranks' surroundings."""

import inspect
import io
import os
import re
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import horovod
import numpy as np
import pytest

import hvrun
from hvrun import HorovodRunner
from hvrun._control import host
from hvrun._storage import urls


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_sparkdl_needs_no_framework_and_runs_real_processes():
    code = """
        import os, sys
        sys.modules.update(dict.fromkeys(["tensorflow", "torch", "keras", "pyspark"]))
        from sparkdl import HorovodRunner
        from sparkdl.horovod import log_to_driver

        def main(offset):
            import hvrun.numpy as hvd
            return hvd.rank() + offset, hvd.allgather([os.getpid()]).tolist()

        value, pids = HorovodRunner(np=-2).run(main=main, offset=40)
        print(value, len({os.getpid(), *pids}))
    """
    assert python("-c", textwrap.dedent(code)).stdout.endswith("40 3\n")


def test_constructor():
    assert HorovodRunner(np=np.int64(-3)).num_processor == -3
    parameters = inspect.signature(HorovodRunner).parameters
    assert parameters["driver_log_verbosity"].default == "log_callback_only"
    with pytest.raises(TypeError):
        HorovodRunner(2)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"np": "2"}, TypeError, "np must be an integer"),
        ({"np": True}, TypeError, "np must be an integer"),
        ({"driver_log_verbosity": "some"}, ValueError, "log_callback_only"),
        ({"transport": "tcp"}, ValueError, "gloo"),
        ({"env": {"A": 1}}, TypeError, "'A'"),
        ({"env": {"A=B": "1"}}, ValueError, "'A=B'"),
        ({"env": {"HVRUN_SYNC_REPLICAS": "maybe"}}, ValueError, "HVRUN_SYNC_REPLICAS='maybe'"),
        ({"env": {"HOROVOD_STALL_CHECK_TIME_SECONDS": "-1"}}, ValueError, "not negative"),
        ({"log_dir": "/dev/null/logs"}, OSError, "/dev/null/logs"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        HorovodRunner(**{"np": -1, **options}).run(print)


def test_main_must_be_callable():
    with pytest.raises(TypeError, match="without calling it"):
        HorovodRunner(np=-1).run(None)


@pytest.mark.slow
def test_a_result_over_2_gib(room):
    def main():
        result = np.zeros(2**31 + 1, np.uint8)
        result[-1] = 7
        return result

    result = HorovodRunner(np=-1).run(main)
    assert (len(result), result[-1]) == (2**31 + 1, 7)


@pytest.mark.slow
def test_jobs_run_again_and_from_several_threads():
    def main(value):
        import hvrun.numpy as hvd

        return int(hvd.allreduce(value, op=hvd.Sum))

    runner = HorovodRunner(np=-2)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda v: runner.run(main, value=v), range(6))) == [
            0,
            2,
            4,
            6,
            8,
            10,
        ]


def test_a_script_uses_its_modules_and_gets_its_own_classes_back(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "late.py").write_text("VALUE = 5")
    (tmp_path / "random.py").write_text("raise SystemExit('the working folder is not on the path')")
    (tmp_path / "app" / "train.py").write_text(
        textwrap.dedent("""
            import multiprocessing, pickle
            from sparkdl import HorovodRunner
            FACTOR = 1

            class Model:
                def predict(self):
                    return self.weight * FACTOR

            def unchanged(value):
                return value

            def main():
                import late
                model = Model()
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    model.weight = pool.apply(unchanged, [late.VALUE])
                with open("model.pickle", "wb") as file:
                    pickle.dump(model, file)
                return model

            model = HorovodRunner(np=-1).run(main)
            FACTOR = 3
            with open("model.pickle", "rb") as file:
                print(type(model) is Model, model.predict(), pickle.load(file).predict())
        """)
    )
    assert python("app/train.py", cwd=tmp_path).stdout.endswith("True 15 15\n")


def test_a_module_that_starts_a_job_when_imported_does_not_recurse(tmp_path):
    (tmp_path / "train.py").write_text(
        "import hvrun\ndef main(): pass\nhvrun.HorovodRunner(np=-1).run(main)"
    )
    with pytest.raises(AssertionError, match="if __name__ == '__main__'"):
        python("-c", "import train", cwd=tmp_path)


def test_repl():
    typed = "import hvrun\ndef main(): return 6 * 7\n\nhvrun.HorovodRunner(np=-2).run(main)\n"
    assert python("-i", input=typed).stdout.endswith("42\n")


def test_output_is_prefixed_on_the_driver_and_whole_in_files(tmp_path, capfd):
    raw = b"one\r\n\ntwo \xff\xc3\xa9\nfolded\rthree"

    def main():
        for index in range(len(raw)):
            os.write(1, raw[index : index + 1])
            time.sleep(0.005)

    HorovodRunner(np=-2, log_dir=tmp_path / "new").run(main)
    shown = capfd.readouterr().out.splitlines()
    [folder] = (tmp_path / "new").iterdir()
    for rank in (0, 1):
        prefix = f"[1,{rank}]<stdout>:"
        lines = [line.removeprefix(prefix) for line in shown if line.startswith(prefix)]
        assert lines == ["one", "", "two \ufffdé", "three"]
        assert (folder / f"rank.{rank}.log").read_bytes() == raw


def test_horovod_run_shows_a_flood_whole(tmp_path, capfd, monkeypatch):
    def main():
        for number in range(50_000):
            print(number, file=sys.stderr)

    monkeypatch.setenv("HVRUN_LOG_DIR", str(tmp_path))
    horovod.run(main)
    expected = [str(number) for number in range(50_000)]
    assert next(tmp_path.glob("*/rank.0.log")).read_text().split() == expected
    assert capfd.readouterr().err.split() == [f"[0]<stderr>:{line}" for line in expected]


def test_output_arrives_while_the_job_runs(tmp_path, monkeypatch):
    seen = tmp_path / "seen"

    def main():
        print("no line ending yet", end="")
        while not seen.exists():
            time.sleep(0.05)

    class Screen(io.StringIO):
        def write(self, text):
            if "<stdout>:no line ending yet" in text:
                seen.touch()
            return len(text)

    monkeypatch.setattr(sys, "stdout", Screen())
    HorovodRunner(np=-1).run(main)
    assert seen.exists()


LEARNING_RATE = 0.1


def test_the_launch_line_and_log_to_driver(capfd):
    def train():
        hvrun.log_to_driver(f"{LEARNING_RATE}".ljust(5000, "x"))

    HorovodRunner(np=-1).run(train)
    launch, logged = capfd.readouterr().out.splitlines()
    start = "hvrun: train as 1 rank on this machine, pickled with LEARNING_RATE, hvrun"
    folder = re.fullmatch(rf"{start} \([\d.]+ \w+\)\. Logs: (.*)", launch)[1]
    assert "HOROVOD_TIMELINE" in Path(folder, "launch.txt").read_text()
    assert logged == "0.1".ljust(4000, "x")


@pytest.mark.torch
def test_ranks_get_their_variables_and_torch_distributed_works(monkeypatch):
    monkeypatch.setenv("INHERITED", "a")

    def main():
        import torch
        import torch.distributed as dist

        import hvrun.numpy as hvd

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        dist.destroy_process_group()
        names = ["INHERITED", "GIVEN", "HOROVOD_RANK", "LOCAL_RANK", "HOROVOD_LOCAL_SIZE"]
        return hvd.allgather_object([int(total), *map(os.environ.get, names)])

    given = "$(b) 'c'\n"
    results = HorovodRunner(np=-2, env={"GIVEN": given, "GLOO_SOCKET_IFNAME": "lo"}).run(main)
    assert results == [[3, "a", given, rank, rank, "2"] for rank in "01"]


@pytest.mark.parametrize("chosen", [None, "2"])
@pytest.mark.slow
@pytest.mark.torch
def test_cores_are_divided_among_ranks_unless_the_user_chose(chosen, monkeypatch):
    def main():
        import horovod.tensorflow.keras  # noqa: F401
        import tensorflow as tf
        import torch

        return torch.get_num_threads(), tf.config.threading.get_intra_op_parallelism_threads()

    cores = os.sched_getaffinity(0)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        assert HorovodRunner(np=-2).run(main) == (int(chosen or 1),) * 2
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    ("zero", "chosen", "expected"),
    [(None, None, None), (3, None, "glibc.malloc.hugetlb=1"), (3, *["glibc.malloc.check=0"] * 2)],
)
@pytest.mark.zero
@pytest.mark.torch
def test_only_zero_asks_for_huge_pages_and_the_users_choice_wins(
    monkeypatch, zero, chosen, expected
):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if chosen:
        monkeypatch.setenv("GLIBC_TUNABLES", chosen)
    assert HorovodRunner(np=-1, zero=zero).run(lambda: os.getenv("GLIBC_TUNABLES")) == expected


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "300\n", "cpu/cpu.cfs_period_us": "100\n"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 64),
    ],
)
def test_a_containers_cpu_quota_limits_the_cores(membership, files, cores, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert host.cores() == cores


@pytest.mark.parametrize("cores", [1, 2])
def test_bound_ranks_spin_only_if_each_has_its_own_core(cores):
    def main():
        import hvrun.numpy as hvd

        os.sched_setaffinity(0, {allowed[int(os.environ["HOROVOD_RANK"]) % len(allowed)]})
        with mock.patch("hvrun._transport.shm_barrier.ShmBarrier.spin_before_sleeping") as spin:
            hvd.init()
            hvd.barrier()
        return spin.called

    allowed = sorted(os.sched_getaffinity(0))[:cores]
    assert HorovodRunner(np=-2).run(main) == (host.cores(allowed) == 2)


def test_an_old_install_can_shadow_the_aliases_on_the_driver_only(tmp_path):
    for name in ("sparkdl", "horovod"):
        (tmp_path / f"{name}.py").write_text("OLD = True")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    code = "import hvrun; hvrun.prefer_aliases(); from sparkdl import HorovodRunner"
    python("-c", code, env=environment)
    with pytest.raises(AssertionError, match="Another `sparkdl` has been imported already"):
        python("-c", "import sparkdl; " + code, env=environment)
    main = "lambda: __import__('horovod').__version__"
    code = f"import hvrun; print(hvrun.HorovodRunner(np=-1).run({main}))"
    assert python("-c", code, env=environment).stdout.endswith("0.28.1\n")


def test_a_missing_framework_is_reported_as_such_beside_an_old_import_hook():
    def main():
        class OldFinder:
            def find_module(self, name, path=None):
                return None

        sys.meta_path.append(OldFinder())
        sys.path.clear()
        try:
            import keras  # noqa: F401
        except ModuleNotFoundError as error:
            return error.name

    assert HorovodRunner(np=-1).run(main) == "keras"


def test_logs_go_to_the_mount_of_a_databricks_url_and_to_no_other_url(monkeypatch, tmp_path):
    monkeypatch.setattr(urls, "_VOLUMES_MOUNT", str(tmp_path))
    HorovodRunner(np=-1, log_dir="dbfs:/Volumes/main/logs").run(lambda: print("kept"))
    assert [log.read_text() for log in tmp_path.glob("main/logs/*/rank.0.log")] == ["kept\n"]
    with pytest.raises(ValueError, match="need a local path or a mount"):
        HorovodRunner(np=-1, log_dir="s3://bucket/logs").run(print)
