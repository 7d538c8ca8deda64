"""How far a 4-bit base is from its original, on the probe's tokens."""

import torch

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.measure.probe import Findings, sample_tokens
from grpo_frontier.worker.model.lora import adapter_off
from grpo_frontier.worker.model.nf4 import unquantized
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.types import Rollouts

_ROWS = 16  # tokens whose whole distributions are in float64 at a time


@torch.no_grad()
def probe_quantization(policy: Policy, spec: RunSpec, rollouts: Rollouts, step: int) -> Findings:
    """Each token's KL(quantised ‖ original), with the run's adapter off."""
    findings = Findings()
    with adapter_off(policy):
        features = sample_tokens(policy, spec, rollouts, step)[0]
        with unquantized(policy.origin.originals):
            originals = sample_tokens(policy, spec, rollouts, step)[0]
        for pair in zip(features.split(_ROWS), originals.split(_ROWS), strict=True):
            logq, logp = (policy.logits(rows).double().log_softmax(1) for rows in pair)
            terms = logq.exp() * (logq - logp)
            findings.quantize_kls += terms.where(~logq.isneginf(), 0.0).sum(1).tolist()
    return findings
