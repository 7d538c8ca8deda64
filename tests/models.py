"""Tiny models made on the spot, and trainers around them."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpo_frontier.ops import TokenStats
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.build import Factories, assemble
from grpo_frontier.worker.model.shapes import byte_tokenizer
from grpo_frontier.worker.runtime.run_logger import RunLogger
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.types import Completion, Prompt, Rollouts, Scores
from grpo_frontier.worker.update.batching import Batch, Update

END = 256

SMALL = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}

QUICK = {
    "model.name": "tiny",
    "device": "cpu",
    "task.name": "synthetic",
    "task.max_prompt_tokens": 24,
    "task.eval_size": 0,
    "train.steps": 2,
    "train.prompts": 3,
    "train.group_size": 4,
    "train.lr": 1e-3,
    "train.save_model": False,
    "rollout.max_new_tokens": 8,
}


def quick_spec(changes=None):
    return RunSpec().with_values(QUICK | (changes or {}))


def save_tiny(folder, model_type="llama", edit=None, **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL | config))
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def plain_model(name, **options):
    """The model as transformers alone runs it."""
    return AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", **options).eval()


def make_trainer(folder, changes=None, **factories):
    spec = quick_spec(changes)
    run = RunFolder(folder)
    run.write_spec(spec)
    world = World(torch.device(spec.device))
    return assemble(spec, world, RunLogger(run, writes=True), Factories(**factories))


def fixed_rollouts(rewards=(1, 0, 0.5, 0, 1, 1, 1, 1, 0, None, 2, 0.3), group_size=4):
    """Uneven lengths, shared prefixes, a repeat, truncations, and the end id inside a prompt."""
    prompts = [[5, 6, END, 7, 8], [5, 6, 9], [20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30]]
    endings = [
        [[40, 41, END], [40, 41, END], [40, 42, 43, 44, 45, 46, 47, 48], [END]],
        [[50, END], [51, 52, 53, END], [50, 54, 55, 56, 57, END], [58, 59, END]],
        [[60, 61, 62, 63, 64, 65, 66, 67], [60, END], [68, 69, 299, END], [60, 61, 70, 71, END]],
    ]
    completions = [
        Completion(ids, [-5.0] * len(ids), "", truncated=ids[-1] != END)
        for group in endings
        for ids in group
    ]
    asked = [Prompt(ids, "") for ids in prompts for _ in range(group_size)]
    return Rollouts(asked, completions, Scores(list(rewards), {}), group_size)


def plain_logps(model, rollouts, temperature=1.0):
    """Log-probs and entropies from the model's own forward pass, one sequence at a time."""
    results = []
    for prompt, completion in zip(rollouts.prompts, rollouts.completions, strict=True):
        ids = torch.tensor([prompt.ids + completion.ids], device=model.device)
        logits = model(input_ids=ids).logits[0, len(prompt.ids) - 1 : -1].double() / temperature
        distribution = torch.distributions.Categorical(logits=logits)
        results.append((distribution.log_prob(ids[0, len(prompt.ids) :]), distribution.entropy()))
    return results


def weights_of(trainer):
    """A float32 copy of all trained weights, from their masters if they have any."""
    weights = (trainer.engine.get_state(name, "weight") for name in trainer.engine.layout)
    return torch.cat([weight.flatten().float() for weight in weights])


def gradient_of(model):
    trained = (p for _, p in sorted(model.named_parameters()) if p.requires_grad)
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained]
    )


def batch_of(trainer, rollouts, ref_logp=None, old_logp=None):
    """As a step's first update gets it, or with `old_logp` as a later one does."""
    if old_logp is None:
        return trainer.updater.with_old_logp(rollouts, ref_logp)
    return Batch(rollouts, ref_logp, TokenStats(old_logp, None), Update(on_policy=False))


def accumulate(trainer, rollouts, ref_logp=None, old_logp=None, lr=0.0):
    """What one update gives (its outcome, `batch` and `objective`), and its raw gradient."""
    trainer.policy.zero_grad()
    batch = batch_of(trainer, rollouts, ref_logp, old_logp)
    objective = trainer.updater.build_objective(batch)
    outcome = trainer.updater.backward(batch, objective, lr)
    update = SimpleNamespace(
        **vars(outcome), batch=replace(batch, old=outcome.old), objective=objective
    )
    return update, gradient_of(trainer.policy.model)
