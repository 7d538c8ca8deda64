"""On fixed rollouts, the loss and the raw gradient are those of TRL's own trainer."""

import pytest
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOTrainer

from benchmarks.trl_peer import trl_config
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.spec import flatten
from grpo_frontier.worker.model.shapes import byte_tokenizer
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


def trl_updates(spec, rollouts, folder):
    """The weights before each of two updates on one batch, with that update's loss and gradient."""
    model, seen = plain_model(spec.model.name), []
    tokenizer = byte_tokenizer()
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

    class Recording(GRPOTrainer):
        def compute_loss(self, *args, **kwargs):
            losses.append(super().compute_loss(*args, **kwargs))
            return losses[-1]

    Recording(
        model,
        lambda **_: rollouts.scores.total,
        trl_config(spec, str(folder), micro_batch=12, checkpointing=False, cpu=True),
        Dataset.from_dict({"prompt": ["a", "b", "c"]}),
        processing_class=tokenizer,
        rollout_func=fixed,
        callbacks=[Spy()],
    ).train()
    return [(*pair, loss.item()) for pair, loss in zip(seen, losses, strict=True)]


@pytest.mark.parametrize("extras", EXTRAS, ids=["plain", "kl-batch-truncated", "entropy"])
@pytest.mark.parametrize("algo", ["dapo", "grpo", "dr_grpo", "gspo"])
def test_loss_and_gradient_match_trl(algo, extras, tmp_path):
    composed = flatten(Composer.open().spec([f"algo={algo}", *extras]).to_dict())
    changes = {k: v for k, v in composed.items() if k.startswith(("algo.", "rollout.temperature"))}
    changes |= {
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
            with trainer.reference() as reference:
                ref_logp = trainer.updater.reference_logp(reference, rollouts)
        for weights, expected, loss in updates:
            trainer.policy.model.load_state_dict(weights)
            outcome, gradient = accumulate(trainer, rollouts, ref_logp, old_logp)
            assert outcome.loss == pytest.approx(loss, abs=1e-5)
            # The sparse head leaves out the one least likely token, by design.
            assert relative(gradient, expected) < (1e-3 if head == "sparse" else 1e-5)
            old_logp = outcome.batch.old.logp if old_logp is None else old_logp
        assert outcome.clipped_share > 0
