"""Each page's files are saved and its commands are run, unless they need a GPU or a server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_frontier.lab.sweep.record import SweepRecord
from grpo_frontier.records import RunFolder
from tests.models import save_tiny
from tests.test_docs import PAGES, ROOT, blocks

pytestmark = pytest.mark.slow

TUTORIAL = ROOT / "docs/tutorial.md"
ACTIVATED = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANNOT_RUN = r"# This needs .*(GPU|servers)"
# These would change the environment that the tests run in, or are what .ci/run itself runs.
LEFT_OUT = r"pip install|python -m venv|make (setup|lint|test)"
# A command that would serve for ever, or take more than minutes, gets these arguments as well.
SHORTER = {
    "grpo-frontier ui": "--help",
    "make run": f"-f {ROOT}/Makefile -o setup BIN={Path(sys.executable).parent}",
    "--gpu 8GB,16GB,24GB,80GB": "model=qwen3_0_6b,qwen3_4b --gpu 80GB",
    "hydra.sweeper.resolution=0.05": "train.steps=2 task.eval_size=8 hydra.sweeper.max_seeds=3",
    "-cn accuracy": "train.steps=2 eval.every=1 task.eval_size=8 'hydra.sweeper.only=[QLoRA]' "
    "'hydra.sweeper.seeds=[0,1,2]' hydra.sweeper.max_seeds=3 hydra.sweeper.control=false "
    "hydra.sweeper.tune_runs=2 hydra.sweeper.tune_seeds=1",
    "step.py": "--seeds 0 --steps 2",
    "step.py gsm8k": "--gsm8k train.jsonl",
    "--unsloth": "--only ours",
    "head.py": "--tokens 128 --hidden 32 --vocab 2000 --rounds 1",
    "intervals.py": "--sweeps 100",
    "length update": "--tokens 256 1024",
    "length cache": "--tokens 32 --rounds 1",
    "benchmarks.layers": f"--model {STAND_IN}",
    "benchmarks.predict cpu": "--count 1 --plot predicted.png",
}


def shortened(block):
    lines = [re.sub(r"(^| +)# .*", "", line) for line in block.replace("\\\n", "").splitlines()]
    return "\n".join(
        " ".join([line, *(more for text, more in SHORTER.items() if text in line)])
        for line in lines
        if not re.search(LEFT_OUT, line)
    ).strip()


def can_run(block):
    return bool(shortened(block)) and not re.match(CANNOT_RUN, block)


def commands_of(page, folder):
    """Saves each block that starts with its file's name, and yields the others that can run."""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if name := re.match(r"# (\S+\.\w+)\n", block):
            (folder / name[1]).write_text(block)
        elif language == "bash" and can_run(block):
            yield shortened(block)


def follow(page, folder):
    """Returns what each block printed."""
    for name in ("run.py", "benchmarks"):
        (folder / name).symlink_to(ROOT / name)
    printed = []
    for block in commands_of(page, folder):
        done = subprocess.run(
            ["bash", "-ec", block],
            cwd=folder,
            env=os.environ | ACTIVATED,
            capture_output=True,
            text=True,
        )
        print(block, done.stdout, done.stderr, sep="\n")
        assert done.returncode == 0
        printed.append(done.stderr + done.stdout)
    return printed


@pytest.fixture
def with_a_tiny_model(tmp_path, monkeypatch):
    """A folder with the default model's name stands in for it."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = tmp_path / STAND_IN
    save_tiny(folder, max_position_embeddings=8192)
    (folder / "chat_template.jinja").write_text(CHATML)
    sums = ({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(16))
    (tmp_path / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in sums))
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != TUTORIAL and any(map(can_run, blocks(p, "bash")))],
    ids=lambda page: page.name,
)
def test_every_command_of_a_page_succeeds(page, with_a_tiny_model):
    assert follow(page, with_a_tiny_model)


def test_the_page_on_python_runs_as_one_script(with_a_tiny_model):
    script = "".join(blocks(ROOT / "docs/python.md", "python")).replace("500", "3")
    script += "assert result.status == 'ok'"
    subprocess.run([sys.executable, "-c", script], cwd=with_a_tiny_model, check=True)


@pytest.mark.real_model
def test_the_tutorial_ends_in_a_model_that_routes_a_new_message(tmp_path):
    _, preview, prediction, *_, answer = printed = follow(TUTORIAL, tmp_path)
    assert "324 (260 to train on, 64 held out" in preview
    assert "predicted not to fit" in prediction
    assert "offload=disk" in prediction
    assert "has no effect" not in "".join(printed)
    (sweep,) = tmp_path.glob("outputs/sweeps/*/report.html")
    assert [trial.status for trial in SweepRecord.read(sweep.parent).trials] == ["ok"] * 4
    (run,) = tmp_path.glob("outputs/runs/*")
    summary = RunFolder(run).result().summary
    assert summary["reward/eval_after"] > summary["reward/eval_before"] + 0.5
    assert answer.splitlines()[-1].strip().lower() == "repair"
