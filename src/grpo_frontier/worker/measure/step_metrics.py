"""The metrics of a step, and advice when they show that nothing can be learned."""

import math
import statistics
from collections.abc import Sequence

from grpo_frontier.ops.advantages import flat_groups
from grpo_frontier.ops.objective import k3
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.types import Rollouts
from grpo_frontier.worker.update.passes import Outcome, Plan

PATIENCE = 3  # steps in a row before advice is given: one flat batch is only chance


def reward_metrics(rollouts: Rollouts) -> dict[str, float]:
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
    return metrics


def policy_metrics(plan: Plan, outcome: Outcome) -> dict[str, float]:
    """Of the policy that was sampled from, over all completion tokens."""
    metrics = {
        "update/skipped_share": float((~outcome.trained).float().mean()),
        "update/largest_micro_batch": outcome.largest_micro_batch,
    }
    if outcome.stats.entropy is not None:
        metrics["entropy/mean"] = float(outcome.stats.entropy.mean())
    if plan.objective.ref_logp is not None:
        metrics["kl"] = float(k3(plan.objective.ref_logp - outcome.stats.logp).mean())
    return metrics


def advice(spec: RunSpec, recent: Sequence[dict[str, float]]) -> str | None:
    """What to change, given the last steps' metrics."""
    if len(recent) < min(PATIENCE, spec.train.steps):
        return None

    def always(name: str, value: float | None) -> bool:
        return all(metrics.get(name) == value for metrics in recent)

    all_flat = always("reward/flat_group_share", 1)
    if always("completion/truncated_share", 1):
        stuck = all_flat or spec.algo.mask_truncated
        return (
            f"Every completion is cut off{', so nothing is being learned' if stuck else ''}. "
            f"Raise rollout.max_new_tokens={spec.rollout.max_new_tokens}, or set rollout.stop."
        )
    if always("reward/missing_share", 1):
        return "No completion gets a reward, so nothing is being learned. Check task.rewards."
    if always("reward/std", 0) and always("reward/mean", reward := recent[0].get("reward/mean")):
        return (
            f"The reward is always {reward:g}, so nothing is being learned. Check task.rewards "
            "with `grpo-frontier preview`; if it is right, the task is too hard or already solved."
        )
    if all_flat:
        return (
            "Within each group all rewards are equal, so nothing is being learned. "
            "Raise rollout.temperature or train.group_size, or use a reward with partial credit."
        )
    return None
