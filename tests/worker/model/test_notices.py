"""What a model or a setting cannot do is said."""

import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model.shapes import byte_tokenizer
from tests.models import make_trainer, plain_model, save_tiny
from tests.worker.model.checks import assert_scores, notices_of, save, scores, train_once


def test_a_token_without_an_embedding_is_refused_only_in_a_prompt(tmp_path):
    name, tokenizer = save_tiny(tmp_path / "model", vocab_size=257), byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.save_pretrained(name)
    rows = tmp_path / "rows.csv"
    changes = {"model.name": name, "task.name": "file", "task.path": str(rows)}
    changes |= {"task.rewards": ["number"]}
    rows.write_text("prompt,answer\n1+1,2\n1+2,3\n1+3,4\n")
    trainer = make_trainer(tmp_path, changes)
    assert len(trainer.collector.next_batch(1)[0].completions) == 12
    rows.write_text("prompt,answer\n1+1,2\nsee <image>,3\n1+3,4\n")
    with pytest.raises(BadInput, match=r"rows\.csv.* 3.*<image>.*no embedding.*skip_bad_rows"):
        make_trainer(tmp_path, changes)
    task = make_trainer(tmp_path, changes | {"task.skip_bad_rows": True}).task
    assert [prompt.content for prompt, _ in task.rows()] == ["1+1", "1+3"]
    assert re.search(r"Left out 1 of 3 rows as bad.*<image>", notices_of(tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_frozen_experts_are_named_with_targets_that_adapt_them(tmp_path):
    shape = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    name = save_tiny(tmp_path / "model", "gpt_oss", **shape)
    changes = {"model.name": name, "lora.rank": 2}
    make_trainer(tmp_path, changes)
    notice = notices_of(tmp_path)
    assert "LoRA adapts k_proj, o_proj, q_proj, v_proj. The experts stay frozen" in notice

    targets = re.search(r"lora\.targets=\[(.*?)\]", notice)[1].split(",")
    (tmp_path / "all").mkdir()
    trainer = make_trainer(tmp_path / "all", changes | {"lora.targets": targets})
    assert "frozen" not in notices_of(tmp_path / "all")
    train_once(trainer)
    trained = scores(trainer)
    save(trainer, tmp_path / "saved")
    assert_scores(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "saved" / "adapter"), trained)
    merged = plain_model(tmp_path / "saved")
    assert_scores(merged, trained)
    before, after = (m.model.layers[0].mlp.experts.down_proj for m in (plain_model(name), merged))
    assert not torch.equal(before, after)


@pytest.mark.parametrize("cause", ["train.share_prefixes=false", "this model", None])
def test_keys_of_the_native_sampler_are_named_when_it_is_not_used(cause, tmp_path):
    changes = {"cuda_graph.name": "linear", "cuda_graph.count": 2, "rollout.keep_cache": True}
    if cause == "this model":
        changes["model.name"] = save_tiny(tmp_path / "model", "bloom")
    elif cause:
        changes["train.share_prefixes"] = False
    make_trainer(tmp_path, changes)
    keys = "cuda_graph.name=linear, cuda_graph.count=2, rollout.keep_cache=true"
    said = re.search(f"no effect, because (.*) samples .*: {keys}", notices_of(tmp_path))
    assert (said and said[1]) == cause
