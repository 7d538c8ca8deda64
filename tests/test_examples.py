"""The example notebook and the manual's scripts, run as a user would run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from grpo_frontier.records import RunResult
from tests.lab.harness import SCRIPTED
from tests.models import save_tiny
from tests.test_docs import ROOT, blocks


@pytest.fixture(autouse=True)
def _offline_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("HF_DATASETS_CACHE", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def save_chat_model(folder):
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    Path(save_tiny(folder), "chat_template.jinja").write_text(template)


STOPS = """
os.environ["SCRIPTED_HANG_AT"], os.environ["SCRIPTED_HANG_STEP"] = "1", "2"
os.environ["SCRIPTED_STARTS"] = "starts.jsonl"
stopped = grpo_frontier.run(
    {"train.steps": 3, "eval.every": 1},
    model="tiny",
    on_step=lambda step, metrics: "stop" if metrics.get("held_out_step") == 1 else True,
)
assert (stopped.status, stopped.steps) == ("ok", 2)
"""


@pytest.mark.parametrize(
    "install",
    [
        pytest.param("checkout", marks=pytest.mark.extended),
        pytest.param("wheel", marks=pytest.mark.slow),
    ],
)
def test_the_notebook_runs_in_a_kernel(install, tmp_path, monkeypatch):
    """From the checkout, the scripted worker sweeps and predicts, and no model is loaded again."""
    site = ROOT / "src"
    if install == "wheel":
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps"]
        subprocess.run([*pip, "--target", site := tmp_path / "site", ROOT], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "examples/own_rows_and_reward.ipynb", as_version=4)
    save_chat_model(tmp_path / "mine")
    notebook.cells[1].source = 'MODEL, LARGER_MODEL, STEPS = "mine", "tiny", 2'
    scripted = f"import os; os.environ['PYTHONPATH'] = {f'{SCRIPTED}:{site}'!r}\n"
    if install == "checkout":
        sweeps = next(cell for cell in notebook.cells if "frontier.sweep(" in cell.source)
        sweeps.source = sweeps.source.replace('"reward/eval_before", ', "")  # it scores only once
        sweeps.source = scripted + sweeps.source
        sizes = '{"train.micro_batch_tokens": 64, "task.max_prompt_tokens": 64}'  # it finds neither
        notebook.cells[-1].source = notebook.cells[-1].source.replace(
            "(larger", f"(larger | {sizes}"
        )
        notebook.cells = [cell for cell in notebook.cells if "pipeline(" not in cell.source]
    card = "RTX 4090" if install == "wheel" else None
    checks = f"""
import sys
assert grpo_frontier.__file__.startswith({str(site)!r}) and "hydra" not in sys.modules
assert (result.status, lengths) == ("ok", result.curves["completion/length_mean"])
assert list(table.index) == ["model.quantize=none", "model.quantize=nf4"]
assert [trial["status"] for trial in sweep["trials"]] == ["ok", "ok"]
assert (prediction["fits"], prediction["gpu"]) == (True, {card!r})
"""
    notebook.cells.append(nbformat.v4.new_code_cell(checks + scripted + STOPS))
    NotebookClient(notebook, timeout=600).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert sum('<progress value="2" max="2">' in html for html in shown) == 3
    assert sum("reward/eval_after" in html and "<svg" in html for html in shown) == 1


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["trl", "grpo_frontier"])
def test_the_gsm8k_script_trains_with_either_ending(trainer, tmp_path):
    pieces = blocks(ROOT / "docs/other-trainers.md", "python")
    script = "".join(x for x in pieces if "def to_row" in x or ("250" in x and trainer in x))
    script = script.replace("250", "1").replace("256", "4")
    script = script.replace("GRPOConfig(", "GRPOConfig(use_cpu=True, bf16=False,")
    script += "assert correct([[{'content': '<answer>2000</answer>'}]], dataset[:1]['answer'])[0]"

    # Local folders stand in for the hub's model and data set.
    save_chat_model(tmp_path / "Qwen/Qwen2.5-0.5B-Instruct")
    (data := tmp_path / "openai/gsm8k").mkdir(parents=True)
    card = "---\nconfigs:\n- config_name: main\n  data_files: train.jsonl\n---\n"
    (data / "README.md").write_text(card)
    rows = (
        {"question": f"Double {n}.", "answer": f"So\n#### {2 * n:,}"} for n in range(1000, 1200)
    )
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "train.py").write_text(script)
    subprocess.run([sys.executable, "train.py"], check=True)

    if trainer == "trl":
        assert list(tmp_path.glob("*/checkpoint-1/adapter_model.safetensors"))
        return
    result = RunResult.read(next(tmp_path.glob("outputs/runs/*")))
    assert (result.status, result.spec["task"]["main_reward"]) == ("ok", "correct")
    assert {"reward/by_function/correct", "eval/by_function/tagged"} <= result.curves.keys()
    assert (result.folder / "model/adapter/adapter_model.safetensors").is_file()
