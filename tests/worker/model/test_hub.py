"""What a run takes from the hub. The hub here is a cache on disk, and nothing is reached."""

import json

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig

from grpo_frontier.records import RunFolder
from grpo_frontier.worker.engines import checkpoint
from grpo_frontier.worker.evaluation.alone import evaluate_alone
from grpo_frontier.worker.export import export
from grpo_frontier.worker.measure.meters import Meters
from grpo_frontier.worker.predict.subject import read_subject
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from tests.models import make_trainer, plain_model, quick_spec, save_tiny
from tests.worker.model.checks import assert_scores, save, save_adapter, scores, train_once

QLORA = {"model.quantize": "nf4", "lora.rank": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.mark.parametrize("changes", [{}, QLORA, {"model.init": "random"}], ids=str)
@pytest.mark.parametrize("attention", ["flash_attention_2", "kernels-community/flash-attn2"])
def test_no_kernel_comes_from_the_hub(attention, changes, tmp_path, monkeypatch):
    name, file = save_tiny(tmp_path / "model", num_hidden_layers=1), tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": attention}))
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    changes = changes | {"model.name": name, "train.share_prefixes": False}
    model = make_trainer(tmp_path, changes).policy.model
    assert (model.use_kernels, model.config._attn_implementation) == (False, "sdpa")


@pytest.mark.parametrize(
    ("letters", "limit", "longest"),
    [(10, None, 512), (1500, None, 3000), (1500, 700, 700), (30_000, None, 40_960 - 8)],
)
def test_without_its_tokenizer_a_prediction_covers_the_longest_row(
    letters, limit, longest, tmp_path
):
    (file := tmp_path / "rows.csv").write_text(f"prompt,answer\na,1\n{'é' * letters},2\n")
    task = {"task.name": "file", "task.path": str(file), "task.max_prompt_tokens": limit}
    model = {"model.name": "Qwen/Qwen3-0.6B", "model.init": "pretrained"}
    subject = read_subject(quick_spec(task | model | {"rollout.max_new_tokens": 8}))
    assert subject.longest_prompt == longest
    assert f"taken to be {longest} tokens long" in subject.notices[0]


def publish(cache, repository, digit):
    """The folder of a new commit, at which `main` now points."""
    root = cache / f"models--me--{repository}"
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(digit * 40)
    return root / "snapshots" / (digit * 40)


def save_in_16_bits(folder, sign):
    return save_tiny(folder, edit=lambda model: model.bfloat16().lm_head.weight.mul_(sign))


def publish_adapter(folder, base, noise):
    save_adapter(folder, plain_model(base), LoraConfig(r=2), noise)
    file = folder / "adapter_config.json"
    file.write_text(file.read_text().replace(base, "me/base"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("start", "commits"),
    [("me/base", "1"), ("me/adapter", "21"), ("local", "1")],
)
def test_a_run_keeps_to_its_commits_when_the_hub_moves(start, commits, cache, tmp_path):
    base = save_in_16_bits(publish(cache, "base", "1"), 1)
    publish_adapter(publish(cache, "adapter", "2"), base, 0.1)
    publish_adapter(tmp_path / "local", base, 0.1)
    run, name = RunFolder(tmp_path / "run"), str(tmp_path / start) if start == "local" else start
    changes = {"model.name": name, "lora.rank": 2, "model.dtype": "bfloat16"}
    changes |= {"task.name": "digits", "task.max_prompt_tokens": 200, "task.eval_size": 2}
    trainer = make_trainer(run.path, changes)
    train_once(trainer)
    checkpoint.save(run.checkpoints_dir, trainer.progress(1), trainer.engine, True)
    save(trainer, run.model_dir)
    expected = dict(zip(("model.commit", "model.base_commit"), commits, strict=False))
    expected = {key: digit * 40 for key, digit in expected.items()}
    assert {k: v for k, v in run.result().effective.items() if "commit" in k} == expected
    for folder in (run.model_dir, run.model_dir / "adapter"):
        config = LoraConfig.from_pretrained(folder)
        assert (config.base_model_name_or_path, config.revision) == ("me/base", "1" * 40)

    moved = save_in_16_bits(publish(cache, "base", "3"), -1)
    publish_adapter(publish(cache, "adapter", "4"), moved, 0.3)
    trained = scores(trainer)
    assert scores(make_trainer(run.path, changes | {"resume": str(run.path)})).equal(trained)
    export(run, run.checkpoints_dir / "step-1", tmp_path / "exported")
    assert_scores(plain_model(tmp_path / "exported"), trained, 0.01)

    scoring = RunFolder(tmp_path / "scoring")
    scoring.write_spec(quick_spec(changes | {"model.name": str(run.model_dir), "eval.only": True}))
    cpu = torch.device("cpu")
    evaluate_alone(scoring.read_spec(), World(cpu), RunLogger(scoring, True), Meters(cpu, print))
    assert expected.items() <= scoring.result().effective.items()

    make_trainer(tmp_path / "new", changes)
    assert RunFolder(tmp_path / "new").result().effective["model.commit"][0] in "34"
