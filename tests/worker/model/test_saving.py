"""A saved model is the policy that was evaluated, and saving leaves that policy as it was."""

import os
import shutil
import stat

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.model.saving import save_model
from grpo_frontier.worker.model.shapes import byte_tokenizer
from tests.models import END, accumulate, fixed_rollouts, make_trainer, plain_model, save_tiny
from tests.tensors import relative, tensor_peak
from tests.tools import chat_tokenizer
from tests.worker.model.checks import (
    assert_scores,
    plain_scores,
    save,
    save_adapter,
    scores,
    train_once,
)
from tests.worker.model.composite import save_composite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LORA, BF16, FP16 = {"lora.rank": 2}, {"model.dtype": "bfloat16"}, {"model.dtype": "float16"}
NF4, RANDOM = LORA | {"model.quantize": "nf4"}, {"model.init": "random"}
ENDS = {"lora.targets": ["embed_tokens", "lm_head", "v_proj"]}
TIED = {"num_hidden_layers": 1, "tie_word_embeddings": True}


def stored_in(dtype, **shape):
    def make(folder):
        return save_tiny(folder / "base", edit=lambda model: model.to(dtype), **TIED | shape)

    return make


def adapter_on(make, alpha=0.02, **options):
    """So small that 16-bit weights would lose most of it."""

    def with_adapter(folder):
        config = {"r": 3, "lora_alpha": alpha, "target_modules": "all-linear"} | options
        save_adapter(folder / "start", plain_model(make(folder)), LoraConfig(**config))
        return str(folder / "start")

    return with_adapter


IN_32, IN_16 = stored_in(torch.float32), stored_in(torch.bfloat16)
EXPERTS = stored_in(torch.bfloat16, model_type="qwen3_moe", num_experts=3, num_experts_per_tok=2)
# What the run starts from, its settings, and whether model/ has to bring a base of its own.
KINDS = {
    "full": (IN_16, {}, False),
    "full bfloat16": (IN_32, BF16, False),
    "full float16 without masters": (IN_32, FP16 | {"model.master_weights": False}, False),
    "lora": (IN_16, LORA | ENDS, False),
    "lora bfloat16": (IN_16, LORA | BF16, False),
    "lora bfloat16 on tied ends": (IN_16, LORA | BF16 | ENDS, False),
    "lora bfloat16 on float32": (IN_32, LORA | BF16, True),
    "lora float16 on bfloat16": (IN_16, LORA | FP16, True),
    "lora on random": (IN_16, LORA | RANDOM, False),
    "lora bfloat16 on random": (IN_16, LORA | BF16 | RANDOM, True),
    "lora bfloat16 on experts": (EXPERTS, LORA | BF16, False),
    "lora bfloat16 on vision": (lambda f: save_composite(f / "base", "gemma3"), LORA | BF16, True),
    "nf4": (IN_32, NF4, True),
    "nf4 bfloat16 on random": (IN_16, NF4 | BF16 | RANDOM, True),
    "adapter": (adapter_on(IN_16), LORA, False),
    "adapter bfloat16": (adapter_on(IN_16), LORA | BF16, False),
    "adapter nf4": (adapter_on(IN_32), NF4, True),
    "adapter with a whole head": (
        adapter_on(IN_16, modules_to_save=["lm_head"]),
        LORA | BF16,
        True,
    ),
    "adapter on experts": (adapter_on(EXPERTS), LORA | BF16, True),
}


def everything_in(policy):
    tensors = [*policy.named_parameters(), *policy.named_buffers()]
    return (
        [(name, type(module)) for name, module in policy.named_modules()],
        [(n, x.data_ptr(), x.requires_grad, x.flatten().tolist()) for n, x in tensors],
        policy.model.config.to_dict(),
        torch.get_rng_state().tolist(),
    )


def changes_to_weights(model):
    """Each weight that has or is merged with an adapter, as an exact sum."""
    weights = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            downs = {**layer.lora_A, **layer.lora_embedding_A}
            ups = {**layer.lora_B, **layer.lora_embedding_B}
            products = (
                getattr(ups[k], "weight", ups[k]).double()
                @ getattr(down, "weight", down).double()
                * layer.scaling[k]
                for k, down in downs.items()
            )
            weights[name] = sum(products).flatten()
    return torch.cat([weights[name] for name in sorted(weights)])


@pytest.mark.parametrize("kind", KINDS)
def test_plain_loading_gives_the_policy_and_saving_does_not_touch_it(kind, tmp_path):
    make, changes, has_base = KINDS[kind]
    start = {"model.name": make(tmp_path), "train.share_prefixes": False}
    trainer = make_trainer(tmp_path, changes | start)
    policy, dtype = trainer.policy, getattr(torch, trainer.spec.model.dtype)
    accumulate(trainer, fixed_rollouts())
    trainer.engine.step(1e-4)
    before = everything_in(policy)
    save(trainer, tmp_path / "model")
    save_model(policy, trainer.source, trainer.spec, tmp_path / "best", may_merge=False)
    assert everything_in(policy) == before
    assert (tmp_path / "model" / "base").exists() == has_base

    # The same arithmetic on both sides, so that no rounding of activations hides a difference.
    expected, is_joined = plain_scores(policy.model), "adapter" in kind and dtype != torch.float32
    for folder in ("model", "best"):
        # In training mode, which changes nothing else here, bitsandbytes computes as the run does.
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder).train("nf4" in kind)
        assert model.dtype == dtype
        assert_scores(model, expected, 1e-6 if dtype == torch.float32 else 4e-3)
        # A starting adapter's part for the experts is in the base.
        if (tmp_path / folder / "adapter_config.json").exists() and kind != "adapter on experts":
            error = relative(changes_to_weights(model), changes_to_weights(policy.model))
            assert error <= (1e-2 if is_joined else 1e-6)


@pytest.mark.parametrize("kind", ["lora bfloat16", "lora bfloat16 on float32", "nf4"])
def test_a_saved_model_is_where_the_next_run_starts_even_if_it_has_moved(kind, tmp_path):
    make, changes, _ = KINDS[kind]
    first = make_trainer(tmp_path, changes | {"model.name": make(tmp_path)})
    accumulate(first, fixed_rollouts())
    first.engine.step(1e-6)  # merging would round nearly all of it away
    save(first, tmp_path / "model")
    moved = shutil.move(tmp_path / "model", tmp_path / "moved")
    second = make_trainer(tmp_path, changes | {"model.name": str(moved), "algo.beta": 0.1})
    start = changes_to_weights(first.policy.model)
    assert relative(changes_to_weights(second.policy.model), start) < 1e-6
    assert second.engine.layout == first.engine.layout
    train_once(second)
    with second.reference.placement.model():
        assert scores(second, second.reference).equal(scores(first))
    assert not scores(second).equal(scores(first))
    assert {name for name, p in second.policy.named_parameters() if p.requires_grad} == {
        *first.engine.layout
    }


@pytest.mark.parametrize(("options", "changes"), [({}, {}), ({"use_dora": True}, LORA)])
def test_a_merge_that_would_round_a_starting_adapter_away_is_refused(options, changes, tmp_path):
    name = adapter_on(IN_16, **options)(tmp_path)
    if options:  # as after little training: each row keeps its length
        config = LoraConfig(r=3, lora_alpha=1e-3, init_lora_weights=False, use_dora=True)
        save_adapter(tmp_path / "start", plain_model(IN_16(tmp_path)), config, noise=0)
    with pytest.raises(BadInput, match=r"off by \d\d+%.*model.dtype=float32"):
        make_trainer(tmp_path, changes | BF16 | {"model.name": name})
    large = adapter_on(IN_16, alpha=8, **options)(tmp_path)
    trainer = make_trainer(tmp_path, changes | BF16 | {"model.name": large})
    expected = PeftModel.from_pretrained(plain_model(tmp_path / "base").float(), large)
    assert_scores(expected, scores(trainer), 0.02)


@pytest.mark.parametrize("changes", [{}, LORA, LORA | BF16, NF4], ids=str)
def test_saving_holds_no_second_copy_of_the_weights(changes, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 6}
    trainer = make_trainer(tmp_path, changes | {"model.name": save_tiny(tmp_path / "base", **wide)})
    one_layer = 256 * 256 * 4
    assert tensor_peak(lambda: save(trainer, tmp_path / "model")) < 4 * one_layer


def test_a_failed_save_keeps_the_policy_and_the_model_before_it(tmp_path):
    trainer = make_trainer(tmp_path, LORA)
    save(trainer, tmp_path / "model")
    first = scores(trainer)
    train_once(trainer)
    trainer.policy.model.config.unwritable = object()
    before = scores(trainer)
    with pytest.raises(TypeError):
        save(trainer, tmp_path / "model")
    assert scores(trainer).equal(before)
    assert_scores(plain_model(tmp_path / "model"), first)
    assert not list(tmp_path.glob(".model*"))


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_every_saved_file_follows_the_umask(umask, tmp_path):
    trainer = make_trainer(tmp_path, NF4 | {"model.name": adapter_on(IN_32)(tmp_path)})
    usual = os.umask(umask)
    try:
        save(trainer, tmp_path / "model")
    finally:
        os.umask(usual)
    paths = [tmp_path / "model", *(tmp_path / "model").rglob("*")]
    assert sum(path.suffix == ".safetensors" for path in paths) == 4
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("changes", [{}, LORA | BF16], ids=str)
@pytest.mark.parametrize("given", ["calculator", "text", "file"])
def test_the_saved_tokenizer_writes_the_prompts_of_training(given, changes, tmp_path):
    name, tokenizer = IN_16(tmp_path), chat_tokenizer(None)
    tokenizer.chat_template = "Its own: {{ messages[-1].content }}"
    tokenizer.save_pretrained(name)
    template, file = "Frågan: {{ messages[-1].content }} ", tmp_path / "mine.jinja"
    file.write_text(template, encoding="utf-8-sig")
    task = {"task.name": "arithmetic", "task.max_prompt_tokens": 480}
    task["task.chat_template"] = {"calculator": "chatml_tools", "text": template}.get(
        given, str(file)
    )
    trainer = make_trainer(tmp_path, changes | task | {"model.name": name})
    file.unlink()
    save(trainer, tmp_path / "model")
    (prompt,) = trainer.task.prompts(0, 1)
    folders = [path.parent for path in (tmp_path / "model").rglob("tokenizer.json")]
    assert tmp_path / "model" in folders
    for folder in folders:
        saved = AutoTokenizer.from_pretrained(folder)
        ids = saved.apply_chat_template(prompt.content, add_generation_prompt=True)["input_ids"]
        assert ids == list(prompt.ids)


@pytest.mark.parametrize("changes", [{}, LORA | BF16], ids=str)
def test_generate_stops_at_the_end_tokens_of_the_run(changes, tmp_path):
    name = IN_16(tmp_path)
    # A top_k without sampling is an oddity that published configs have.
    GenerationConfig(eos_token_id=7, top_k=3).to_json_file(f"{name}/generation_config.json")
    save(make_trainer(tmp_path, changes | {"model.name": name}), tmp_path / "model")
    generation = plain_model(tmp_path / "model").generation_config
    assert (generation.eos_token_id, generation.top_k) == ([7, END], 3)


def test_a_token_that_the_base_has_no_embedding_for_gains_none_from_an_adapter(tmp_path):
    name, tokenizer = stored_in(torch.bfloat16, vocab_size=257)(tmp_path), byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.save_pretrained(name)
    save(make_trainer(tmp_path, LORA | BF16 | {"model.name": name}), tmp_path / "model")
    again = make_trainer(tmp_path, {"model.name": str(tmp_path / "model")})
    assert len(again.policy.model.get_input_embeddings().weight) == 257
