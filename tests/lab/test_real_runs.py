"""The command line over the real worker, on the tiny model."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from grpo_frontier.records import RunResult
from tests.lab.harness import ROOT, TINY, finished, printed_commands, wait_for
from tests.processes import is_gone

REWARDS = """
import os
import time

def length(completions, **columns):
    return [len(str(completion)) / 100 for completion in completions]

def raises(completions, **columns):
    raise KeyError("no such column")

def sleeps(completions, **columns):
    time.sleep(60)

def kills(completions, **columns):
    os.kill(os.getpid(), 9)
"""
# Long prompts in one micro-batch take far more memory than the same prompts one at a time.
LONG = (
    *("model=tiny", "task=synthetic", "task.max_prompt_tokens=1000", "train.steps=1"),
    *(
        "train.prompts=24",
        "train.group_size=2",
        "rollout.max_sequences=4",
        "train.save_model=false",
    ),
)
SMALL, BIG = "1100", "30000"


def results(lab):
    return [RunResult.read(folder.path) for folder in lab.folders()]


@pytest.fixture(scope="module")
def grid(make_lab):
    lab = make_lab(scripted=False, forked=True)
    return lab, lab.run("-m", "entropy=exact,topk", "entropy.k=64,256", *TINY)


def test_a_grid_is_one_mlflow_parent_with_a_named_run_for_each_distinct_setting(grid):
    lab, _ = grid
    parent, *runs = lab.mlflow_runs()
    names = ["entropy=exact", "#1 topk 64 · entropy=topk entropy.k=64"]
    names.append("#2 topk 256 · entropy=topk entropy.k=256")
    assert [run.info.run_name for run in runs] == names
    assert {run.data.tags["mlflow.parentRunId"] for run in runs} == {parent.info.run_id}
    assert {run.info.status for run in (parent, *runs)} == {"FINISHED"}
    exact, top_64, top_256 = (run.data.metrics["entropy/error_mean"] for run in runs)
    assert exact < top_256 < top_64


def test_mlflow_holds_each_runs_summary_curves_settings_and_files(grid):
    lab, _ = grid
    client = lab.mlflow()
    for run, folder in zip(lab.mlflow_runs()[1:], lab.folders(), strict=True):
        result = RunResult.read(folder.path)
        assert result.summary.items() <= run.data.metrics.items()
        for name in result.summary:  # one point each, so that MLflow draws bars
            assert len(client.get_metric_history(run.info.run_id, name)) == 1, name
        curve = client.get_metric_history(run.info.run_id, "entropy/mean")
        assert {p.step: p.value for p in curve} == {
            step: folder.curves()[step]["entropy/mean"] for step in (1, 2)
        }
        assert run.data.params["entropy.name"] == result.spec["entropy"]["name"]
        assert run.data.tags["effective.device"] == result.effective["device"]
        files = {item.path for item in client.list_artifacts(run.info.run_id)}
        assert {"spec.json", "result.json", "samples.jsonl"} <= files


def test_a_grid_ends_with_a_table_and_leaves_no_noise_or_litter(grid):
    lab, done = grid
    assert (done.code, done.err) == (0, "")
    assert done.out.splitlines()[-1].endswith("grpo-frontier ui")
    assert f"{results(lab)[0].summary['memory/peak_mib']:,.0f} MiB" in done.out.split("──")[-1]
    assert [path.name for path in lab.path.iterdir()] == ["outputs"]
    kept = {path.name for path in lab.outputs.iterdir()} - {".mlflow.lock"}
    assert kept == {"mlartifacts", "mlflow.db", "sweeps"}


def test_each_way_of_failing_gets_its_true_status_and_the_last_trial_still_runs(forked_lab):
    presets = {
        "fine": "seed: 1",
        "raises": "task: {rewards: ['rewards.py:raises']}",
        "not_a_number": "{train: {lr: 1.0e+30}, task: {rewards: ['rewards.py:length']}}",
        "killed": "task: {rewards: ['rewards.py:kills']}",
        "too_big": "budget: {host_gib: 0.1}",
        "too_slow": "{budget: {minutes: 0.005}, task: {rewards: ['rewards.py:sleeps']}}",
        "fine_again": "seed: 2",
    }
    (forked_lab.path / "rewards.py").write_text(REWARDS)
    (forked_lab.path / "mine" / "preset").mkdir(parents=True)
    for name, text in presets.items():
        (forked_lab.path / "mine" / "preset" / f"{name}.yaml").write_text(
            f"# @package _global_\n{text}"
        )
    done = forked_lab.run("-m", "-cd", "mine", f"preset={','.join(presets)}", *TINY)

    expected = ["ok", "crashed", "diverged", "crashed", "oom", "timeout", "ok"]
    assert (done.code, [result.status for result in results(forked_lab)]) == (0, expected)
    assert [run.data.tags["status"] for run in forked_lab.mlflow_runs()[1:]] == expected
    states = [trial.state.name for trial in forked_lab.study().trials]
    assert states == ["FAIL" if status == "crashed" else "COMPLETE" for status in expected]
    assert [trial.feasible for trial in forked_lab.sweep().trials] == [s == "ok" for s in expected]
    assert "no such column" in done.out
    assert "oom in load" in done.out


@pytest.mark.extended
def test_ctrl_c_leaves_no_process_and_the_run_resumes_in_the_same_mlflow_run(real_lab):
    child = real_lab.spawn(*TINY, "train.steps=100000", "train.checkpoint_every=1")
    wait_for(lambda: real_lab.steps_recorded() >= 3, "three steps")
    processes = psutil.Process(child.pid).children(recursive=True)
    os.killpg(child.pid, signal.SIGINT)
    done = finished(child)
    (folder,), (result,), (run,) = real_lab.folders(), results(real_lab), real_lab.mlflow_runs()
    assert (done.code, done.err, result.status) == (130, "", "interrupted")
    assert {is_gone(process.pid) for process in processes} == {True}
    assert (run.info.status, run.data.metrics["steps"]) == ("KILLED", len(folder.curves()))

    (offer,) = [line for line in done.out.splitlines() if line.startswith("Continue it:")]
    steps = result.steps + 2
    real_lab.forked = True
    assert real_lab.run(offer.split()[-1], f"train.steps={steps}").code == 0
    (resumed,) = real_lab.mlflow_runs()
    assert (resumed.info.run_id, resumed.info.status) == (run.info.run_id, "FINISHED")
    assert resumed.data.tags["resumed.train.steps"] == str(steps)
    assert "message" not in resumed.data.tags
    curve = real_lab.mlflow().get_metric_history(run.info.run_id, "reward/mean")
    assert {point.step for point in curve} == set(range(1, steps + 1))


@pytest.mark.extended
def test_the_gate_catches_a_real_memory_regression(make_lab):
    lab = make_lab(scripted=False, forked=True, mirrors=False, reports=False)
    lab.run("-m", *LONG, f"train.micro_batch_tokens={BIG},{SMALL}")
    big, small = (folder.path for folder in lab.folders())
    done = lab.call("gate", small, big, "--time=inf")
    assert done.code == 1
    assert "Memory grew in: update" in done.out
    assert f"train.micro_batch_tokens: {SMALL} → {BIG}" in done.out
    assert lab.call("gate", big, small, "--time=inf").code == 0


@pytest.mark.slow
def test_order_in_a_sweep_changes_no_metric(make_lab, real_lab):
    big_then_small = make_lab(scripted=False)
    big_then_small.run("-m", *LONG, f"train.micro_batch_tokens={BIG},{SMALL}")
    real_lab.run("-m", *LONG, f"train.micro_batch_tokens={SMALL},{BIG}")
    for one, other in zip(results(big_then_small), reversed(results(real_lab)), strict=True):
        peak = "memory/peak_mib"
        assert one.summary[peak] == pytest.approx(other.summary[peak], rel=0.03)
        assert one.summary["entropy/error_mean"] == other.summary["entropy/error_mean"]


@pytest.mark.slow
def test_a_resumed_run_has_the_curves_and_weights_of_an_unbroken_one(real_lab):
    (real_lab.path / "rewards.py").write_text(REWARDS)
    common = (*TINY, "algo.beta=0.1", "train.lr=0.01", "task.rewards=[rewards.py:length]")
    real_lab.run(*common, "train.steps=6")
    real_lab.run(*common, "train.steps=3", "train.checkpoint_every=3")
    whole, halves = real_lab.folders()
    assert real_lab.run(f"resume={halves.path}", "train.steps=6").code == 0
    for name in ("reward/mean", "kl", "grad_norm"):
        curves = [[step[name] for step in run.curves().values()] for run in (whole, halves)]
        assert curves[0] == curves[1]
        assert curves[0][-1] != 0
    weights = [(run.model_dir / "model.safetensors").read_bytes() for run in (whole, halves)]
    assert weights[0] == weights[1]


@pytest.mark.slow
def test_fit_refuses_a_budget_that_only_typical_batches_meet_and_its_command_trains(real_lab):
    rows = [f'{{"question": "{n} + 1?", "answer": "{n + 1}"}}' for n in range(500)]
    rows.append(f'{{"question": "{"long " * 700}", "answer": "1"}}')
    (real_lab.path / "rows.jsonl").write_text("\n".join(rows))
    task = ("task=file", "task.path=rows.jsonl", "task.max_prompt_tokens=4000", "task.eval_size=0")
    # Four longest prompts in one micro-batch take a fifth more than a typical batch.
    batch = ("train.prompts=4", "train.micro_batch_tokens=16000")
    common = (*TINY, *task, *batch, "algo.entropy_coef=0.01")
    assert real_lab.run(*common).code == 0
    typical_gib = results(real_lab)[0].summary["memory/peak_mib"] / 1024

    real_lab.run("-cn", "fit", *common, f"budget.host_gib={typical_gib * 1.1:.3f}")
    assert {} not in [trial.point for trial in real_lab.sweep().trials if trial.feasible]

    (command,) = printed_commands(real_lab.run("-cn", "fit", *common, "budget.host_gib=4").out)
    assert real_lab.run(*command).code == 0


def test_preview_passes_on_its_output_and_exit_code(real_lab, lab):
    (real_lab.path / "rows.jsonl").write_text(
        '{"question": "Six times seven?", "answer": "42"}\n' * 9
    )
    task = ("model=tiny", "task=file", "task.path=rows.jsonl", "task.eval_size=0")
    program = (sys.executable, "-c", "import sys, grpo_frontier.cli as c; sys.exit(c.main())")
    done = finished(real_lab.spawn("preview", *task, program=program))
    assert done.code == 0
    assert "Six times seven?" in done.out
    assert real_lab.call("preview", *task, "task.path=absent").code == 2
    codes = [lab.call("preview", SCRIPTED_PREVIEW=fault).code for fault in ("exit", "kill")]
    assert codes == [7, 128 + signal.SIGKILL]


@pytest.mark.slow
def test_a_shipped_sweep_runs_from_an_installed_wheel(real_lab, tmp_path):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path,
        ROOT,
    ]
    subprocess.run(install, check=True)
    program = (sys.executable, tmp_path / "bin" / "grpo-frontier", "run")
    helping = real_lab.spawn("--help", program=program, PYTHONPATH=str(tmp_path))
    assert str(tmp_path / "grpo_frontier" / "conf") in finished(helping).out
    sweep = ("-cn", "frontier", *TINY, "head=fused", "hydra.sweeper.n_trials=2")
    done = finished(real_lab.spawn(*sweep, program=program, PYTHONPATH=str(tmp_path)))
    assert (done.code, done.err) == (0, "")
    assert [trial.status for trial in real_lab.sweep().trials] == ["ok", "ok"]
