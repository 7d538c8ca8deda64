"""From a step's rollouts to a gradient: the passes over them, and the objective's weights."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_frontier.ops import TokenStats
from grpo_frontier.ops.advantages import group_advantages
from grpo_frontier.ops.mismatch import Mismatch, mismatch
from grpo_frontier.ops.objective import Objective, high_entropy_mask, token_weights
from grpo_frontier.spec import RunSpec, TrainSpec
from grpo_frontier.worker.engines import Engine
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.types import MicroBatch, Rollouts

# A micro-batch's results on the CPU: where its tokens lie, their log-probs and their entropies.
_Part = tuple[Tensor, Tensor, Tensor | None]


@dataclass(frozen=True)
class Plan:
    objective: Objective
    scored: TokenStats | None  # of all tokens, if the weights needed a pass beforehand


@dataclass(frozen=True)
class Outcome:
    loss: float
    stats: TokenStats  # of all tokens on a batch's first update; later, of those that were trained
    trained: Tensor  # which sequences took a backward pass
    largest_micro_batch: int  # in tokens


@dataclass(frozen=True)
class Updater:
    spec: RunSpec
    policy: Policy
    engine: Engine
    world: World

    def reference_logp(self, reference: Policy, rollouts: Rollouts) -> Tensor:
        parts = self._score(reference, rollouts, range(len(rollouts.lengths)), entropy=False)
        return self._assemble(rollouts, parts).logp

    def plan(self, rollouts: Rollouts, ref_logp: Tensor | None, old_logp: Tensor | None) -> Plan:
        """Weigh every token, over the whole batch. `old_logp` is None for its first update."""
        algo, correcting = self.spec.algo, self.spec.rollout_is.level != "none"
        scored = None
        if algo.top_entropy_quantile < 1 or (correcting and old_logp is None):
            with self.engine.whole_weights():
                parts = self._score(self.policy, rollouts, range(len(rollouts.lengths)))
            scored = self._assemble(rollouts, parts)

        sequence = rollouts.sequence_of_token
        active = ~(rollouts.truncated & algo.mask_truncated)
        weight = token_weights(
            rollouts.lengths, active, algo.normalize, self.spec.rollout.max_new_tokens
        )
        kept = active[sequence]
        if scored and scored.entropy is not None and algo.top_entropy_quantile < 1:
            kept = high_entropy_mask(scored.entropy, kept, algo.top_entropy_quantile)
        advantage = group_advantages(rollouts.rewards, algo.scale_rewards).flatten()[sequence]
        sampled_from = scored.logp if scored and old_logp is None else old_logp
        if correcting and sampled_from is not None:
            advantage = advantage * self.mismatch(rollouts, sampled_from).weights

        objective = Objective(
            advantage=advantage * weight * kept,
            kl_weight=algo.beta * weight,
            entropy_weight=algo.entropy_coef * kept / kept.sum().clamp(min=1)
            if algo.entropy_coef
            else None,
            old_logp=old_logp,
            ref_logp=ref_logp,
            sequence=sequence if algo.ratio == "sequence" else None,
            clip_low=algo.clip_low,
            clip_high=algo.clip_high,
            kl_times_ratio=algo.kl_times_ratio,
        )
        return Plan(objective, scored)

    def accumulate(self, rollouts: Rollouts, plan: Plan) -> Outcome:
        """Leave the batch's gradient in the engine."""
        objective = plan.objective
        trained = torch.zeros_like(rollouts.truncated)
        trained[rollouts.sequence_of_token[objective.live()]] = True
        parts: list[_Part] = []
        # Sequences without a gradient get no backward pass, but every metric still covers them.
        if objective.old_logp is None and plan.scored is None and not trained.all():
            with self.engine.whole_weights():
                parts = self._score(self.policy, rollouts, (~trained).nonzero()[:, 0].tolist())

        batches = self._micro_batches(rollouts, trained.nonzero()[:, 0].tolist())
        loss = 0.0
        with self._activation_offload():
            for batch in batches:
                value, logp, entropy = self.engine.accumulate(batch, objective)
                loss += float(value.detach())
                parts.append(_on_cpu(batch, logp, entropy))
        if self.engine.lockstep:
            nothing = torch.zeros_like(objective.advantage)
            idle = replace(objective, advantage=nothing, kl_weight=nothing, entropy_weight=None)
            for _ in range(max(1, *self.world.gather([len(batches)])) - len(batches)):
                self.engine.accumulate(rollouts.micro_batch([int(rollouts.lengths.argmin())]), idle)
        stats = self._assemble(rollouts, parts)
        largest = max((batch.size(self.policy.packed) for batch in batches), default=0)
        losses, sizes = zip(*self.world.gather([(loss, largest)]), strict=True)
        return Outcome(sum(losses), plan.scored or stats, trained, max(sizes))

    def mismatch(self, rollouts: Rollouts, trainer_logp: Tensor) -> Mismatch:
        spec = self.spec.rollout_is
        return mismatch(
            trainer_logp,
            rollouts.sampler_logp,
            rollouts.lengths,
            level="token" if spec.level == "none" else spec.level,
            mode="truncate" if spec.level == "none" else spec.mode,
            threshold=spec.threshold,
            veto=spec.veto,
        )

    @torch.no_grad()
    def _score(
        self, policy: Policy, rollouts: Rollouts, sequences: Iterable[int], entropy: bool = True
    ) -> list[_Part]:
        head = policy.head() if entropy else policy.head().without_entropy()
        parts = []
        for batch in self._micro_batches(rollouts, list(sequences)):
            stats = head.stats(*policy.features(batch))
            parts.append(_on_cpu(batch, stats.logp, stats.entropy))
        return parts

    def _micro_batches(self, rollouts: Rollouts, sequences: list[int]) -> list[MicroBatch]:
        budget = self.spec.train.micro_batch_tokens
        return rollouts.micro_batches(self.world.share(sequences), budget, self.policy.packed)

    def _assemble(self, rollouts: Rollouts, parts: list[_Part]) -> TokenStats:
        logp, entropy = torch.full((2, int(rollouts.lengths.sum())), torch.nan)
        has_entropy = False
        for tokens, part_logp, part_entropy in self.world.gather(parts):
            logp[tokens] = part_logp
            if part_entropy is not None:
                entropy[tokens], has_entropy = part_entropy, True
        return TokenStats(logp, entropy if has_entropy else None)

    def _activation_offload(self) -> AbstractContextManager[object]:
        if not (self.spec.offload.activations and self.world.device.type == "cuda"):
            return nullcontext()
        return saved_on_host(self.spec.offload.pin_memory)


def saved_on_host(pin_memory: bool) -> AbstractContextManager[object]:
    """Like torch's `save_on_cpu`, but weights stay put: copying them would free nothing."""

    def pack(tensor: Tensor) -> tuple[torch.device, Tensor]:
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
        # A broadcast, such as attention's mask, would grow, and lose the alignment that it needs.
        if is_weight or 0 in tensor.stride():
            return tensor.device, tensor
        host = torch.empty_like(tensor, device="cpu", pin_memory=pin_memory)
        return tensor.device, host.copy_(tensor.detach(), non_blocking=pin_memory)

    def unpack(packed: tuple[torch.device, Tensor]) -> Tensor:
        return packed[1].to(packed[0], non_blocking=pin_memory)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def learning_rate(train: TrainSpec, step: int) -> float:
    """For a step from 1. The warm-up ends at `lr`, and a decay stops one step short of 0."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.lr * shares[train.schedule]


def _on_cpu(batch: MicroBatch, logp: Tensor, entropy: Tensor | None) -> _Part:
    return batch.tokens, logp.detach().cpu(), None if entropy is None else entropy.detach().cpu()
