"""Running the command line in a scratch folder, and reading back what it left."""

import contextlib
import io
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace

import optuna
import psutil
import pytest
from huggingface_hub import constants as hub_constants

from grpo_frontier.cli import main
from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.lab.runs import process as worker_process
from grpo_frontier.lab.sweep import driver
from grpo_frontier.lab.sweep.storage import Database
from grpo_frontier.lab.sweep.study import Study
from grpo_frontier.lab.tracking.live import TrackerThread
from grpo_frontier.lab.tracking.store import sqlite_url
from grpo_frontier.records import RunFolder
from grpo_frontier.records.stops import SignalLog

ROOT = Path(__file__).parents[2]
SCRIPTED = Path(__file__).parent / "scripted"
TINY = ("model=tiny", "train.steps=2", "train.prompts=2", "train.group_size=4", "task.eval_size=4")


@dataclass(frozen=True)
class Done:
    code: int
    out: str
    err: str


class Lab:
    """A user's working folder, and the variables set in their shell.

    For `call` and `run` only: `forked` forks the real worker and so spares it its imports,
    `mirrors=False` keeps runs out of MLflow, and `reports=False` ends a sweep with no report.
    """

    def __init__(self, path: Path, scripted: bool, forked=False, mirrors=True, reports=True):
        self.forked, self.mirrors, self.reports = forked, mirrors, reports
        self.path = path
        self.outputs = path / "outputs"
        self.variables = {}
        self._children = []
        if scripted:
            starts = str(path / "starts.jsonl")
            path_list = f"{SCRIPTED}{os.pathsep}{ROOT / 'src'}"  # whichever checkout is installed
            self.variables = {"PYTHONPATH": path_list, "SCRIPTED_STARTS": starts}
            self.variables["HF_HUB_OFFLINE"] = "1"  # a sweep looks up its model's commit

    def call(self, *words, **variables) -> Done:
        """The command in this process, which saves importing MLflow again."""
        out, err = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch:
            self._cut_costs(patch)
            patch.chdir(self.path)
            for name, value in (self.variables | variables).items():
                patch.setenv(name, value)
                if name == "HF_HUB_OFFLINE":  # which the library reads only as it is imported
                    patch.setattr(hub_constants, name, value == "1")
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                code = main([str(word) for word in words])
        return Done(code, out.getvalue(), err.getvalue())

    def _cut_costs(self, patch):
        if self.forked:
            from tests.lab.forked import ForkedWorker

            forkserver.ensure_running()  # from the checkout, or it would not find what to import
            forking = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedWorker})
            patch.setattr(worker_process, "subprocess", forking)
        if not self.mirrors:
            for method in ("add", "_catch_up"):
                patch.setattr(TrackerThread, method, lambda *_, **__: None)
        if not self.reports:
            patch.setattr(driver, "_report", lambda _: None)

    def run(self, *words, **variables) -> Done:
        return self.call("run", *words, **variables)

    def spawn(self, *words, program=(sys.executable, ROOT / "run.py"), **variables):
        """`python run.py` as its own process, leading its own group as a shell would have it."""
        child = subprocess.Popen(
            [str(word) for word in (*program, *words)],
            cwd=self.path,
            env=os.environ | self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._children.append(child)
        return child

    @contextlib.contextmanager
    def going_on_when(self, condition, what: str):
        """Around a `run` with SCRIPTED_HANG_AT: its workers go on once the condition holds."""

        def watch():
            try:
                wait_for(condition, what)
            finally:
                (self.path / "go-on").touch()

        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(watch)
            yield
            watching.result()

    def close(self):
        for child in self._children:
            if child.poll() is None:
                for process in (*psutil.Process(child.pid).children(recursive=True), child):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                child.wait()

    def starts(self) -> list[dict]:
        file = self.path / "starts.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def folders(self) -> list[RunFolder]:
        files = [*self.outputs.glob("runs/*/spec.json"), *self.outputs.glob("sweeps/*/*/spec.json")]
        return [RunFolder(file.parent) for file in sorted(files)]

    def steps_recorded(self) -> int:
        return sum(len(folder.curves()) for folder in self.folders())

    def sweep(self) -> SweepRecord:
        """The latest."""
        records = [SweepRecord.read(path) for path in self.outputs.glob("sweeps/*")]
        return max(records, key=lambda record: record.updated)

    def study(self, storage=None) -> optuna.Study:
        name = self.sweep().name
        url = storage or sqlite_url(self.outputs / "sweeps" / name / "study.db")
        return optuna.load_study(study_name=name, storage=url)

    def mlflow(self, uri=None):
        from mlflow import MlflowClient

        return MlflowClient(uri or sqlite_url(self.outputs / "mlflow.db"))

    def mlflow_runs(self, uri=None) -> list:
        client = self.mlflow(uri)
        experiment = client.get_experiment_by_name("grpo-frontier")
        return list(client.search_runs([experiment.experiment_id], order_by=["start_time ASC"]))


def open_study(folder: Path, settings, url="sqlite://") -> Study:
    return Study(folder, Database(url, SignalLog()), settings)


def faults(kind: str) -> dict[str, str]:
    """Variables that make the scripted worker fail in that way, at the default seed."""
    return {"SCRIPTED_FAULTS": json.dumps({"0": kind})}


def printed_commands(text: str) -> list[list[str]]:
    """The overrides of each command that the output offers."""
    return [shlex.split(line)[2:] for line in text.splitlines() if "grpo-frontier run " in line]


def finished(child: subprocess.Popen) -> Done:
    out, err = child.communicate(timeout=300)
    return Done(child.returncode, out, err)


def wait_for(condition, what: str):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def contents(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
