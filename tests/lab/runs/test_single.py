"""One run from the lab's side: what is recorded and said when its worker misbehaves."""

import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from grpo_frontier import cli
from grpo_frontier.records import RunResult
from tests.lab.harness import ROOT, TINY, contents, faults, finished, wait_for
from tests.processes import is_gone

COMMAND = (
    sys.executable,
    "-c",
    "import sys, grpo_frontier.cli as c; sys.exit(c.main(sys.argv[1:]))",
)
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("kill", "killed by SIGKILL"), ("exit", "code 7 and no result. Its last words: Segmentation")],
)
def test_a_worker_that_dies_silently_is_crashed_and_keeps_its_steps(lab, fault, message):
    done = lab.run("train.steps=3", **faults(fault))
    result = RunResult.read(lab.folders()[0].path)
    assert (done.code, result.status, result.steps) == (1, "crashed", 1)
    assert message in result.message
    assert message in done.out
    (run,) = lab.mlflow_runs()
    assert (run.info.status, run.data.tags["status"]) == ("FAILED", "crashed")


def test_ranks_do_not_outlive_a_killed_worker(bare_lab):
    bare_lab.run(**faults("orphan"))
    rank = int(re.search(r"rank (\d+)", bare_lab.folders()[0].log_file.read_text())[1])
    assert wait_for(lambda: is_gone(rank), "the rank to end")


def test_a_second_ctrl_c_kills_a_worker_that_ignores_the_first(lab):
    # With no end to the grace period, only the second signal can end the worker.
    patient = (
        "import sys, grpo_frontier.cli as cli, grpo_frontier.lab.runs.process as process\n"
        "process._GRACE_S += float('inf')\n"
        "sys.exit(cli.main(['run']))"
    )
    program = (sys.executable, "-c", patient)
    child = lab.spawn(program=program, SCRIPTED_HANG_AT="1", **faults("deaf"))
    wait_for(lab.steps_recorded, "a step")
    folder = lab.folders()[0]
    before = len(folder.read_events()[0])
    os.killpg(child.pid, signal.SIGINT)
    wait_for(lambda: len(folder.read_events()[0]) > before, "the stop to be recorded")
    time.sleep(0.2)  # two signals at once are one stop
    os.killpg(child.pid, signal.SIGINT)
    assert finished(child).code == 130
    assert is_gone(lab.starts()[0]["pid"])
    result = RunResult.read(lab.folders()[0].path)
    assert (result.status, result.message) == ("interrupted", "Stopped by Ctrl-C.")


def test_a_full_disk_ends_the_command_with_a_true_record_and_no_traceback(lab):
    limited = ("sh", "-c", 'ulimit -f 40; exec "$@"', "sh", sys.executable, ROOT / "run.py")
    done = finished(lab.spawn("train.steps=1000", program=limited))
    result = RunResult.read(lab.folders()[0].path)
    assert (done.code, done.err, result.status) == (1, "", "crashed")
    assert 0 < result.steps == len(lab.folders()[0].curves()) < 1000
    assert "grpo-frontier sync" in done.out
    assert "The disk is full" in result.message
    assert f"resume={lab.folders()[0].path.relative_to(lab.path)}" in done.out


@pytest.mark.parametrize("obstacle", ["no reader", "no room"])
def test_a_run_goes_on_when_its_output_cannot_be_written(bare_lab, obstacle, monkeypatch):
    if obstacle == "no reader":
        reader, descriptor = os.pipe()
        os.close(reader)
    else:
        descriptor = os.open("/dev/full", os.O_WRONLY)

    def main(words):
        with open(descriptor, "w") as output, contextlib.redirect_stdout(output):
            return cli.main(words)

    monkeypatch.setattr("tests.lab.harness.main", main)
    assert bare_lab.run("train.steps=3").code == 0
    result = RunResult.read(bare_lab.folders()[0].path)
    assert (result.status, result.steps) == ("ok", 3)


def test_a_token_reaches_no_file_and_no_output(lab):
    token = "s3cr3t-t0k3n-value"
    done = lab.run("train.steps=1", f"task.system_prompt={token}", HF_TOKEN=token)
    assert "started with ${oc.env:HF_TOKEN}" in lab.folders()[0].log_file.read_text()
    assert token not in done.out + done.err
    assert lab.folders()[0].read_spec().task.system_prompt == "${oc.env:HF_TOKEN}"
    assert [file for file, data in contents(lab.outputs).items() if token.encode() in data] == []
    assert token[:6] not in lab.folders()[0].path.name  # which shortens what it holds


def test_a_value_from_the_environment_reaches_the_model_and_no_file(forked_lab):
    secret, lab = "sk-proj-4f9a8b7c6d5e", forked_lab
    reward = "def sees(prompts, **_):\n    print(prompts[0])\n"
    reward += f"    return [float({secret + ' postgres'!r} in str(p)) for p in prompts]\n"
    (lab.path / "mine.py").write_text(reward)
    words = [*TINY, "task.rewards=[mine.py:sees]", "task.system_prompt='${oc.env:JUDGE} postgres'"]
    done = lab.run(*words, JUDGE=secret, POSTGRES_PASSWORD="postgres")
    (folder,) = lab.folders()
    assert (done.code, folder.outcome().summary["reward/eval_after"]) == (0, 1)
    assert folder.read_spec().task.system_prompt == "${oc.env:JUDGE} postgres"
    assert "${oc.env:JUDGE} postgres" in folder.samples_file.read_text()
    assert [file for file, data in contents(lab.outputs).items() if secret.encode() in data] == []
    done = lab.run(f"resume={folder.path}", "train.steps=3")
    assert (done.code, "${oc.env:JUDGE}, and that variable is not set" in done.err) == (2, True)


def test_a_sweep_is_run_again_when_a_value_from_the_environment_changes(bare_lab):
    words = ["-m", "train.steps=1", "seed=0", "task.system_prompt=${oc.env:BRIEF}"]
    for value, starts in (("Be brief, 1.", 1), ("Be brief, 1.", 1), ("Be brief, 2.", 2)):
        assert (bare_lab.run(*words, BRIEF=value).code, len(bare_lab.starts())) == (0, starts)
    assert not any(b"Be brief" in data for data in contents(bare_lab.outputs).values())


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=[LINUX, pytest.mark.slow])]
)
@pytest.mark.parametrize("words", ["preview model=tiny", "export runs/lora"])
def test_a_signal_to_a_command_leaves_no_process_behind(real_lab, words, number):
    shutil.copytree(ROOT / "tests/stored/format-2/runs", real_lab.path / "runs")
    command = real_lab.spawn(*words.split(), program=COMMAND)
    (worker,) = wait_for(psutil.Process(command.pid).children, "the worker")
    wait_for(lambda: "-m" in worker.cmdline(), "the worker to start")
    command.send_signal(number)
    command.wait()
    if number == signal.SIGKILL:  # then nobody waits for it, and it takes seconds to import torch
        time.sleep(0.5)
    assert is_gone(worker.pid)


def test_a_terminal_gets_a_bar_and_markup_stays_text(lab):
    screen, device = pty.openpty()
    child = subprocess.Popen(
        [sys.executable, ROOT / "run.py", "train.steps=3", "model.name='[red]a\x1b[2Jb[/red]'"],
        cwd=lab.path,
        env=os.environ
        | lab.variables
        | {"SCRIPTED_STEP_S": "0.5", "TERM": "xterm", "COLUMNS": "120"},
        stdout=device,
    )
    os.close(device)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 (how a terminal says "closed")
        while True:
            shown += os.read(screen, 4096)
    assert child.wait() == 0
    text = shown.decode()
    assert "[red]a\\x1b[2Jb[/red]" in text
    assert re.search(r"━.*reward 0\.\d\d  peak 2,(\d00|848) MiB", text)
