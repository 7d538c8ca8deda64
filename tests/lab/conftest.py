import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest

from grpo_frontier.lab.tracking.store import sqlite_url
from tests.lab.harness import Lab, free_port, wait_for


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

    def make(scripted=True, store=True):
        lab = Lab(tmp_path_factory.mktemp("lab"), scripted)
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
def real_lab(make_lab):
    lab = make_lab(scripted=False)
    yield lab
    lab.close()


class TrackingServer:
    def __init__(self, folder, empty_store):
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._store = sqlite_url(shutil.copy(empty_store, folder / "server.db"))
        self._folder = folder

    def start(self):
        options = ["--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"]
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "mlflow",
                "server",
                "--backend-store-uri",
                self._store,
                *options,
            ],
            cwd=self._folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(self._is_up, "the tracking server")

    def kill(self):
        if self._process.poll() is None:
            for process in (*psutil.Process(self._process.pid).children(True), self._process):
                process.kill()
            self._process.wait()

    def _is_up(self):
        assert self._process.poll() is None
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"{self.uri}/health", timeout=5):
            return True


@pytest.fixture
def tracking_server(tmp_path, empty_store):
    server = TrackingServer(tmp_path, empty_store)
    server.start()
    yield server
    server.kill()
