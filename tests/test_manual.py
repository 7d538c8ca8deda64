"""Each page's files are saved and its commands are run, as they stand there."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_frontier.lab.sweep.record import SweepRecord
from grpo_frontier.records import RunFolder
from tests.models import save_tiny
from tests.test_docs import PAGES, ROOT

pytestmark = pytest.mark.slow

TUTORIAL = ROOT / "docs/tutorial.md"
ACTIVATED = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def commands_of(page, folder):
    """Saves each block that starts with its file's name, and yields the others that can run."""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if name := re.match(r"# (\S+\.\w+)\n", block):
            (folder / name[1]).write_text(block)
        elif language == "bash" and not block.startswith("# This needs"):
            # It serves until it is stopped, and has tests of its own.
            yield block.replace("grpo-frontier ui\n", "grpo-frontier ui --help\n")


def follow(page, folder):
    """Returns what each block printed."""
    (folder / "run.py").symlink_to(ROOT / "run.py")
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
    folder = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    save_tiny(folder, max_position_embeddings=8192)
    (folder / "chat_template.jinja").write_text(CHATML)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != TUTORIAL and re.search("```bash\n(?!# This needs)", p.read_text())],
    ids=lambda page: page.name,
)
def test_every_command_of_a_page_succeeds(page, with_a_tiny_model):
    assert follow(page, with_a_tiny_model)


def test_the_page_on_python_runs_as_one_script(with_a_tiny_model):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.M | re.S
    )
    script = "".join(blocks).replace("500", "3") + "assert result.status == 'ok'"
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
