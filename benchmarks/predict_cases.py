"""Seeded random settings, over several architectures, on which to test the memory prediction."""

import random
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.shapes import byte_tokenizer

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = ("llama", "qwen3", "qwen2", "gemma3_text", "olmo2", "phi3", "qwen3_moe", "gpt2")

# Each entry is one choice among its options. An option that is listed twice is twice as likely.
CHOICES: list[list[dict[str, Any]]] = [
    [{"optimizer.name": name} for name in ("adamw", "adamw", "adamw_8bit", "adafactor", "sgd")],
    [{}, {}, {}, {}, {"optimizer.in_backward": True}],
    [
        {},
        {},
        {"model.dtype": "bfloat16"},
        {"model.dtype": "bfloat16", "model.master_weights": False},
    ],
    [{}, {}, {}, {"lora.rank": 16}, {"lora.rank": 32, "model.quantize": "nf4"}],
    [{"head.name": name} for name in ("fused", "fused", "full", "chunked", "sparse")],
    [{"entropy.name": name} for name in ("exact", "exact", "topk", "topk_tail", "none")],
    [
        *[{}] * 5,
        *[{"offload.moments_to_disk": True}] * 2,
        {"offload.moments_to_host": True},
        {"offload.zero_stage": 2, "offload.optimizer_to_cpu": True},
        {"offload.zero_stage": 1},
        {"offload.zero_stage": 3},
        {"train.processes": 2},
    ],
    [{}, {}, {"algo.beta": 0.04}, {"algo.beta": 0.04, "offload.reference": True}],
    [{}, {}, {"train.activation_checkpointing": True}],
    [{}, {}, {}, {"cuda_graph.name": "linear"}],
    [{}, {}, {}, {}, {}, {"train.share_prefixes": False}],
    [{"train.micro_batch_tokens": tokens} for tokens in (128, 256, 384, 768, 1024)],
    [{"task.max_prompt_tokens": tokens} for tokens in (16, 48, 96, 200)],
    [{"rollout.max_new_tokens": tokens} for tokens in (8, 16, 32, 64)],
    [{"train.prompts": prompts} for prompts in (2, 3)],
    [{"train.group_size": size} for size in (2, 4, 6)],
    [{}, {}, {"train.checkpoint_every": 2}],
]


def draw(seed: int, folder: Path) -> RunSpec:
    """A valid setting. A model that is made up for it gets its config.json under `folder`."""
    rng = random.Random(seed)
    values = {"task.name": "synthetic", "task.eval_size": 0, "train.steps": 3, "device": "cpu"}
    values |= _model(rng, folder / f"model-{seed}")
    while True:
        chosen = {key: value for options in CHOICES for key, value in rng.choice(options).items()}
        try:
            return RunSpec().with_values(values | chosen)
        except BadInput:
            continue


def _model(rng: random.Random, folder: Path) -> dict[str, Any]:
    if rng.random() < 0.2:
        return {"model.name": PRETRAINED}
    kind, width = rng.choice(ARCHITECTURES), rng.choice((512, 768, 1024))
    shape = {
        "vocab_size": rng.choice((32_000, 50_304, 100_352, 151_936)),
        "hidden_size": width,
        "num_hidden_layers": rng.choice((4, 6, 8, 10)),
        "num_attention_heads": width // 64,
        "tie_word_embeddings": rng.random() < 0.5,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": 256,
    }
    if kind != "gpt2":
        shape["intermediate_size"] = width * rng.choice((3, 4))
        shape["num_key_value_heads"] = width // 64 // rng.choice((1, 2, 4))
    if kind in ("qwen3", "gemma3_text"):
        shape["head_dim"] = rng.choice((64, 128))
    if kind == "qwen3_moe":
        shape |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    AutoConfig.for_model(kind, **shape).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return {"model.name": str(folder), "model.init": "random"}
