"""Ranks and metrics reach the driver's run, on a real MLflow server that wants a token."""

import os
import subprocess
import sys

import pytest

TOKEN = "dummy-t0ken-5d1c"
SERVER = """
import os
from mlflow.server import app
from flask import request
from werkzeug.serving import make_server

@app.before_request
def require_token():
    if request.headers.get("Authorization") != f"Bearer {os.environ['WANTED']}":
        return "no token", 401

server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""
DRIVER = """
import os, pathlib, sys
import hvrun, mlflow, psutil

def main(scale, direct):
    import hvrun.numpy as hvd
    for step in range(3):
        hvrun.log_metrics({"top@5": 1}, loss=scale * step, step=step)
    if direct and hvd.rank() == 0:
        import mlflow
        mlflow.log_metric("direct", 7)
    family = [psutil.Process(), *psutil.Process().parents()]
    return [each.cmdline() for each in family]

mlflow.set_tracking_uri(sys.argv[1])
jobs = []
for scale in (1, 2):
    with mlflow.start_run() as run:
        runner = hvrun.HorovodRunner(np=-2, log_dir="logs")
        jobs.append((run, runner.submit(main, scale=scale, direct=scale == 2)))
for scale, (run, job) in enumerate(jobs, 1):
    print(job.result())
    client = mlflow.MlflowClient()
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((m.step, m.value) for m in history) == [(0, 0), (1, scale), (2, 2 * scale)]
    assert client.get_run(run.info.run_id).data.metrics.get("direct") == [None, 7][scale - 1]

with mlflow.start_run():
    refused = {"MLFLOW_TRACKING_URI": sys.argv[1] + "/nowhere"}
    assert hvrun.HorovodRunner(np=-1, env=refused, log_dir="logs").run(main, scale=1, direct=False)
"""
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture
def server(tmp_path):
    stores = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{tmp_path}/runs.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(tmp_path / "artifacts"),
    }
    env = os.environ | QUIET | stores | {"WANTED": TOKEN}
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=-1, env=env) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def test_metrics_land_in_the_run_that_was_active_and_the_token_shows_nowhere(server, tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    env = os.environ | QUIET | {"MLFLOW_TRACKING_TOKEN": TOKEN}
    done = subprocess.run(
        [sys.executable, "driver.py", server], capture_output=True, text=True, cwd=tmp_path, env=env
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("MLflow may lack some of this job's metrics") == 1
    logs = [path.read_text() for path in tmp_path.glob("logs/*/*.log")]
    assert len(logs) == 5
    assert TOKEN not in "".join([done.stdout, done.stderr, *logs])


@pytest.mark.parametrize("uri", ["databricks", "http://127.0.0.1:9"])
def test_only_the_listed_variables_are_sent_to_other_hosts(uri, monkeypatch):
    from hvrun._launch import job

    listed = {"MLFLOW_TRACKING_URI": uri, "MLFLOW_TRACKING_TOKEN": TOKEN}
    databricks = {"DATABRICKS_HOST": "host", "DATABRICKS_TOKEN": TOKEN}
    environ = listed | databricks | {"AWS_SECRET_ACCESS_KEY": TOKEN, "MLFLOW_OTHER": "1"}
    monkeypatch.setattr(os, "environ", environ)
    assert job.configure({})[0] == listed | (databricks if uri == "databricks" else {})
