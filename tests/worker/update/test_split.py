"""Sequences that are longer than a micro-batch."""

import random

import pytest
import torch

from grpo_frontier.worker.model.prefix_tree import PrefixTree
from grpo_frontier.worker.model.split import layers_of
from grpo_frontier.worker.types import Completion, Prompt, Rollouts, Scores
from grpo_frontier.worker.update.batching import micro_batches
from tests.models import accumulate, gradient_of, make_trainer, plain_model, quick_spec, save_tiny
from tests.tensors import relative, tensor_peak
from tests.worker.model.checks import assert_same_as_plain, notices_of, train_once
from tests.worker.update.test_update import ALGOS

WINDOWED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 5,
    "use_sliding_window": True,
}


def random_rollouts(prompt_lengths, lengths, masked=False):
    """A group for each prompt. Few different tokens make completions begin alike."""
    stream, size = random.Random(0), len(lengths)

    def some(count):
        return [stream.randint(1, 3) for _ in range(count)]

    def mask(count):
        return [True] + [stream.random() < 0.6 for _ in range(count - 1)] if masked else None

    prompts = [p for p in (Prompt(some(n), "") for n in prompt_lengths) for _ in range(size)]
    completions = [
        Completion(some(n), [-5.0] * n, "", False, mask(n)) for _ in prompt_lengths for n in lengths
    ]
    return Rollouts(prompts, completions, Scores([stream.random() for _ in prompts], {}), size)


def rows_seen(trainer):
    """How many tokens each call of the first layer's last part takes."""
    seen, layer = [], next(layers_of(trainer.policy.model))
    layer.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    return seen


@pytest.mark.parametrize(
    ("algo", "more"),
    [
        ("dapo", {}),
        ("grpo", {"lora.rank": 4, "offload.activations": True}),
        ("dr_grpo", {"head.name": "full", "train.activation_checkpointing": True}),
        ("gspo", {"head.name": "chunked", "lora.rank": 4, "model.quantize": "nf4"}),
        ("gspo", {"offload.activations": True, "algo.top_entropy_quantile": 0.6}),
    ],
    ids=str,
)
def test_a_split_update_has_the_whole_ones_gradient_and_log_probs(algo, more, tmp_path):
    name = save_tiny(tmp_path / "model", "qwen3", tie_word_embeddings=True, **WINDOWED)
    rollouts = random_rollouts([17, 2], [1, 3, 4, 23], masked=True)
    changes = ALGOS[algo] | more | {"model.name": name, "algo.beta": 0.1, "algo.entropy_coef": 0.05}
    unsplit = {"train.micro_batch_tokens": 1000, "offload.activations": False}
    whole = make_trainer(tmp_path, changes | unsplit)
    split = make_trainer(tmp_path, changes | {"train.micro_batch_tokens": 6})
    train_once(whole)  # so that the policy differs from its reference
    for ours, theirs in zip(split.policy.parameters(), whole.policy.parameters(), strict=True):
        if ours.requires_grad:
            ours.data.copy_(theirs)
    seen, results = rows_seen(split), []
    for trainer in (whole, split):
        reference = trainer.updater.reference_logp(trainer.reference, rollouts)
        old = trainer.updater.reference_logp(trainer.policy, rollouts)
        _, gradient = accumulate(trainer, rollouts, reference, old + 0.3 * old.sin())
        results.append((reference, old, gradient))
    assert max(map(relative, *results)) < 1e-5
    assert max(seen) == 6


def test_16_bit_chunks_sum_their_gradients_in_float32(tmp_path):
    name = save_tiny(tmp_path / "model", initializer_range=0.02, num_hidden_layers=1)

    def gradient(dtype, tokens):
        sizes = {"train.micro_batch_tokens": tokens, "rollout.max_new_tokens": 200}
        changes = {"model.name": name, "model.dtype": dtype, "model.master_weights": False}
        trainer = make_trainer(tmp_path, changes | sizes)
        accumulate(trainer, random_rollouts([3], [200, 1]))
        return gradient_of(trainer.policy.model.model.layers).float()

    exact = gradient("float32", 1000)
    whole, split = (relative(gradient("bfloat16", tokens), exact) for tokens in (1000, 2))
    assert split < 1.2 * whole


def test_a_long_prompt_is_computed_once_for_its_short_completions(tmp_path):
    trainer = make_trainer(tmp_path, {"train.micro_batch_tokens": 16})
    rollouts, seen = random_rollouts([60], [1, 1, 1, 1, 1, 8]), rows_seen(trainer)
    trainer.updater.reference_logp(trainer.policy, rollouts)
    assert seen == [16, 16, 16, 16, 3]


@pytest.mark.parametrize(("prompt", "largest"), [(30, 30 + 39), (90, 90 + 3 * 39), (400, 556)])
def test_no_split_pass_is_larger_than_those_of_the_worst_case(prompt, largest):
    """`predict` and `fit` try only completions of full length, after prompts that share nothing."""
    spec, stream = quick_spec({"rollout.max_new_tokens": 40}), random.Random(0)

    def most_tokens(lengths, shared):
        prompts = [Prompt([0] * shared + [n // 4] * (prompt - shared), "") for n in range(12)]
        completions = [Completion([i] * n, [0.0] * n, "", False) for i, n in enumerate(lengths)]
        rollouts = Rollouts(prompts, completions, Scores([0.0] * 12, {}), 4)
        batches = micro_batches(spec, rollouts, range(12), 16, packed=True, can_split=True)
        return max(len(PrefixTree.of(batch.inputs).tokens) for batch in batches)

    assert most_tokens([40] * 12, shared=0) == largest
    for shared in [0, prompt - 1] * 10:
        assert most_tokens([stream.randint(1, 40) for _ in range(12)], shared) <= largest


@pytest.mark.parametrize("head", ["fused", "full"])
def test_with_layer_inputs_offloaded_memory_grows_by_a_few_hidden_states_a_token(head, tmp_path):
    name = save_tiny(tmp_path / "model", num_hidden_layers=12, hidden_size=128)
    changes = {"model.name": name, "train.micro_batch_tokens": 64, "rollout.max_new_tokens": 400}
    changes |= {"head.name": head, "head.chunk_tokens": 64, "lora.rank": 1}

    def growth(offloads):
        trainer = make_trainer(tmp_path, changes | {"offload.activations": offloads})
        short, long = (
            tensor_peak(lambda n=n: accumulate(trainer, random_rollouts([4], [n, 1])))
            for n in (128, 384)
        )
        return (long - short) / 256 / (128 * 4)

    assert growth(offloads=True) < 8 < 12 < growth(offloads=False) < 12 + 8


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "some of its layers are recurrent"),
        ("diffllama", {}, "other results in chunks"),
    ],
)
def test_a_model_that_cannot_split_says_so_and_takes_a_sequence_whole(
    family, config, reason, tmp_path
):
    name = save_tiny(tmp_path / "model", family, **config)
    trainer = make_trainer(tmp_path, {"model.name": name, "train.micro_batch_tokens": 6})
    assert "cannot split a sequence, because" in notices_of(tmp_path)
    assert reason in notices_of(tmp_path)
    assert_same_as_plain(trainer, plain_model(name))


@pytest.mark.parametrize("recomputes", [False, True])
def test_activations_in_a_file_change_no_bit_of_a_whole_passes_gradient(recomputes, tmp_path):
    changes, rollouts = {"train.activation_checkpointing": recomputes}, random_rollouts([9], [5, 7])
    held, offloaded = (
        accumulate(make_trainer(tmp_path, changes | {"offload.activations": flag}), rollouts)[1]
        for flag in (False, True)
    )
    assert torch.equal(held, offloaded)
