"""`make gpu-check` itself: its verdicts, its order, and what it needs of a host."""

import subprocess
import sys

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.checks import ROOT, Check, run_check
from grpo_frontier.lab.config.composer import Composer
from tests.gpu.host import GPU, MINIMAL
from tests.runs import wait_for

PASSES, FAILS = "def test_a(): pass\n", "def test_b(): assert 1 == 2\n"
SKIPS = "import pytest\ndef test_c(): pytest.skip('needs two GPUs')\n"
ABORTS = "import os\ndef test_d(): os.kill(os.getpid(), 9)\n"


def check_of(folder, body, seconds=60):
    (folder / "test_it.py").write_text(body)
    return run_check(Check("it", "", seconds, tests=folder / "test_it.py"), folder)


@pytest.fixture(autouse=True)
def _without_plugins(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@pytest.mark.parametrize(
    ("body", "verdict", "details"),
    [
        (PASSES + SKIPS, "passed", "1 passed; 1 skipped: needs two GPUs"),
        (SKIPS, "skipped", "1 skipped: needs two GPUs"),
        (PASSES + FAILS, "FAILED", "1 passed, 1 failed"),
        (PASSES + ABORTS, "CRASHED", "signal 9"),
    ],
    ids=["passes", "skips", "fails", "crashes"],
)
def test_each_way_of_ending_gets_its_verdict(body, verdict, details, tmp_path):
    outcome = check_of(tmp_path, body)
    assert (outcome.verdict, outcome.details) == (verdict, details)
    assert outcome.is_bad == verdict.isupper()


@pytest.mark.slow
def test_a_hang_is_stopped_with_its_worker_and_keeps_the_earlier_failure(tmp_path):
    hangs = (
        "import pathlib, subprocess\n"
        "def test_e():\n"
        "    worker = subprocess.Popen(['sleep', '300'], start_new_session=True)\n"
        f"    pathlib.Path({str(tmp_path / 'pid')!r}).write_text(str(worker.pid))\n"
        "    worker.wait()\n"
    )
    outcome = check_of(tmp_path, FAILS + hangs, seconds=6)
    assert (outcome.verdict, outcome.details[:9]) == ("TIMED OUT", "1 failed;")
    assert "assert 1 == 2" in outcome.output
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 10)


def test_every_file_is_a_check_and_the_first_ones_end_within_ten_minutes(tmp_path):
    checks = gpu_check.list_checks(tmp_path, rehearse=True)
    assert {c.tests for c in checks if c.tests} == set(ROOT.glob("tests/gpu/test_*.py"))
    first = [check for check in checks if check.name in gpu_check.FIRST]
    assert first == checks[: len(first)]
    assert sum(seconds for _, seconds in gpu_check.FIRST.values()) <= 600


def test_the_settings_that_it_tries_are_the_presets():
    composer = Composer.open()
    assert composer.spec(["preset=gpu"]) == composer.spec([]).with_values(GPU)
    both = composer.spec(["preset=[gpu,minimal]"])
    assert both == composer.spec([]).with_values(GPU | MINIMAL | {"train.lr": both.train.lr})


@pytest.mark.slow
def test_the_gpu_tests_import_none_of_the_labs_libraries():
    absent = ["hydra", "omegaconf", "mlflow", "optuna", "matplotlib", "deepspeed", "datasets"]
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({absent}));"
        "sys.exit(pytest.main(['tests/gpu', '--collect-only', '-q', '-p', 'no:cacheprovider']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
