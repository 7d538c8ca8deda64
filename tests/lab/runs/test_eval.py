"""The commands `eval` and `samples`, over the real worker and over stored runs."""

import json
import shutil

import pytest
from rich.cells import cell_len

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.runs import evaluate
from grpo_frontier.records import RunFolder, append_lines
from grpo_frontier.spec import RunSpec
from tests.lab.harness import ROOT, TINY

REWARD = "def sums(completion_ids, **_):\n    return [sum(i) / 997 for i in completion_ids]\n"


@pytest.fixture(scope="module")
def scored(make_lab):
    """A run on its own rows, seed and sampling, and what `eval` makes of it."""
    lab = make_lab(scripted=False, forked=True)
    (lab.path / "mine.py").write_text(REWARD)
    (lab.path / "rows.csv").write_text("prompt\n" + "".join(f"é{n}?\n" for n in range(12)))
    own = ("task=file", "task.path=rows.csv", "task.rewards=[mine.py:sums]", "seed=5", "lora=r16")
    sampling = ("rollout.temperature=0.8", "rollout.max_new_tokens=3", "eval.samples=2")
    trained = lab.run(*TINY, *own, *sampling, "eval.every=1", "train.lr=0.01", "probe.every=0")
    (run,) = lab.folders()
    return lab, run, trained, lab.call("eval", run.path, "--json", "train.lr=1", "optimizer=sgd")


def test_eval_repeats_a_runs_last_reward_and_prints_only_json(scored):
    _, run, _, done = scored
    document, recorded = json.loads(done.out), run.outcome().summary
    assert (done.code, document["status"], document["steps"]) == (0, "ok", 0)
    assert document["summary"]["eval/reward"] == recorded["reward/eval_after"]
    assert recorded["reward/eval_after"] != recorded["reward/eval_before"]
    assert "memory/optimizer_peak_mib" not in document["summary"]
    assert done.err.splitlines()[0].endswith("reward functions and any tools: mine.py:sums.")
    notes = [line.split()[1] for line in done.err.splitlines() if "has no effect" in line]
    assert notes == ["train.lr=1", "optimizer=sgd"]


def test_the_held_out_curve_is_in_the_terminal_and_in_mlflow(scored):
    lab, run, trained, _ = scored
    curve = {step: metrics["eval/reward"] for step, metrics in run.evaluations().items()}
    assert list(curve) == [0, 1, 2]
    assert all(f"step {n}/2  held-out reward {x:.3f}" in trained.out for n, x in curve.items())
    first, second = lab.mlflow_runs()
    history = lab.mlflow().get_metric_history(first.info.run_id, "eval/reward_by_step")
    assert {point.step: point.value for point in history} == curve
    assert first.data.metrics["eval/reward"] == second.data.metrics["eval/reward"] == curve[2]


def test_other_commands_do_not_take_an_evaluation_for_training(scored):
    from grpo_frontier.lab.report import sources

    lab, run, _, done = scored
    folder = lab.path / json.loads(done.out)["folder"]
    gated = lab.call("gate", run.path, folder)
    assert (gated.code, gated.out.count("only one of the two trained")) == (0, 3)
    refused = lab.run(f"resume={folder}")
    assert (refused.code, "holds an evaluation" in refused.err) == (2, True)
    found = sources.read([lab.outputs])
    assert ([r.path for r in found.runs], found.evaluations) == ([run.path], [folder])


def test_a_run_brings_its_settings_under_each_of_its_names_and_overrides_win(scored, monkeypatch):
    lab, run, _, _ = scored
    monkeypatch.chdir(lab.path)
    composer = Composer.open()

    def spec(*words):
        return composer.spec(evaluate._completed(composer, evaluate._overrides(composer, words)))

    usual = spec(str(run.path))
    assert spec(f"model.name={run.path}") == spec(f"model.name={run.model_dir}/") == usual
    assert (usual.seed, usual.task.path) == (5, "rows.csv")
    assert usual.train.lr == 2e-4  # an adapter's default, and not the run's 0.01
    other = spec(str(run.path), "task=arithmetic", "seed=0", "lora=none")
    assert (other.task, other.seed, other.lora.rank) == (RunSpec().task, 0, 0)
    assert other.rollout == usual.rollout
    assert spec("model=tiny", "task=file", "task.eval_path=rows.csv").task.path == "rows.csv"


@pytest.fixture
def released(bare_lab):
    source = ROOT / "tests/stored/format-1-run/outputs/runs/full"
    ignored = shutil.ignore_patterns("model", "checkpoints")
    return RunFolder(shutil.copytree(source, bare_lab.path / "old", ignore=ignored))


def test_another_task_does_not_inherit_the_answer_length_of_the_runs_own(released):
    composer = Composer.open()
    released.write_spec(composer.spec(["task=digits", "rollout.top_k=5"]))
    released.model_dir.mkdir()
    spec = composer.spec(
        evaluate._completed(composer, [f"model.name={released.path}", "task=file"])
    )
    assert (spec.rollout.max_new_tokens, spec.rollout.top_k) == (512, 5)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("eval old", "has no saved model"),
        ("eval old/best_model", "eval.keep_best=true"),
        ("eval old model=tiny", "scores one model"),
        ("eval seed=0,1", "-m eval.only=true"),
        ("eval task=synthetic", "task.eval_size is 0"),
        ("eval task.eval_path=x.csv", "would ignore task.eval_path"),
        ("samples nowhere", "not a run folder"),
        ("samples old --step 9", "no training samples at step 9"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(words, cause, bare_lab, released):
    done = bare_lab.call(*words.split())
    assert (done.code, cause in done.err) == (2, True), done.err
    assert bare_lab.folders() == []


def test_samples_reads_a_released_run(bare_lab, released):
    rows = [json.loads(line) for line in released.samples_file.read_text().splitlines()]
    done = bare_lab.call("samples", "old", "--split", "train", "--step", "1", "-n", "0")
    rewards = [row["reward"] for row in rows if (row["split"], row["step"]) == ("train", 1)]
    shown = [line.split()[3].strip(",") for line in done.out.splitlines() if line[:7] == "step 1:"]
    assert shown == [f"{reward:.3g}" for reward in rewards] != []


@pytest.mark.parametrize("width", [24, 100])
def test_samples_pairs_prompts_and_keeps_text_as_text(width, bare_lab, released, monkeypatch):
    def row(step, prompt, completion, reward):
        cells = {"step": step, "split": "held_out", "prompt": prompt, "completion": completion}
        return cells | {"reward": reward, "truncated": False}

    released.samples_file.unlink()
    chat = [{"role": "user", "content": "二加二?"}]
    rows = [row(0, chat, "[red]\x1b[2J", 0), row(0, "b?", "x" * 5000, None)]
    rows += [row(2, "b?", "late\u2028\ud800", 0), row(2, chat, "四", 1)]
    append_lines(released.samples_file, rows)
    text = released.samples_file.read_text()
    assert ([json.loads(line) for line in text.splitlines()], "四" in text) == (rows, True)
    with released.samples_file.open("ab") as file:
        file.write('{"step": 3, "prompt": "四'.encode()[:-1])  # a kill in the middle of a letter

    monkeypatch.setattr(terminal.console, "_width", width)
    out = bare_lab.call("samples", "old").out
    assert max(map(cell_len, out.split("\n"))) <= width
    _, first, second, _ = out.split("─" * width)
    assert all(part in first for part in ("二加二?", "[red]\\x1b[2J", "四"))
    assert ("late" in second, "no reward" in second, second.count("x") < 700) == (True,) * 3
    assert any("step 0" in line and "step 2" in line for line in out.split("\n")) == (width > 60)
    assert "二" not in bare_lab.call("samples", "old", "--failed").out
    assert "b?" not in bare_lab.call("samples", "old", "--search", "RED").out
    assert bare_lab.call("samples", "old", "--full").out.count("x") > 5000
