"""Rows, functions and models from Python: how they are stored, and what is refused."""

import datetime
import functools
import importlib
import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pydantic
import pytest
import torch
from peft import LoraConfig, get_peft_model

import grpo_frontier
from grpo_frontier import rewards
from grpo_frontier.api.request import request
from grpo_frontier.cli.for_python import answer, as_words
from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.inputs import fingerprints, identity
from grpo_frontier.lab.results.labels import RunLabel
from grpo_frontier.records import RunFolder, RunResult
from grpo_frontier.worker.model.shapes import byte_tokenizer
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.types import Completion
from tests.lab.harness import TINY, faults
from tests.models import make_trainer, plain_logps, plain_model, save_tiny
from tests.runs import curve

ROWS = [{"prompt": [{"role": "user", "content": f"Say {n}."}], "level": n} for n in range(12)]

# Run as a program, so that all of it is in __main__, as a notebook's cells are.
CELLS = '''
import asyncio, dataclasses, enum, functools, json, re, sys
from os import environ
from pathlib import Path
from random import choice, random
import helpers
from grpo_frontier.api.request import request

SCALE, calls = float(sys.argv[2]), []

@functools.lru_cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

def uses_globals(completions, level, **kwargs):
    calls.append(1)
    return [SCALE * fib(level[0] + 5) * (c[0]["content"] in {"a", "b", "c"}) for c in completions]

async def waits(completions, **kwargs):
    await asyncio.sleep(0)
    return [len(calls) + len(environ["SOME_TOKEN"])] * len(completions)

def scaled(by):
    return lambda completions, **kwargs: [by] * len(completions)

class Kind(enum.Enum):
    SEVEN = 7

@dataclasses.dataclass
class Judge:
    kind: Kind
    def __call__(self, completions, more=0):
        return [self.kind.value + more for _ in completions]

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b

class Word:
    def __init__(self, text):
        self.text = text

WORDS, ANSWER_KEY, EOS_TOKEN = {Word(x) for x in "abc"}, "ground_truth", "<|endoftext|>"

def draws(completions):
    return [len(WORDS) + choice([random()]) if ANSWER_KEY != EOS_TOKEN else 0]

judge = Judge(Kind.SEVEN)
functions = [uses_globals, waits, scaled(2), scaled(3), judge, functools.partial(judge, more=1)]
given = {"rewards": [*functions, helpers.nine, draws, "r1_format"], "tools": add}
print(json.dumps(request({}, given, Path(sys.argv[1]))[1]))
'''


@pytest.fixture
def stored(tmp_path):
    def stored(settings=(), **given):
        words, found = request(settings, given, Path(tempfile.mkdtemp(dir=tmp_path)))
        return [*words, *as_words(found, sweeps=False)]

    return stored


def spec_of(words):
    return Composer.open().spec(words)


def test_functions_of_every_kind_work_elsewhere_and_are_known_by_their_content(
    tmp_path, stored, monkeypatch
):
    def in_a_new_kernel(name, scale, above=""):
        (helpers := tmp_path / "helpers.py").write_text("N = 9\ndef nine(completions): return [N]")
        command = [sys.executable, "-c", above + CELLS, str(tmp_path / name), scale]
        variables = os.environ | {"PYTHONHASHSEED": str(len(name))}
        variables["PYTHONPATH"] = str(Path(grpo_frontier.__file__).parents[1])
        settings = json.loads(subprocess.check_output(command, cwd=tmp_path, env=variables))
        helpers.unlink()
        more = ["model=tiny", "task.eval_size=0", "task.chat_template=chatml_tools"]
        return spec_of([*as_words(settings, False), *stored(more, dataset=ROWS[:1])])

    monkeypatch.setenv("SOME_TOKEN", "first-secret-value")
    spec = in_a_new_kernel("a", "0.5")
    assert identity(in_a_new_kernel("bb", "0.5", above="\n\n")) == identity(spec)
    assert identity(in_a_new_kernel("c", "0.25")) != identity(spec)

    monkeypatch.setenv("SOME_TOKEN", "abc")
    task = load_task(spec, byte_tokenizer())
    random.seed(5)
    parts = task.score(task.prompts(0, 1), [Completion([1], [0.0], "b", False)]).parts
    expected = {"uses_globals": 2.5, "waits": 4, "reward_3": 2, "reward_4": 3, "Judge": 7}
    expected |= {"Judge_6": 8, "nine": 9, "draws": 3 + random.Random(5).random(), "r1_format": 0}
    assert parts == {name: [value] for name, value in expected.items()}
    assert task.facts["task.tool_names"] == "add"


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Writes and imports a module, which a new process would find too."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def helper(code):
        (tmp_path / "own_helper.py").write_text(code)
        sys.modules.pop("own_helper", None)
        importlib.invalidate_caches()
        return importlib.import_module("own_helper")

    yield helper
    del sys.modules["own_helper"]


def using(value):
    return lambda completions: [value for _ in completions]


def test_an_edit_to_a_helper_is_noticed_however_it_is_imported(helper, stored):
    def inside(completions):
        from own_helper import score

        return score()

    def known_by(number):
        module = helper(f"def score(): return {number}")
        specs = [spec_of(stored(rewards=f)) for f in (using(module), module.score, inside)]
        return [(identity(spec), fingerprints(spec)) for spec in specs]

    first = known_by(1)
    assert known_by(1) == first
    assert all(edited != was for edited, was in zip(known_by(2), first, strict=True))


def test_a_key_that_a_stored_module_only_holds_is_refused(helper, stored):
    with pytest.raises(BadInput, match="uses value: the value of OPENAI_API_KEY would be"):
        stored(rewards=using(helper("OPENAI_API_KEY = 'sk-made-up-0123'")))


def test_tensors_and_the_members_of_a_set_count_by_their_content(stored):
    class Alike:
        def __init__(self, number):
            self.number = number

        def __repr__(self):
            return "alike"

    def layer(number):
        return torch.nn.Embedding.from_pretrained(torch.full((2, 2), number, dtype=torch.bfloat16))

    for make in (layer, lambda number: {Alike(number), Alike(0)}):
        values = make(1), make(1), make(2)
        one, same, other = (identity(spec_of(stored(rewards=using(x)))) for x in values)
        assert one == same != other


def test_a_pydantic_class_counts_by_its_definition(stored):
    def define(least):
        class Step(pydantic.BaseModel):
            size: int = pydantic.Field(ge=least)
            then: "Step | None" = None

        class Answer(pydantic.BaseModel):
            steps: list[Step]

            @pydantic.field_validator("steps")
            @classmethod
            def first_two(cls, steps):
                return steps[:2]

        return Answer

    classes = define(1), define(1), define(2)
    one, same, other = (identity(spec_of(stored(rewards=using(x)))) for x in classes)
    assert one == same != other


def test_a_cache_keeps_its_parameters(stored):
    cached = functools.lru_cache(maxsize=1, typed=True)(using(1))
    file, name = spec_of(stored(rewards=cached)).task.rewards[0].split(":")
    loaded = pickle.loads(Path(file).with_suffix(".pickle").read_bytes())[name]
    assert (loaded("a"), loaded.cache_parameters()) == ([1], {"maxsize": 1, "typed": True})


def test_rows_are_the_same_from_a_list_a_dataset_and_a_dataframe(stored):
    rows = [row | {"weight": None if row["level"] else 0.5, "tags": ["é"]} for row in ROWS]
    dataset = datasets.Dataset.from_list([*rows, rows[0]]).select(range(12))
    frame = dataset.to_pandas()
    assert (np.isnan(frame.weight[1]), type(frame.prompt[0])) == (True, np.ndarray)
    kinds = [rows, dataset, frame, frame.convert_dtypes(), frame.set_index("level")[[]]]
    specs = [spec_of(stored(dataset=kind)) for kind in (*kinds[:-1], dataset.shuffle(0))]
    assert [identity(spec) == identity(specs[0]) for spec in specs] == [True] * 4 + [False]
    assert list(map(json.loads, Path(specs[0].task.path).read_text().splitlines())) == rows
    assert Path(spec_of(stored(dataset=kinds[-1])).task.path).read_text().startswith('{"level": 0}')


def test_names_and_paths_are_settings_and_nothing_is_stored(stored):
    words = stored(model="tiny", dataset="org/name", eval_dataset=Path("t.csv"))
    assert words == ["task=file", "task.dataset=org/name", "task.eval_path=t.csv", "model=tiny"]
    words = stored(["task=gsm8k"], model="a/b", dataset="c/d.csv", rewards=rewards.length_penalty)
    assert words[1:] == ["task.rewards=[length_penalty]", "task.path=c/d.csv", "model.name=a/b"]


@pytest.mark.parametrize(
    ("model", "name"), [("gpt2", "gpt2"), ("qwen3_0_6b", "Qwen/Qwen3-0.6B"), ("tinny", None)]
)
def test_a_model_without_a_slash_is_an_option_a_slip_or_a_hub_id(
    model, name, bare_lab, inside, capsys
):
    inside(bare_lab)
    answer("run", *request({"train.steps": 1}, {"model": model}, bare_lab.path))
    document = json.loads(capsys.readouterr().out)
    assert document["spec"]["model"]["name"] == name if name else "tiny?" in document["message"]


LOCK, TOKEN = threading.Lock(), "hf_" + "a" * 34


@pytest.mark.parametrize(
    ("settings", "given", "cause"),
    [
        ({}, {"rewards": ["number", using(LOCK)]}, "rewards[1] (reward_2) cannot be stored, as it"),
        ({}, {"tools": lambda: [LOCK for _ in "a"]}, "uses LOCK: cannot pickle '_thread.lock'"),
        ({}, {"rewards": using(b"0123-secret-4567")}, "the value of JUDGE_KEY would be written"),
        ({}, {"rewards": using("postgres://me:pw@db/a")}, "uses value: a token or a password"),
        ({}, {"rewards": using({TOKEN})}, "uses value: a token or a password"),
        ({}, {"rewards": functools.partial(print, api_key="sk-0123456")}, "the value of api_key"),
        (
            {},
            {"rewards": lambda: "sk-proj-0123456789abcdef0123456789abcdef"},
            "a token or a password",
        ),
        ({"train.lr": 1, "train": {"lr": 2}}, {}, "give train.lr twice"),
        ("model=tiny", {}, "a list of overrides"),
        ([3], {}, "must be text"),
        ({"lora": {}}, {}, "lora is an empty dict"),
        ({}, {"rewards": [torch.nn.Identity()]}, "rewards[0] (Identity) is of type Identity"),
        ({}, {"dataset": {"train": ROWS}}, 'dataset=splits["train"]'),
        ({}, {"dataset": iter(ROWS)}, "list_iterator, which has no length"),
        ({}, {"dataset": ["Say 1."]}, "dataset[0] is of type str"),
        ({}, {"eval_dataset": []}, "eval_dataset= has no rows"),
        ({}, {"dataset": [{"day": datetime.date.min}]}, "dataset[0]['day'] is of type date"),
        ({}, {"dataset": [{"tests": [{1: 2}]}]}, "dataset[0]['tests'] has the key 1"),
        ({}, {"dataset": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "two columns called a"),
        ({}, {"model": ("tiny", byte_tokenizer())}, "model= is of type str"),
        ({}, {"model": byte_tokenizer()}, "or as (model, tokenizer)"),
        ({}, {"reward_funcs": [len]}, "There is no argument reward_funcs="),
        ({}, {"on_step": lambda step: None}, "a function of (step, metrics)"),
        ({"task": {"rewards": [len]}}, {}, "Give it as rewards=."),
        (["task.path=a.csv"], {"dataset": ROWS}, "dataset= and the setting task.path are both"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name_before_anything_starts(
    settings, given, cause, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUDGE_KEY", "0123-secret-4567")
    with pytest.raises(BadInput, match=re.escape(cause)):
        grpo_frontier.run(settings, **given)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_starts_from_a_loaded_model_as_it_is_in_memory(tmp_path, stored):
    model = plain_model(save_tiny(tmp_path / "base"))
    as_saved = identity(spec_of(stored(model=model)))
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    assert identity(spec_of(stored(model=model))) != as_saved
    adapted = get_peft_model(model, LoraConfig(r=3, init_lora_weights=False))
    for with_adapter in (adapted, model):
        with pytest.raises(BadInput, match=r"merge_and_unload.* also set lora=r16 .* lora=none"):
            stored(["lora=r16"], model=with_adapter)
    model = adapted.merge_and_unload()
    with pytest.raises(BadInput, match="has frozen weights"):
        stored(model=model)
    assert spec_of(stored({"lora": "none"}, model=model)).lora.rank == 0

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}?"
    name = spec_of(stored(["lora.rank=2"], model=(model, tokenizer))).model.name
    shutil.rmtree(tmp_path / "base")
    trainer = make_trainer(tmp_path / "run", {"model.name": name, "lora.rank": 2})
    sampled, _ = trainer.collector.collect(trainer.task.prompts(0, 2), 2, "")
    for one, (logp, _) in zip(sampled.completions, plain_logps(model, sampled), strict=True):
        assert one.logps == pytest.approx(logp.tolist(), abs=1e-4)
    assert trainer.source.tokenizer.chat_template == tokenizer.chat_template
    with pytest.raises(BadInput, match="has no tokenizer at"):
        stored(["lora=r16"], model=model)


class Witness:
    """Leaves a folder behind in whichever process loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return functools.partial(os.makedirs, exist_ok=True), (self.path,)


def reward_of(witness, fails_at=None):
    def spread(completion_ids, level, trainer_state, **_):
        assert trainer_state.global_step != fails_at, witness
        return [sum(ids) % 7 + n for ids, n in zip(completion_ids, level, strict=True)]

    return spread


def test_a_mended_reward_is_recorded_and_reading_the_run_loads_neither(
    bare_lab, inside, stored, tmp_path
):
    inside(bare_lab)
    witness = Witness(tmp_path / "loaded")
    broken, mended = (stored(rewards=[reward_of(witness, n), "r1_format"]) for n in (1, None))
    bare_lab.run(*broken, **faults("raise"))
    (run,) = bare_lab.folders()
    before = RunLabel.read(run)
    assert bare_lab.run(f"resume={run.path}", *mended, **faults("refuse")).code == 2
    assert (RunLabel.read(run), run.outcome().notices) == (before, [])

    assert bare_lab.run(f"resume={run.path}", *mended).code == 0
    assert run.outcome().notices == [
        "A function of task.rewards has changed since this run began. It goes on at step 2."
    ]
    assert identity(spec_of(RunLabel.read(run).overrides)) == identity(spec_of(mended))
    assert (bare_lab.call("report", run.path).code, witness.path.exists()) == (0, False)


@pytest.mark.slow
def test_a_run_keeps_its_objects_and_only_running_it_loads_them(forked_lab, stored, tmp_path):
    lab, witness = forked_lab, Witness(tmp_path / "loaded")
    model = plain_model(save_tiny(tmp_path / "base"))
    settings = [*TINY[1:], "lora.rank=2", "rollout.max_new_tokens=4", "train.keep_checkpoint=true"]

    def words(*more, dataset=ROWS, **how):
        functions = ["r1_format", reward_of(witness, **how)]
        return stored([*settings, *more], model=model, dataset=dataset, rewards=functions)

    failed = json.loads(lab.run("--json", *words(fails_at=1)).out)
    assert (failed["steps"], "spread raised AssertionError" in failed["message"]) == (1, True)
    resume = f"resume={failed['folder']}"
    assert "would change task.path" in lab.run(*words(resume, dataset=ROWS[1:])).err
    mended = lab.run(*words(resume))
    assert (mended.code, "A function of task.rewards has changed" in mended.out) == (0, True)
    whole = RunFolder(json.loads(lab.run("--json", *words("train.steps=3")).out)["folder"])
    assert "objects" not in RunLabel.read(whole).name

    for folder in tmp_path.iterdir():  # the caller's files, and the witness's
        shutil.rmtree(folder)
    moved = RunFolder(shutil.move(failed["folder"], lab.path / "moved here"))
    for command in (["report", whole.path, moved.path], ["sync"], ["samples", moved.path]):
        assert lab.call(*command).code == 0
    lab.forked = False  # which only a worker can be
    assert lab.call("export", moved.path, "--merge").code == 0
    lab.forked = True
    assert RunResult.read(moved.path).spec["task"]["main_reward"] == "spread"
    assert not witness.path.exists()

    done = lab.run(f"resume={moved.path}", "train.steps=3")
    assert (done.code, "has changed" in done.out, witness.path.exists()) == (0, False, True)
    assert curve(moved, "reward/mean") == curve(whole, "reward/mean")
    assert identity(moved.spec_to_load()) == RunLabel.read(whole).identity
    scored = json.loads(lab.call("eval", moved.path, "--json").out)["summary"]
    assert scored["eval/reward"] == whole.result().summary["reward/eval_after"]


def test_a_sweep_with_the_same_objects_is_the_same_sweep(bare_lab, inside, capsys):
    inside(bare_lab)

    def swept(rows):
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"model": "tiny", "train.steps": 1, "seed": range(2)}
            settings["task.main_reward"] = "spread"
            given = {"dataset": rows, "rewards": [reward_of(None), "r1_format"]}
            assert answer("sweep", *request(settings, given, Path(scratch))) == 0
        return json.loads(capsys.readouterr().out)

    first = swept(ROWS)
    assert (swept(ROWS)["name"], len(bare_lab.starts())) == (first["name"], 2)
    assert identity(spec_of(first["trials"][0]["overrides"])) == first["trials"][0]["key"]
    assert all(Path(run.spec_to_load().task.path).is_file() for run in bare_lab.folders())
    assert (swept(ROWS[1:])["name"] != first["name"], len(bare_lab.starts())) == (True, 4)
