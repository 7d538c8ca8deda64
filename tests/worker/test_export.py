"""`export` writes the model that the run would have saved at that step, or one plain model."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.runs import export as command
from grpo_frontier.records import RunFolder
from grpo_frontier.worker.export import export
from tests.models import make_trainer, plain_logps, plain_model, quick_spec, save_tiny
from tests.runs import run
from tests.tensors import relative
from tests.worker.model.checks import assert_scores, plain_scores
from tests.worker.model.test_nf4 import rounded
from tests.worker.model.test_saving import IN_16, adapter_on

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SAVING = {"train.checkpoint_every": 2, "train.save_model": True}
BF16, LORA = {"model.dtype": "bfloat16"}, {"lora.rank": 2}
KINDS = {
    "bfloat16": BF16,
    "no_masters": {"model.dtype": "auto", "model.master_weights": False},
    "lora_on_random_weights": LORA | {"seed": 3},
    "lora": LORA | {"model.init": "pretrained"},
    "lora_in_bfloat16": LORA | BF16 | {"model.init": "pretrained"},
    "qlora": LORA | {"model.quantize": "nf4", "model.init": "pretrained"},
    "zero_3": {"offload.zero_stage": 3},
    "lora_under_zero_3": LORA | {"offload.zero_stage": 3},
    "eight_bits_on_disk": {"optimizer.name": "adamw_8bit", "offload.moments_to_disk": True},
}
TEMPLATE = "Q: {{ messages[-1].content }}"


def weights(folder):
    files = sorted(folder.rglob("*.safetensors"))
    assert files
    return {file.relative_to(folder): file.read_bytes() for file in files}


def masters(folder):
    shards = (folder.checkpoints_dir / "step-2").glob("0*.safetensors")
    tensors = {key: value for shard in shards for key, value in load_file(shard).items()}
    return {k.removeprefix("weight/model."): v for k, v in tensors.items() if "weight/" in k}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    task = {"task.name": "digits", "task.chat_template": TEMPLATE, "task.max_prompt_tokens": 200}
    return run(
        tmp_path_factory.mktemp("trained"), SAVING | BF16 | task | {"train.weight_decay": 0.1}
    )


@pytest.mark.parametrize("stored", ["checkpoints/step-2", "model"])
def test_an_exported_model_has_the_files_of_a_saved_one(stored, trained, tmp_path):
    export(trained, trained.path / stored, model := tmp_path / "model")
    assert weights(model) == weights(trained.model_dir)
    assert {p.name for p in model.iterdir()} == {p.name for p in trained.model_dir.iterdir()}
    assert AutoTokenizer.from_pretrained(model).chat_template == TEMPLATE


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_dtype_is_taken_from_the_masters(dtype, trained, tmp_path):
    export(trained, trained.checkpoints_dir / "step-2", tmp_path / "model", dtype)
    got, saved = plain_model(tmp_path / "model"), plain_model(trained.model_dir)
    expected = {name: weight.to(getattr(torch, dtype)) for name, weight in masters(trained).items()}
    torch.testing.assert_close(dict(got.named_parameters()), expected, rtol=0, atol=0)
    assert not masters(trained)["model.norm.weight"].equal(saved.model.norm.weight.float())


def test_merging_in_float32_keeps_both_adapters_with_or_without_a_checkpoint(tmp_path):
    start = adapter_on(IN_16, target_modules=["lm_head", "q_proj"])(tmp_path)
    folder = run(tmp_path / "run", SAVING | LORA | BF16 | {"model.name": start, "train.lr": 1e-5})
    base = plain_model(tmp_path / "base").float()
    before = {name: w.clone() for name, w in base.state_dict().items()}
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    after = PeftModel.from_pretrained(base, folder.model_dir / "adapter").merge_and_unload()

    def change(model):
        return torch.cat([(w - before[name]).flatten() for name, w in model.state_dict().items()])

    for stored in ("checkpoints/step-2", "model"):
        export(folder, folder.path / stored, tmp_path / "merged", "float32")
        assert not list((tmp_path / "merged").glob("a*"))
        # The adapter in model/ is the masters' rounded, by a part in 256 of the change at most.
        assert relative(change(plain_model(tmp_path / "merged")), change(after)) < 1 / 256
    export(folder, folder.model_dir, tmp_path / "rounded", "bfloat16")
    assert plain_model(tmp_path / "rounded").dtype == torch.bfloat16


def test_a_4_bit_base_is_expanded_to_be_merged_into(tmp_path):
    name = save_tiny(tmp_path / "base", num_hidden_layers=1)
    folder = run(tmp_path / "run", SAVING | LORA | {"model.name": name, "model.quantize": "nf4"})
    export(folder, folder.checkpoints_dir / "step-2", tmp_path / "merged", "float32")
    expected = PeftModel.from_pretrained(rounded(plain_model(name)), folder.model_dir / "adapter")
    assert_scores(plain_model(tmp_path / "merged"), plain_scores(expected))

    name = save_tiny(tmp_path / "gpt2", "gpt2", num_hidden_layers=1)
    other = run(tmp_path / "other", SAVING | LORA | {"model.name": name, "model.quantize": "nf4"})
    with pytest.raises(BadInput, match="without --merge"):
        export(other, other.model_dir, tmp_path / "refused", "float32")


@pytest.mark.parametrize("own", ["float32", "bfloat16"])
def test_a_merged_qlora_model_is_the_evaluated_policy_in_16_bits(own, tmp_path, monkeypatch):
    changes = SAVING | LORA | {"model.quantize": "nf4", "model.dtype": own, "train.lr": 3e-2}
    changes["model.name"] = save_tiny(tmp_path / "base", num_hidden_layers=1)
    folder = run(tmp_path / "run", changes)
    monkeypatch.setattr(command, "run_module", lambda _, path, *rest: export(folder, *rest))
    command.export(folder.path, None, None, merge=True)
    merged = plain_model(folder.path / "model-step-2-bfloat16")
    assert (merged.dtype, hasattr(merged.config, "quantization_config")) == (torch.bfloat16, False)

    def sampled(more):
        trainer = make_trainer(folder.path, changes | more)
        return trainer.collector.collect(trainer.task.prompts(0, 4), 2, "held out")[0]

    def gap(model, rollouts):
        logps = torch.cat([logp for logp, _ in plain_logps(model.float(), rollouts)])
        evaluated = [logp for one in rollouts.completions for logp in one.logps]
        return (logps - torch.tensor(evaluated)).abs().mean().item()

    trained, unquantised = sampled({"resume": str(folder.path)}), plain_model(changes["model.name"])
    on_the_original = PeftModel.from_pretrained(unquantised, folder.model_dir / "adapter")
    assert gap(merged, trained) < 0.02
    assert min(gap(merged, sampled({})), gap(on_the_original, trained)) > 0.1


def test_a_damaged_checkpoint_or_another_runs_is_refused(trained, tmp_path):
    copy = shutil.copytree(trained.checkpoints_dir / "step-2", tmp_path / "copy")
    other = RunFolder(tmp_path / "other")
    other.write_spec(quick_spec(LORA))
    with pytest.raises(BadInput, match="a model with other parameters"):
        export(other, copy, tmp_path / "model")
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
    export(folder, folder.checkpoints_dir / "step-2", tmp_path / "exported")
    assert weights(tmp_path / "exported") == weights(folder.model_dir)
