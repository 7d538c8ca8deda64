import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.models import model_size, parameter_count
from grpo_frontier.lab.sweep import disk
from grpo_frontier.spec import ModelSpec, RunSpec
from grpo_frontier.spec.shapes import SHAPES
from tests.lab.harness import TINY

GRID = ("-m", "train.steps=1", "seed=0,1,2")


@pytest.fixture
def leave_free(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda gb: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=gb * 1e9)
    )


def test_a_sweep_without_room_is_refused_with_its_size_and_how_to_shrink_it(bare_lab, leave_free):
    leave_free(1.5)
    done = bare_lab.run(*GRID)
    assert (done.code, bare_lab.outputs.exists()) == (2, False)
    assert "about 0.5 GB a run, and 1.6 GB for 3; only 1.5 GB is free" in done.err
    assert "add train.save_model=false." in done.err
    done = bare_lab.run(*GRID, "train.save_model=false")
    assert (done.code, "will save" in done.out) == (0, False)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (["seed=0,1"], ["seed=0,1,2"]),
        (["seed=0,1,2", "hydra.sweeper.n_trials=2"], ["seed=0,1,2"]),
        (
            ["seed=range(0,9)", "hydra.sweeper.sampler=random", "hydra.sweeper.n_trials=2"],
            ["seed=range(0,9)", "hydra.sweeper.sampler=random", "hydra.sweeper.n_trials=3"],
        ),
    ],
    ids=["widened", "continued", "search"],
)
def test_only_the_runs_still_to_make_need_room(bare_lab, leave_free, first, then):
    bare_lab.run(*GRID[:2], *first)
    leave_free(0.6)
    assert "0.5 GB for 1; 0.6 GB is free" in bare_lab.run(*GRID[:2], *then).out
    leave_free(0)
    assert (bare_lab.run(*GRID[:2], *then).code, len(bare_lab.starts())) == (0, 3)


@pytest.mark.parametrize(
    "changes",
    [
        [],
        ["model.dtype=bfloat16", "eval.keep_best=true"],
        ["model.dtype=bfloat16", "train.keep_checkpoint=true"],
        ["optimizer=sgd", "train.checkpoint_every=1", "train.save_model=false"],
    ],
)
def test_the_estimate_is_what_a_real_run_leaves(make_lab, changes):
    lab = make_lab(scripted=False, forked=True, mirrors=False, reports=False, store=False)
    assert lab.run("-m", *TINY, "train.steps=1", "probe.every=0", *changes).code == 0
    (folder,) = lab.folders()
    files = folder.path.rglob("*.safetensors")
    written = sum(file.stat().st_size for file in files if "probe" not in file.name)
    spec = folder.read_spec()
    assert model_size(spec.model).parameters * disk._bytes_kept(spec) == pytest.approx(
        written, rel=0.06
    )


def test_a_model_of_unknown_size_is_not_refused(tmp_path, leave_free):
    leave_free(1)
    spec = RunSpec(model=ModelSpec(str(tmp_path)))
    assert "10 in all, each as large as the model" in disk.check([spec], 10, tmp_path)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "gemma3_text", "gpt2"])
def test_parameters_are_estimated_from_a_config(tmp_path, kind):
    (config := AutoConfig.for_model(kind)).save_pretrained(tmp_path)
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert model_size(ModelSpec(str(tmp_path))).parameters == pytest.approx(count, rel=0.07)


def test_a_run_that_may_end_in_a_checkpoint_needs_room_for_one(tmp_path, leave_free):
    leave_free(1)
    assert "about 0.5 GB a run" in disk.check([RunSpec()], 1, tmp_path)
    with pytest.raises(BadInput, match=r"if its time runs out: about 1\.6 GB a run"):
        disk.check([RunSpec().with_values({"budget.minutes": 5})], 1, tmp_path)


@pytest.mark.parametrize("name", SHAPES)
def test_a_built_in_shape_has_the_parameters_of_its_model(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    assert model_size(ModelSpec(name)).parameters == pytest.approx(
        model.num_parameters(), rel=0.005
    )


def test_weights_that_are_here_are_counted_and_not_estimated(tmp_path):
    config = AutoConfig.for_model("mamba", hidden_size=32, num_hidden_layers=2, vocab_size=16)
    model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    spec = ModelSpec(name=str(tmp_path))
    assert parameter_count(spec) == model.num_parameters() != model_size(spec).parameters
