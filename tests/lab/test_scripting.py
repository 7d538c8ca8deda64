"""What scripts and notebooks use: `grpo_frontier.run`, --json, plain lines and tab completion."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

import grpo_frontier
from grpo_frontier.cli import for_python
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.console.time_left import RunClock, in_words, sweep_seconds_left
from grpo_frontier.records import Event, RunFolder, RunResult
from grpo_frontier.spec import RunSpec
from tests.lab.harness import TINY, faults, finished, wait_for

THREADS = """
import gc, logging, os, signal, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import grpo_frontier

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return [
        dict(os.environ), os.getcwd(), handlers, gc.get_threshold(), list(warnings.filters),
        list(logging.root.handlers), sys.stdout, sys.stderr, threading.active_count(),
        len(os.listdir("/dev/fd")),
    ]

before = state()
with ThreadPoolExecutor(2) as pool:
    results = list(pool.map(lambda n: grpo_frontier.run([f"train.steps={n}"]), (1, 2)))
results.append(grpo_frontier.run(["train.steps=3"]))
assert state() == before
assert not {"hydra", "mlflow", "torch", "rich"} & sys.modules.keys()
for result in results:
    print(result.status, result.steps, result.folder)
"""


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train.step=2"], "Unknown key train.step"),
        (["-m", "seed=0,1"], "makes one run, and -m asks for a sweep"),
        (["-cn", "fit"], "asks for a sweep"),
        (["-cn"], "expected one argument"),
        (["--help"], "only print"),
        (["--cfg", "job"], "only print"),
    ],
)
def test_the_process_behind_run_answers_each_refusal_in_json(words, cause, capsys):
    assert for_python.answer("run", words, {}) == 2
    assert cause in json.loads(capsys.readouterr().out)["message"]


@pytest.mark.slow
def test_run_works_again_and_again_from_any_thread_and_leaves_no_state(lab):
    done = finished(lab.spawn(THREADS, program=(sys.executable, "-c")))
    assert done.code == 0, done.err
    rows = [line.split() for line in done.out.splitlines()]
    assert [row[:2] for row in rows] == [["ok", "1"], ["ok", "2"], ["ok", "3"]]
    assert {row[2] for row in rows} == {str(folder.path) for folder in lab.folders()}
    assert (done.err.count("Finished"), len(lab.mlflow_runs())) == (3, 3)


@pytest.mark.slow
def test_run_returns_a_real_runs_result_and_a_failure_but_raises_a_refusal(real_lab, lab, inside):
    inside(real_lab)
    result = grpo_frontier.run(TINY)
    assert (result, result.status) == (RunResult.read(result.folder), "ok")
    assert (result.folder / "model" / "config.json").is_file()
    inside(lab, **faults("exit"))
    assert grpo_frontier.run([]).status == "crashed"
    inside(lab, **faults("refuse"))
    with pytest.raises(BadInput, match=r"is damaged\. The run is in .*outputs/runs/"):
        grpo_frontier.run([])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_saves_when_its_caller_is_interrupted_or_killed(real_lab, number, tmp_path):
    script = (
        "import signal, grpo_frontier; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"grpo_frontier.run({[*TINY, 'train.steps=100000']})"
    )
    caller = real_lab.spawn(script, program=(sys.executable, "-c"), TMPDIR=str(tmp_path))
    wait_for(real_lab.steps_recorded, "a step")
    os.killpg(caller.pid, number)
    assert ("KeyboardInterrupt" in finished(caller).err) == (number == signal.SIGINT)
    (folder,) = real_lab.folders()
    if number == signal.SIGKILL:
        wait_for(lambda: not folder.is_being_run(), "the worker to end")
    wait_for(lambda: not list(tmp_path.glob("grpo-frontier-*")), "its files to be removed")
    assert (folder.outcome().status, folder.last_checkpoint()) == (
        "interrupted",
        folder.outcome().steps,
    )


def test_importing_the_package_loads_no_heavy_library():
    script = (
        "import sys; from grpo_frontier import predict, run, sweep;"
        "print(*{'torch', 'hydra', 'transformers', 'mlflow', 'numpy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == []


@pytest.mark.parametrize(
    ("settings", "sweeps", "words"),
    [
        ({"lora": "r16", "train.lr": "1e-5", "seed": 3}, False, "lora=r16 train.lr=1e-5 seed=3"),
        ({"preset": ["gpu", "lean"], "-cn": "mine"}, False, "preset=[gpu,lean] -cn mine"),
        ({"preset": ["gpu", "lean"]}, True, "preset=[gpu,lean]"),
        ({"preset": ["none", ["gpu", "lean"]]}, True, "preset=none,[gpu,lean]"),
        ({"seed": [0, 1], "task.rewards": ["math"]}, True, "seed=0,1 task.rewards=[math]"),
        ({"rollout.stop": [["\n"], []], "--exact": True}, True, r"rollout.stop=['\n'],[] --exact"),
        ({"task.system_prompt": ["a,b", None]}, True, "task.system_prompt='a,b',null"),
        ({"report_to": "wandb", "task.tools": None}, True, "report_to=[wandb] task.tools=[]"),
        (
            {"report_to": "none", "lora.targets": "all-linear"},
            False,
            "report_to=[] lora.targets=[]",
        ),
        (
            {"rollout.stop": "</a>", "report_to": ["none"]},
            False,
            "rollout.stop=['</a>'] report_to=[]",
        ),
        ({"rollout.stop": ["none", ["a", "b"]]}, True, "rollout.stop=[none],[a,b]"),
        ({"hydra.sweeper.seeds": [0, 1]}, True, "hydra.sweeper.seeds=[0,1]"),
        ({"hydra.sweeper.compare.A.lora": "r16"}, True, "++hydra.sweeper.compare.A.lora=r16"),
    ],
)
def test_a_dict_of_settings_is_the_words_that_one_would_type(settings, sweeps, words):
    assert for_python.as_words(settings, sweeps) == words.split()


@pytest.mark.slow
def test_on_step_gets_every_step_and_can_end_the_run_early_but_whole(real_lab, inside):
    inside(real_lab)
    seen = {}

    def until_third(step, metrics, folder):
        seen[step] = metrics["reward/mean"], metrics["eval/reward"], folder
        return "stop" if step == 3 else True

    long = ["train.epochs=1000", "train.schedule=cosine", "train.warmup_steps=5000"]
    words = [word for word in TINY if not word.startswith("train.steps")]
    result = grpo_frontier.run([*words, *long], on_step=until_third)
    (run,) = real_lab.folders()
    assert (result.status, result.spec["train"]["steps"]) == ("ok", result.steps)
    assert result.summary["reward/eval_after"] == result.curves["eval/reward"][result.steps]
    before = result.summary["reward/eval_before"]
    assert seen == {n: (result.curves["reward/mean"][n], before, run.path) for n in (1, 2, 3)}
    assert run.last_checkpoint() == run.model_step() == result.steps

    last = result.steps + 1  # so that the stop comes as the run ends
    with pytest.raises(ZeroDivisionError) as raised:
        grpo_frontier.run({"resume": result.folder, "train.steps": last}, on_step=lambda *_: 1 / 0)
    assert str(result.folder) in raised.value.__notes__[0]
    assert run.last_checkpoint() == last


@pytest.mark.slow
def test_a_stop_that_saved_nothing_is_not_trained_again(lab, inside):
    inside(lab, SCRIPTED_HANG_AT="1")
    result = grpo_frontier.run({"train.checkpoint_on_stop": False}, on_step=lambda *_: "stop")
    assert (result.status, result.message) == ("interrupted", "Stopped by on_step.")
    assert len(lab.starts()) == 1


@pytest.mark.slow
def test_a_signal_from_outside_is_not_put_down_to_on_step(lab, inside):
    inside(lab, SCRIPTED_HANG_AT="1")

    def warn(step, metrics):
        os.kill(psutil.Process(lab.starts()[0]["pid"]).ppid(), signal.SIGUSR1)

    assert grpo_frontier.run([], on_step=warn).message == "Stopped by SIGUSR1."


def test_a_result_has_its_curves_and_shows_them_with_its_text_escaped(tmp_path):
    (folder := RunFolder(tmp_path)).write_spec(RunSpec())
    folder.emit("eval", 0, {"eval/reward": 0.25})
    for step, reward in ((1, 0.5), (2, 0.75)):
        folder.emit("step", step, {"reward/mean": reward})
    folder.emit("resume", 1)
    folder.record_end("crashed", "<b>no</b>")
    result = RunResult.read(tmp_path)
    assert result.curves == {"eval/reward": {0: 0.25}, "reward/mean": {1: 0.5}}
    page = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    assert "<b>no</b>" in [cell.text for cell in page.iter("td")]
    assert {"0.25", "0.5", "held-out reward"} <= {text.text for text in page.iter("text")}


def test_json_is_one_document_for_a_run_a_gate_and_a_sweep(bare_lab):
    done = bare_lab.run("--json", "train.steps=3", FORCE_COLOR="1")
    document, (folder,) = json.loads(done.out), bare_lab.folders()
    assert document == json.loads(folder.result_file.read_text()) | {"folder": str(folder.path)}
    assert RunResult.read(folder.result_file).folder == folder.path
    assert re.search(r"^step 1/3  reward 0\.\d\d .* about \d+ s left$", done.err, re.M)
    assert "━" not in done.err

    failed = bare_lab.run("--json", "train.steps=3", **faults("exit"))
    assert (failed.code, json.loads(failed.out)["status"]) == (1, "crashed")
    for run, passed in ((folder.path, True), (json.loads(failed.out)["folder"], False)):
        gated = bare_lab.call("gate", folder.path, run, "--json", "--time=inf")
        verdict = json.loads(gated.out)
        assert (gated.code, verdict["passed"]) == (int(not passed), passed)
        assert verdict["verdict"] in gated.err
        assert {c["metric"]: c["verdict"] for c in verdict["checks"]}["time/step_s"] == "skipped"

    swept = bare_lab.run("--json", "-m", "train.steps=1", "seed=0,1")
    record = json.loads(swept.out)
    assert [trial["status"] for trial in record["trials"]] == ["ok", "ok"]
    assert Path(record["folder"], "sweep.json").is_file()
    assert len(re.findall(r"^The sweep has about .* left\.$", swept.err, re.M)) == 1
    assert json.loads(bare_lab.run("--json", "--cfg", "job", "seed=7").out)["seed"] == 7


def test_the_time_left_follows_the_pace_and_counts_the_last_evaluation():
    clock, found = RunClock(steps=12), []
    for event in [
        Event("phase", time=100),
        Event("eval", 0, time=130),
        Event("step", 1, {"time/step_s": 20}, time=150),
        Event("step", 2, {"time/step_s": 1}, time=160),
        Event("step", 12, time=260),
    ]:
        clock.follow(event)
        found.append(clock.seconds_left())
    assert found == [None, None, 11 * 20 + 30, 10 * 10 + 30, None]
    assert sweep_seconds_left([], [5], 3, 1) is None
    assert sweep_seconds_left([50, 150], [40, 500], 5, 2) == (500 - 40 - 100) / 2
    assert [in_words(seconds) for seconds in (0.2, 100, 3599, 7500)] == [
        f"about {time} left" for time in ("1 s", "2 min", "1 h 0 min", "2 h 5 min")
    ]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("pre", ["predict", "preview"]),
        ("run --json optimizer=ada", ["adafactor", "adamw", "adamw_8bit"]),
        (
            "run -m seed=0,1 train.check",
            ["checkpoint_every=", "checkpoint_minutes=", "checkpoint_on_stop="],
        ),
        ("run -cn fr", ["frontier"]),
        ("run -cn absent ", []),
        ("gate ", []),
        ("run task.too", ["task.tools="]),
    ],
)
def test_tab_completes_commands_groups_keys_and_sweeps(bare_lab, line, offered):
    done = bare_lab.call("-sc", "query=bash", COMP_LINE=f"grpo-frontier {line}")
    assert (done.code, done.err) == (0, "")
    assert [re.sub(r"^(optimizer=|train\.)", "", word) for word in done.out.split()] == offered


@pytest.mark.slow
def test_bash_completes_through_the_script_that_is_installed(tmp_path):
    script = """
        eval "$(grpo-frontier -sc install=bash)"
        function=$(complete -p grpo-frontier | awk '{print $(NF-1)}')
        COMP_LINE="grpo-frontier run head=s" COMP_CWORD=2
        COMP_POINT=${#COMP_LINE}
        $function
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, cwd=tmp_path
    )
    assert (done.stdout, done.stderr) == (b"head=sparse\n", b"")
