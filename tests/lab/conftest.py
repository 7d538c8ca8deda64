import compileall
import os
import shutil
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing, suppress

import psutil
import pytest
import sqlalchemy
from huggingface_hub import constants as hub_constants

from grpo_frontier.lab.tracking.store import sqlite_url
from tests.lab.harness import ROOT, Lab, free_port, wait_for
from tests.processes import is_gone


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def _commit_without_waiting_for_the_disk(connection, _):
    """In this process only. That wait guards against a power cut, and changes nothing else."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous=OFF")


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """MLflow takes seconds to create its tables, so most tests start from a copy."""
    from mlflow import MlflowClient

    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(sqlite_url(file)).search_experiments()
    return file


@pytest.fixture(scope="session")
def make_lab(tmp_path_factory, empty_store):
    labs = []
    # Under PYTHONDONTWRITEBYTECODE, each of some hundred workers would compile the package again.
    compileall.compile_dir(ROOT / "src", quiet=2)

    def make(scripted=True, store=True, **options):
        lab = Lab(tmp_path_factory.mktemp("lab"), scripted, **options)
        if store:
            lab.outputs.mkdir()
            shutil.copy(empty_store, lab.outputs)
        labs.append(lab)
        return lab

    yield make
    for lab in labs:
        lab.close()


@pytest.fixture
def lab(make_lab):
    """With the scripted worker."""
    lab = make_lab()
    yield lab
    lab.close()


@pytest.fixture
def bare_lab(make_lab):
    """With the scripted worker, for tests that look at neither MLflow nor a sweep's report."""
    lab = make_lab(store=False, mirrors=False, reports=False)
    yield lab
    lab.close()


@pytest.fixture
def real_lab(make_lab):
    lab = make_lab(scripted=False)
    yield lab
    lab.close()


@pytest.fixture
def forked_lab(make_lab):
    """With the real worker, forked, for the commands that `call` runs."""
    return make_lab(scripted=False, forked=True)


@pytest.fixture
def inside(monkeypatch):
    """Moves this process into a lab, for calls from Python."""

    def enter(lab, **variables):
        monkeypatch.chdir(lab.path)
        lab._cut_costs(monkeypatch)
        for name, value in (lab.variables | variables).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)

    return enter


class TrackingServer:
    def __init__(self, folder, empty_store):
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        store = sqlite_url(shutil.copy(empty_store, folder / "server.db"))
        self._starter = subprocess.Popen(
            [sys.executable, "-P", ROOT / "tests/lab/tracking_server.py", store, str(self.port)],
            cwd=folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._server = None

    def start(self):
        print(file=self._starter.stdin, flush=True)
        self._server = psutil.Process(int(self._starter.stdout.readline()))
        wait_for(self._is_up, "the tracking server")

    def kill(self):
        if self._server:
            self._server.kill()
            wait_for(lambda: is_gone(self._server.pid), "the tracking server to end")

    def close(self):
        self.kill()
        self._starter.kill()
        self._starter.communicate()

    def _is_up(self):
        assert not is_gone(self._server.pid)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"{self.uri}/health", timeout=5):
            return True


@pytest.fixture
def tracking_server(tmp_path, empty_store):
    with closing(TrackingServer(tmp_path, empty_store)) as server:
        server.start()
        yield server
