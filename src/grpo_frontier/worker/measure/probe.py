"""How far the run's entropy, gradient and 4-bit base are from exact, on a sample of its tokens."""

import math
import random
import statistics
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from grpo_frontier.ops import quantiles
from grpo_frontier.ops.objective import Objective, high_entropy_mask
from grpo_frontier.spec import RunSpec, TrainSpec
from grpo_frontier.worker.model.lora import adapter_off
from grpo_frontier.worker.model.nf4 import unquantized
from grpo_frontier.worker.model.policy import Head, Policy
from grpo_frontier.worker.types import Rollouts
from grpo_frontier.worker.update.batching import micro_batches

# Logits are computed in float64 for this many tokens and vocabulary entries at a time.
_ROWS = 64
_COLUMNS = 2048
_WHOLE_ROWS = 16  # tokens whose whole distributions are in float64 at a time


@dataclass
class Findings:
    """Plain lists, so that a checkpoint can hold them."""

    errors: list[float] = field(default_factory=list)  # estimate − exact, per token
    kept_masses: list[float] = field(default_factory=list)  # per token
    gradient_errors: list[float] = field(default_factory=list)  # per probe
    mask_mismatches: list[float] = field(default_factory=list)  # per probe
    quantize_kls: list[float] = field(default_factory=list)  # per token of the first probe

    def extend(self, other: "Findings") -> None:
        for name, values in vars(other).items():
            getattr(self, name).extend(values)

    def metrics(self) -> dict[str, float]:
        sizes = [abs(error) for error in self.errors]
        averaged = {
            "entropy/error_mean": sizes,
            "entropy/bias": self.errors,
            "entropy/kept_mass": self.kept_masses,
            "entropy/mask_mismatch": self.mask_mismatches,
            "gradient/error": self.gradient_errors,
            "quantize/kl": self.quantize_kls,
        }
        metrics = {name: statistics.fmean(values) for name, values in averaged.items() if values}
        if sizes:
            spread = quantiles(torch.tensor(sizes), [0.5, 0.95, 0.99, 1.0]).tolist()
            names = (f"entropy/error_{name}" for name in ("p50", "p95", "p99", "max"))
            metrics |= dict(zip(names, spread, strict=True))
        return metrics


def probe(
    policy: Policy, spec: RunSpec, rollouts: Rollouts, objective: Objective, step: int
) -> Findings:
    with torch.no_grad():
        features, targets, tokens = _sample_tokens(policy, spec, rollouts, step)
        head = policy.head()
    weight, bias = (t if t is None else t.detach() for t in (head.weight, head.bias))
    head = replace(head, weight=weight, bias=bias)
    # Before the update every ratio is 1, so a sequence's ratio has its tokens' gradient.
    objective = replace(objective[tokens], sequence=None).to(policy.device)
    # A batch with no advantage has no gradient to compare, so the probe makes some up.
    if not objective.advantage.any():
        objective = replace(objective, advantage=torch.ones_like(objective.advantage) / len(tokens))

    k = spec.entropy.k if spec.entropy.estimator in ("topk", "topk_tail") else 0
    estimates, exact, kept = [], [], []
    difference = size = 0.0
    for rows in torch.arange(len(tokens), device=policy.device).split(_ROWS):
        leaf = features[rows].requires_grad_()
        loss, stats = head.loss(leaf, targets[rows], objective[rows])
        (gradient,) = torch.autograd.grad(loss, leaf)
        entropy, mass, true_gradient = _exact(
            head, leaf.detach(), targets[rows], objective[rows], k
        )
        difference += float((gradient - true_gradient).square().sum())
        size += float(true_gradient.square().sum())
        estimates += [] if stats.entropy is None else stats.entropy.tolist()
        exact += entropy.tolist()
        kept += mass.tolist() if k else []

    errors = [estimate - truth for estimate, truth in zip(estimates, exact, strict=False)]
    # A gradient that overflowed says nothing of the head, and the loss scale will be lowered.
    is_measured = size and math.isfinite(difference)
    findings = Findings(errors, kept, [(difference / size) ** 0.5] if is_measured else [])
    if (share := spec.algo.top_entropy_quantile) < 1:
        every = torch.ones(len(exact), dtype=torch.bool)
        chosen, right = (
            high_entropy_mask(torch.tensor(h), every, share) for h in (estimates, exact)
        )
        findings.mask_mismatches.append(float((chosen ^ right).sum() / (chosen | right).sum()))
    return findings


@torch.no_grad()
def probe_quantization(policy: Policy, spec: RunSpec, rollouts: Rollouts, step: int) -> Findings:
    """Each token's KL(quantised ‖ original), with the run's adapter off."""
    findings = Findings()
    with adapter_off(policy):
        features = _sample_tokens(policy, spec, rollouts, step)[0]
        with unquantized(policy.origin.originals):
            originals = _sample_tokens(policy, spec, rollouts, step)[0]
        for pair in zip(features.split(_WHOLE_ROWS), originals.split(_WHOLE_ROWS), strict=True):
            logq, logp = (policy.logits(rows).double().log_softmax(1) for rows in pair)
            terms = logq.exp() * (logq - logp)
            findings.quantize_kls += terms.where(~logq.isneginf(), 0.0).sum(1).tolist()
    return findings


def _sample_tokens(
    policy: Policy, spec: RunSpec, rollouts: Rollouts, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Features, targets and places of tokens, drawn by a random stream of the probe's own."""
    stream = random.Random(f"{spec.seed}/probe/{step}")
    order = stream.sample(range(len(rollouts.lengths)), len(rollouts.lengths))
    count = int((rollouts.lengths[order].cumsum(0) < spec.probe.tokens).sum()) + 1
    starts = rollouts.starts
    pool = [token for i in order[:count] for token in range(starts[i], starts[i + 1])]
    wanted = torch.tensor(stream.sample(pool, min(len(pool), spec.probe.tokens)))
    parts = []
    limit = spec.train.micro_batch_tokens or TrainSpec.micro_batch_tokens
    batches = micro_batches(spec, rollouts, order[:count], limit, policy.packed, policy.can_split)
    for batch in batches:
        chosen = torch.isin(batch.tokens, wanted)
        parts.append([whole[chosen] for whole in (*policy.features(batch), batch.tokens)])
    features, targets, tokens = map(torch.cat, zip(*parts, strict=True))
    return features, targets, tokens


def _exact(
    head: Head, features: Tensor, targets: Tensor, objective: Objective, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Entropy, the top k's probability mass, and the exact loss's gradient at the features."""
    raw = features = features.double()
    if head.weight is not None:
        raw = torch.cat([features @ tile.double().T for tile in head.weight.split(_COLUMNS)], 1)
        raw = raw if head.bias is None else raw.add_(head.bias)
    entropies, masses = [], []
    for rows in torch.arange(len(raw), device=raw.device).split(8):
        leaf = raw[rows].requires_grad_()
        logp = head.transform(leaf).log_softmax(1)
        entropy = -(logp.exp() * logp.nan_to_num(neginf=0.0)).sum(1)
        loss = objective(logp.gather(1, targets[rows, None])[:, 0], entropy, rows).sum()
        raw[rows] = torch.autograd.grad(loss, leaf)[0]
        entropies.append(entropy.detach())
        masses.append(logp.detach().topk(min(k, raw.shape[1])).values.exp().sum(1))
    gradient = raw
    if head.weight is not None:
        gradient = torch.zeros_like(features)
        for part, tile in zip(raw.split(_COLUMNS, 1), head.weight.split(_COLUMNS), strict=True):
            gradient.addmm_(part, tile.double())
    return torch.cat(entropies), torch.cat(masses), gradient
