"""A sweep is run again when a module that the user's code imports is edited, or the hub moves."""

import json
import threading
from dataclasses import asdict, replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, hf_api

from grpo_frontier.lab.config import hub
from grpo_frontier.lab.config.imports import imported_files
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.records import RunResult
from grpo_frontier.spec import ModelSpec, RunSpec

SWEEP = ("-m", "train.steps=1", "seed=0")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLD, NEW = "a" * 40, "b" * 40


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("r.py", {"r.py": "import os, numpy, a", "a.py": "from b import f", "b.py": "import a"}),
        ("in/r.py", {"in/r.py": "def f():\n import a, b", "in/a.py": "", "b.py": "syntax error"}),
        ("r.py", {"r.py": "from p import m", "p/__init__.py": "", "p/m.py": ""}),
        ("p.q.r", {"p/q/r.py": "from .. import a\nfrom .b import *", "p/a.py": "", "p/q/b.py": ""}),
        ("p", {"p/__init__.py": "from .a import f", "p/a.py": "import p.b as b", "p/b.py": ""}),
        ("r.py", {"r.py": "import importlib\nimportlib.import_module('a')", "a.py": ""}),
        ("r.py", {"r.py": "import far", "lib/far/__init__.py": "import near", "lib/near.py": ""}),
    ],
)
def test_imports_are_followed_through_the_users_modules_only(tmp_path, monkeypatch, source, files):
    write(tmp_path, files | {"unused.py": "", "p/unused.py": ""})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    assert {tmp_path / name for name in imported_files([source])} == {tmp_path / f for f in files}


@pytest.mark.parametrize(
    "words",
    [
        ["task.rewards=[code/my.py:f]"],
        ["task.tools=[code/my.py:f]"],
        ["task=environment", "task.environment=code/my.py:Game"],
    ],
)
def test_an_edited_module_is_named_and_its_runs_are_made_again(bare_lab, words):
    write(bare_lab.path, {"code/my.py": "import a", "code/a.py": "import b", "code/b.py": "x = 1"})
    bare_lab.run(*SWEEP, *words)
    write(bare_lab.path, {"code/b.py": "x = 2", "code/unused.py": ""})
    assert "code/b.py was edited" in bare_lab.run(*SWEEP, *words).out
    write(bare_lab.path, {"code/b.py": "x = 1", "code/unused.py": "y = 1"})
    assert "1 already done" in bare_lab.run(*SWEEP, *words).out
    assert len(bare_lab.starts()) == 2


def test_only_the_runs_that_import_an_edited_module_are_made_again(bare_lab):
    write(bare_lab.path, {"one.py": "import a", "two.py": "import b", "a.py": "", "b.py": ""})
    for text in ("x = 1", "x = 2"):
        write(bare_lab.path, {"a.py": text})
        bare_lab.run(*SWEEP, "task.rewards=[one.py:f],[two.py:f]")
    assert ["one.py" in start["folder"] for start in bare_lab.starts()] == [True, False, True]


def test_an_edited_folder_of_data_or_base_of_an_adapter_is_noticed(bare_lab):
    adapter = json.dumps({"base_model_name_or_path": "base"})
    files = {"rows/a.jsonl": "1", "base/config.json": "{}", "lora/adapter_config.json": adapter}
    sweep = (*SWEEP, "task=file", "task.dataset=rows", "model.name=lora")
    write(bare_lab.path, files)
    bare_lab.run(*sweep)
    for file in ("rows/a.jsonl", "base/config.json"):
        write(bare_lab.path, {file: "{ }"})
        assert f"{file[:4]} was edited" in bare_lab.run(*sweep).out
    assert len(bare_lab.starts()) == 3


class Hub(BaseHTTPRequestHandler):
    """Answers the request for a repository's commit, as the hub's API does."""

    def do_GET(self):
        name = self.path.removeprefix("/api/")
        self.server.asked.append(name)
        commit = self.server.commits.get(name)
        self.send_response(200 if commit else 503)
        self.end_headers()
        self.wfile.write(json.dumps({"id": name, "sha": commit}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(bare_lab, monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.asked = {f"models/{MODEL}": OLD, "datasets/openai/gsm8k": OLD}, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(hf_api.api, "endpoint", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_TOKEN", "hf_none")
        bare_lab.variables["HF_HUB_OFFLINE"] = "0"
        yield server
        server.shutdown()


@pytest.mark.parametrize("repo", [f"models/{MODEL}", "datasets/openai/gsm8k"])
def test_a_move_on_the_hub_is_named_and_the_runs_are_made_again(bare_lab, server, repo):
    sweep = (*SWEEP, "task=gsm8k", "seed=0,1")
    bare_lab.run(*sweep)
    assert sorted(server.asked) == sorted(server.commits)  # once each
    assert "2 already done" in bare_lab.run(*sweep).out
    server.commits[repo] = NEW
    said = f"{repo.partition('/')[2]} moved from commit aaaaaaaa to bbbbbbbb"
    assert said in " ".join(bare_lab.run(*sweep).out.split())
    assert len(bare_lab.starts()) == 4
    latest = RunResult.read(bare_lab.path / bare_lab.starts()[-1]["folder"])
    assert latest.effective["model.commit"] == server.commits[f"models/{MODEL}"]


def test_without_the_hub_its_cache_decides_or_else_the_latest_sweep(bare_lab, server, tmp_path):
    bare_lab.run(*SWEEP)
    server.commits.clear()
    assert "1 already done" in bare_lab.run(*SWEEP).out
    write(tmp_path, {f"models--{MODEL.replace('/', '--')}/refs/main": NEW})
    assert "to bbbbbbbb" in bare_lab.run(*SWEEP, HF_HUB_OFFLINE="1").out
    assert len(bare_lab.starts()) == 2


def test_an_adapters_base_is_followed_and_built_in_models_are_not(tmp_path):
    write(tmp_path, {"adapter_config.json": json.dumps({"base_model_name_or_path": MODEL})})
    assert hub.pins(ModelSpec(str(tmp_path)), {f"model {MODEL}": OLD}) == {"model.commit": OLD}
    for model in (ModelSpec("tiny"), ModelSpec("Qwen/Qwen3-8B", init="random")):
        assert hub.repos_of(RunSpec(model=model)) == []


@pytest.mark.parametrize("then", ["repeated", "widened"])
@pytest.mark.parametrize("change", ["module", "commit"])
def test_a_sweep_that_recorded_neither_stands_until_a_change_is_seen(
    bare_lab, server, change, then
):
    write(bare_lab.path, {"my.py": "import a", "a.py": ""})
    sweep = ("-m", "train.steps=1", "task.rewards=[my.py:f]", "head=fused,full")
    wider = sweep if then == "repeated" else (*sweep, "head=fused,full,chunked")
    bare_lab.run(*sweep)
    record, folders = bare_lab.sweep(), bare_lab.folders()
    for folder in folders:
        label = RunLabel.read(folder)
        replace(label, inputs=dict(list(label.inputs.items())[:1])).write(folder)
    old = asdict(replace(record, name=record.question, data=RunLabel.read(folders[0]).inputs))
    del old["question"], old["commits"]
    path = folders[0].path.parent.rename(bare_lab.outputs / "sweeps" / record.question)
    (path / "sweep.json").write_text(json.dumps(old))
    (path / "study.db").unlink()

    bare_lab.run(*wider)
    runs = len(bare_lab.sweep().trials)
    assert (len(bare_lab.starts()), bare_lab.sweep().name == path.name) == (runs, wider == sweep)
    if change == "module":
        write(bare_lab.path, {"a.py": "x = 1"})
    else:
        server.commits[f"models/{MODEL}"] = NEW
    bare_lab.run(*wider)
    assert len(bare_lab.starts()) == 2 * runs
