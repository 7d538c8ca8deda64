"""From rewards to the weight of each token in the loss. No model is run here."""

from torch import Tensor

from grpo_frontier.ops.advantages import group_advantages
from grpo_frontier.ops.mismatch import Mismatch, mismatch
from grpo_frontier.ops.objective import Objective, high_entropy_mask, token_weights
from grpo_frontier.spec import RolloutIsSpec, RunSpec
from grpo_frontier.worker.update.batching import Batch


def depend_on_the_policy(spec: RunSpec) -> bool:
    """Whether every token must be scored before any can be weighed."""
    return spec.algo.top_entropy_quantile < 1 or spec.rollout_is.level != "none"


def objective_of(spec: RunSpec, batch: Batch, entropy: Tensor | None) -> Objective:
    """Weigh every token over the whole batch. `entropy` is read for `top_entropy_quantile` only.

    A mini-batch keeps its own tokens' weights, times the number of mini-batches, as in TRL.
    """
    algo, rollouts = spec.algo, batch.rollouts
    sequence = rollouts.sequence_of_token
    active = ~(rollouts.truncated & algo.mask_truncated)
    weight = token_weights(rollouts.lengths, active, algo.normalize, spec.rollout.max_new_tokens)
    if batch.update.sequences is not None:
        active = active & batch.members
        weight = weight * active[sequence] * spec.train.mini_batches
    kept = active[sequence]
    if entropy is not None and algo.top_entropy_quantile < 1:
        kept = high_entropy_mask(entropy, kept, algo.top_entropy_quantile)
    advantage = group_advantages(rollouts.rewards, algo.scale_rewards).flatten()[sequence]
    if spec.rollout_is.level != "none":
        advantage = advantage * sampler_mismatch(spec.rollout_is, batch).weights
    bonus = algo.entropy_coef * kept / kept.sum().clamp(min=1) if algo.entropy_coef else None
    return Objective(
        advantage=advantage * weight * kept,
        kl_weight=algo.beta * weight,
        entropy_weight=bonus,
        old_logp=None if batch.update.on_policy else batch.old.logp,
        ref_logp=batch.ref_logp,
        sequence=sequence if algo.ratio == "sequence" else None,
        clip_low=algo.clip_low,
        clip_high=algo.clip_high,
        kl_times_ratio=algo.kl_times_ratio,
    )


def sampler_mismatch(spec: RolloutIsSpec, batch: Batch) -> Mismatch:
    """The trainer's old log-probs against the sampler's."""
    return mismatch(
        batch.old.logp,
        batch.rollouts.sampler_logp,
        batch.rollouts.lengths,
        level="token" if spec.level == "none" else spec.level,
        mode="truncate" if spec.level == "none" else spec.mode,
        threshold=spec.threshold,
        veto=spec.veto,
    )
