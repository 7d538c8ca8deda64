"""On fixed rollouts, the loss and the raw gradient are those of TRL's own trainer."""

import re
from dataclasses import replace

import pytest
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOTrainer

from benchmarks.trl_peer import trl_config
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.spec import flatten
from grpo_frontier.worker.model.shapes import byte_tokenizer
from grpo_frontier.worker.tasks.data.examples import as_chat
from grpo_frontier.worker.tasks.tools.calculator import calculator
from tests.models import (
    accumulate,
    fixed_rollouts,
    gradient_of,
    make_trainer,
    plain_model,
    quick_spec,
    save_tiny,
)
from tests.tensors import relative
from tests.tools import SUMS, Scripted, call, chat_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

EXTRAS = [
    [],
    [
        "algo.beta=0.1",
        "algo.scale_rewards=batch",
        "algo.mask_truncated=true",
        "rollout.temperature=0.7",
    ],
    [
        "algo.beta=0.1",
        "algo.kl_times_ratio=false",
        "algo.entropy_coef=0.05",
        "algo.top_entropy_quantile=0.6",
    ],
]


def trl_updates(spec, rollouts, folder, peer=GRPOTrainer, tokenizer=None, prompts="abc", **options):
    """The weights before each update on one batch, with that update's loss and gradient."""
    model, seen = plain_model(spec.model.name), []
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            seen.append(({k: v.clone() for k, v in model.state_dict().items()}, gradient_of(model)))

    def fixed(prompts, trainer):
        return {
            "prompt_ids": [prompt.ids for prompt in rollouts.prompts],
            "completion_ids": [completion.ids for completion in rollouts.completions],
            "logprobs": None,
        }

    losses = []

    class Recording(peer):
        def compute_loss(self, *args, **kwargs):
            losses.append(super().compute_loss(*args, **kwargs))
            return losses[-1]

    parts = spec.train.mini_batches
    size = len(rollouts.completions) // parts
    config = trl_config(spec, str(folder), micro_batch=size, checkpointing=False, cpu=True)
    assert config.steps_per_generation == parts
    config.gradient_accumulation_steps, config.max_steps = 1, config.max_steps * parts
    Recording(
        model,
        lambda **_: rollouts.scores.total,
        config,
        Dataset.from_dict({"prompt": list(prompts)}),
        processing_class=tokenizer,
        callbacks=[Spy()],
        **options or {"rollout_func": fixed},
    ).train()
    return [(*pair, loss.item()) for pair, loss in zip(seen, losses, strict=True)]


def objective(algo, extras):
    composed = flatten(Composer.open().spec([f"algo={algo}", *extras]).to_dict())
    return {k: v for k, v in composed.items() if k.startswith(("algo.", "rollout.temperature"))}


@pytest.mark.parametrize("extras", EXTRAS, ids=["plain", "kl-batch-truncated", "entropy"])
@pytest.mark.parametrize("algo", ["dapo", "grpo", "dr_grpo", "gspo"])
def test_loss_and_gradient_match_trl(algo, extras, tmp_path):
    changes = objective(algo, extras) | {
        "model.name": save_tiny(tmp_path / "model", tie_word_embeddings=True),
        "train.steps": 1,
        "train.updates_per_batch": 2,
        "train.max_grad_norm": 0,
        "train.lr": 2e-3,
        "train.micro_batch_tokens": 20,
        "head.chunk_tokens": 7,
        "head.k": 299,
    }
    rollouts = fixed_rollouts()
    updates = trl_updates(quick_spec(changes), rollouts, tmp_path / "trl")
    assert len(updates) == 2

    for head in ("fused", "full", "chunked", "sparse"):
        trainer, ref_logp, old_logp = (
            make_trainer(tmp_path, changes | {"head.name": head}),
            None,
            None,
        )
        if trainer.reference:
            ref_logp = trainer.updater.reference_logp(trainer.reference, rollouts)
        for weights, expected, loss in updates:
            trainer.policy.model.load_state_dict(weights)
            outcome, gradient = accumulate(trainer, rollouts, ref_logp, old_logp)
            assert outcome.loss == pytest.approx(loss, abs=1e-5)
            # The sparse head leaves out the one least likely token, by design.
            assert relative(gradient, expected) < (1e-3 if head == "sparse" else 1e-5)
            old_logp = outcome.batch.old.logp if old_logp is None else old_logp
        assert outcome.clipped_share > 0


def every_objective(*quick):
    """All twelve, of which `make test` takes those that are named."""
    return pytest.mark.parametrize(
        ("algo", "extras"),
        [
            pytest.param(
                algo, extras, id=f"{algo}-{n}", marks=() if (algo, n) in quick else pytest.mark.slow
            )
            for algo in ("dapo", "grpo", "dr_grpo", "gspo")
            for n, extras in enumerate(EXTRAS)
        ],
    )


STEPPING = {"train.steps": 1, "train.updates_per_batch": 2, "train.max_grad_norm": 0}


def assert_same_updates(trainer, rollouts, updates):
    """Each optimizer step of the train loop, from the weights that TRL had before it."""
    updater, ref_logp, clipped = trainer.updater, None, []
    if trainer.reference:
        ref_logp = updater.reference_logp(trainer.reference, rollouts)
    batch = updater.with_old_logp(rollouts, ref_logp)
    for update, (weights, expected, loss) in zip(updater.updates(), updates, strict=True):
        batch = replace(batch, update=update)
        trainer.policy.model.load_state_dict(weights)
        trainer.policy.zero_grad()
        outcome = updater.backward(batch, updater.build_objective(batch), 0.0)
        batch = replace(batch, old=outcome.old)
        assert outcome.loss == pytest.approx(loss, abs=1e-5)
        # Both are 0 where a whole mini-batch is clipped.
        assert (gradient_of(trainer.policy.model) - expected).norm() <= 1e-5 * expected.norm()
        clipped.append(outcome.clipped_share)
    assert clipped[0] == 0 < max(clipped)
    assert all(expected.any() for _, expected, _ in updates[:2])


@pytest.fixture
def unshuffled(monkeypatch):
    """TRL deals a batch's sequences to its mini-batches at random, and here they stay in order."""
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)


@every_objective(("dapo", 1), ("grpo", 2))
def test_mini_batches_match_trl(algo, extras, tmp_path, unshuffled):
    changes = objective(algo, extras) | STEPPING | {"train.mini_batches": 2, "train.lr": 2e-3}
    changes |= {"model.name": save_tiny(tmp_path / "model"), "train.micro_batch_tokens": 20}
    rollouts = fixed_rollouts()
    updates = trl_updates(quick_spec(changes), rollouts, tmp_path / "trl")
    assert len(updates) == 4
    assert_same_updates(make_trainer(tmp_path, changes), rollouts, updates)


SCRIPTS = [
    [
        [call(expression="1+2"), "3"],
        [call(expression="1/0"), f"Again. {call(expression='2*2')}", "4"],
        ["No tool."],
    ],
    [
        [f"{call(expression='5')}\n{call(expression='6')}", "11"],
        [call(expression="7"), "and so on " * 60],
        [call(expression="7"), "7"],
    ],
]


@pytest.mark.parametrize("parts", [1, pytest.param(2, marks=pytest.mark.slow)])
@every_objective(("dapo", 0))
def test_multi_turn_rollouts_match_those_of_trls_own_tool_loop(
    algo, extras, parts, tmp_path, unshuffled
):
    """Both get the same turns from the model. Each parses, calls, joins and masks for itself."""
    tokenizer = chat_tokenizer("qwen2_5")
    listing = tokenizer.apply_chat_template(as_chat("?"), tools=[calculator], tokenize=False)
    tokenizer.add_tokens(re.findall(r"system\n(.*?)<\|im_end", listing, re.S))  # for short prompts
    model = save_tiny(tmp_path / "model", eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(model)
    changes = SUMS | objective(algo, extras) | STEPPING | {"train.mini_batches": parts}
    changes |= {"model.name": model, "task.chat_template": None, "train.lr": 2e-3}
    changes |= {"train.prompts": 2, "train.group_size": 3, "train.micro_batch_tokens": 500}
    trainer = make_trainer(tmp_path, changes)
    trainer.collector.sampler = Scripted(tokenizer, SCRIPTS)
    rollouts, _ = trainer.collector.next_batch(1)
    rollouts = replace(rollouts, scores=replace(rollouts.scores, total=[1, 0.5, 0, 0.2, 0, 1]))
    scripts = [script for group in SCRIPTS for script in group]
    turns = iter([[s[n] for s in scripts if len(s) > n] for n in range(3)])

    class WithTheseTurns(GRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            return [tokenizer.encode(f"{text}<|im_end|>") for text in next(turns)], None, None

        def _generate(self, prompts):
            result = super()._generate(prompts)
            assert result[0] == [prompt.ids for prompt in rollouts.prompts]
            assert result[1] == [completion.ids for completion in rollouts.completions]
            assert result[2] == [completion.loss_mask for completion in rollouts.completions]
            return result

    prompts = [prompt.content for prompt in rollouts.prompts[::3]]
    given = rollouts, tmp_path / "trl", WithTheseTurns, tokenizer, prompts
    updates = trl_updates(trainer.spec, *given, tools=[calculator])
    assert rollouts.truncated.sum() == 1
    assert_same_updates(trainer, rollouts, updates)
