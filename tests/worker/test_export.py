"""The model of a checkpoint is the one that the run would have saved at that step."""

import shutil

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.export import export
from tests.models import quick_spec, save_tiny
from tests.runs import run

SAVING = {"train.checkpoint_every": 2, "train.save_model": True}
KINDS = {
    "bfloat16": {"model.dtype": "bfloat16"},
    "no_masters": {"model.dtype": "auto", "model.master_weights": False},
    "lora_on_random_weights": {"lora.rank": 2, "seed": 3},
    "lora": {"lora.rank": 2, "model.init": "pretrained"},
    "qlora": {"lora.rank": 2, "model.quantize": "nf4", "model.init": "pretrained"},
    "zero_3": {"offload.zero_stage": 3},
    "eight_bits_on_disk": {"optimizer.name": "adamw_8bit", "offload.moments_to_disk": True},
}


def weights(folder):
    files = sorted(folder.rglob("*.safetensors"))
    assert files
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(tmp_path_factory.mktemp("trained"), SAVING)


def test_an_exported_model_has_the_files_of_a_saved_one(trained):
    model = export(trained, trained.checkpoints_dir / "step-2")
    assert (model.name, RunFolder.of_model(str(model)).path) == ("model-step-2", trained.path)
    assert weights(model) == weights(trained.model_dir)
    assert {p.name for p in model.iterdir()} == {p.name for p in trained.model_dir.iterdir()}


def test_a_damaged_checkpoint_or_another_runs_is_refused(trained, tmp_path):
    copy = shutil.copytree(trained.checkpoints_dir / "step-2", tmp_path / "copy")
    other = RunFolder(tmp_path / "other")
    other.write_spec(quick_spec({"lora.rank": 2}))
    with pytest.raises(BadInput, match="a model with other parameters"):
        export(other, copy)
    min(copy.glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(BadInput, match="does not match its checksum"):
        export(trained, copy, tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_run_exports_the_bits_that_it_saves(kind, tmp_path):
    changes = SAVING | KINDS[kind]
    if changes.get("model.init") == "pretrained":
        changes["model.name"] = save_tiny(tmp_path / "base")
    folder = run(tmp_path / "run", changes)
    model = export(folder, folder.checkpoints_dir / "step-2", tmp_path / "exported")
    assert weights(model) == weights(folder.model_dir)
