"""Comparing a trainer with a model that transformers or PEFT loaded."""

import torch
from peft import get_peft_model

from grpo_frontier.records import RunFolder
from grpo_frontier.worker.model.saving import save_model
from tests.models import accumulate, fixed_rollouts, gradient_of, plain_logps
from tests.tensors import relative


def assert_same_as_plain(trainer, model):
    """In training on fixed rollouts, and in sampling."""
    rollouts = fixed_rollouts()
    outcome, gradient = accumulate(trainer, rollouts)
    logp, entropy = map(torch.cat, zip(*plain_logps(model, rollouts), strict=True))
    (-outcome.objective.advantage * logp).sum().backward()
    torch.testing.assert_close(outcome.batch.old.logp.double(), logp.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        outcome.batch.old.entropy.double(), entropy.detach(), atol=1e-4, rtol=0
    )
    assert relative(gradient, gradient_of(model)) < 1e-4

    sampled, _ = trainer.collector.collect(trainer.task.prompts(0, 3), 4, "")
    expected = torch.cat([logp for logp, _ in plain_logps(model, sampled)])
    torch.testing.assert_close(sampled.sampler_logp.double(), expected.detach(), atol=1e-4, rtol=0)


def scores(trainer, policy=None):
    return trainer.updater.reference_logp(policy or trainer.policy, fixed_rollouts())


def plain_scores(model):
    return torch.cat([logp for logp, _ in plain_logps(model, fixed_rollouts())])


def train_once(trainer):
    accumulate(trainer, fixed_rollouts())
    trainer.engine.step(1e-2)


def assert_scores(model, expected, within=1e-5):
    with torch.no_grad():
        assert relative(plain_scores(model), expected) < within


def save(trainer, folder):
    """Returns the notices."""
    notices = []
    save_model(trainer.policy, trainer.source, trainer.updater.spec, folder, notices.append)
    return "\n".join(notices)


def save_adapter(folder, model, config, noise=0.1):
    """As after training: every weight that it trains has moved. Returns what it then computes."""
    torch.manual_seed(1)
    adapted = get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += noise * torch.randn_like(weight)
        adapted.save_pretrained(folder)
        return plain_scores(adapted)


def notices_of(folder):
    return "\n".join(RunFolder(folder).result().notices)
