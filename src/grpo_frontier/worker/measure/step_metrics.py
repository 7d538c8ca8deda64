"""The metrics that follow from a step's rollouts and updates."""

import math
import statistics
from collections.abc import Sequence

import torch

from grpo_frontier.ops.advantages import flat_groups
from grpo_frontier.ops.objective import k3
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.types import Rollouts
from grpo_frontier.worker.update.batching import Batch
from grpo_frontier.worker.update.passes import Outcome
from grpo_frontier.worker.update.weights import sampler_mismatch


def reward_metrics(rollouts: Rollouts) -> dict[str, float]:
    """Of all that the step sampled, with the groups that dynamic sampling left out."""
    rollouts = rollouts.all_sampled
    rewards = rollouts.rewards[rollouts.rewards.isfinite()].tolist()
    metrics = {
        "reward/missing_share": 1 - len(rewards) / rollouts.rewards.numel(),
        "reward/flat_group_share": float(flat_groups(rollouts.rewards).float().mean()),
        "completion/length_mean": float(rollouts.lengths.float().mean()),
        "completion/length_min": float(rollouts.lengths.min()),
        "completion/length_max": float(rollouts.lengths.max()),
        "completion/truncated_share": float(rollouts.truncated.float().mean()),
    }
    if rewards:
        metrics |= {
            "reward/mean": statistics.fmean(rewards),
            "reward/std": statistics.pstdev(rewards),
        }
    for name, values in rollouts.scores.parts.items():
        if known := [value for value in values if value is not None and math.isfinite(value)]:
            metrics[f"reward/by_function/{name}"] = statistics.fmean(known)
    for name, logged in rollouts.scores.logged.items():
        metrics[f"reward/logged/{name}"] = statistics.fmean(logged)
    return metrics | tool_metrics(rollouts)


def tool_metrics(rollouts: Rollouts) -> dict[str, float]:
    chats = [c.conversation for c in rollouts.completions if c.conversation]
    if not chats:
        return {}
    mean = statistics.fmean
    tokens = sum(len(completion.ids) for completion in rollouts.completions)
    return {
        "tools/turns_mean": mean(sum(t["role"] != "tool" for t in c.turns) for c in chats),
        "tools/call_share": mean(chat.calls > 0 for chat in chats),
        "tools/calls": sum(chat.calls for chat in chats),
        "tools/malformed": sum(chat.malformed for chat in chats),
        "tools/exceptions": sum(chat.raised for chat in chats),
        "tools/timeouts": sum(chat.timed_out for chat in chats),
        "tools/cut_outputs": sum(chat.cut for chat in chats),
        "tools/cut_prompts": sum(chat.prompt_cut for chat in chats),
        "tools/out_of_turns_share": mean(chat.out_of_turns for chat in chats),
        "tools/output_tokens_mean": (tokens - int(rollouts.lengths.sum())) / len(chats),
    }


def policy_metrics(spec: RunSpec, batch: Batch) -> dict[str, float]:
    """Of the policy that was sampled from, once the first update has filled in its log-probs."""
    mismatch = sampler_mismatch(spec.rollout_is, batch).metrics
    metrics = {f"rollout_is/{name}": value for name, value in mismatch.items()}
    if batch.old.entropy is not None:
        metrics["entropy/mean"] = float(batch.old.entropy.mean())
    if batch.ref_logp is not None:
        metrics["kl"] = float(k3(batch.ref_logp - batch.old.logp).mean())
    return metrics


def update_metrics(outcomes: Sequence[Outcome], norms: Sequence[float]) -> dict[str, float]:
    """From the backward pass and the gradient's norm of each optimizer step."""
    first_pass = [outcome for outcome in outcomes if not outcome.epoch]
    trained = torch.stack([outcome.trained for outcome in first_pass]).any(0)
    return {
        "loss": statistics.fmean(outcome.loss for outcome in outcomes),
        "grad_norm": statistics.fmean(norms),
        "update/clipped_share": statistics.fmean(outcome.clipped_share for outcome in outcomes),
        "update/skipped_share": float((~trained).float().mean()),
        "update/largest_micro_batch": max(outcome.largest_micro_batch for outcome in first_pass),
    }
