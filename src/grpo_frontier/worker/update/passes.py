"""The passes of the model over a step's rollouts: scoring them, and taking their gradient."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo_frontier.ops import TokenStats
from grpo_frontier.ops.objective import Objective
from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.engines import Engine
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.types import MicroBatch, Rollouts
from grpo_frontier.worker.update import weights
from grpo_frontier.worker.update.activations import Offload
from grpo_frontier.worker.update.batching import Batch, Update, micro_batches, updates

# Results of one or more micro-batches: where its tokens lie, their log-probs and their entropies.
_Part = tuple[Tensor, Tensor, Tensor | None]


@dataclass(frozen=True)
class Outcome:
    """Of one mini-batch's backward pass."""

    loss: float
    clipped_share: float  # of its tokens
    trained: Tensor  # which sequences had a gradient, and so took the pass
    largest_micro_batch: int  # in tokens
    epoch: int
    old: TokenStats  # the batch's own, and this pass's where the batch had none yet
    attention: set[str]  # the kernels that this process took


@dataclass(frozen=True)
class Updater:
    spec: RunSpec
    policy: Policy
    engine: Engine
    world: World
    micro_batch_tokens: int
    offload: Offload

    def reference_logp(self, reference: Policy, rollouts: Rollouts) -> Tensor:
        return self._score(reference, rollouts, range(len(rollouts.lengths)), entropy=False).logp

    def with_old_logp(self, rollouts: Rollouts, ref_logp: Tensor | None) -> Batch:
        """Score what the first update needs beforehand or will skip. It scores the rest itself."""
        batch = Batch(rollouts, ref_logp, self.unknown_stats(rollouts), next(self.updates()))
        wanted = torch.ones_like(rollouts.truncated)
        if not weights.depend_on_the_policy(self.spec):
            wanted = ~_with_gradient(rollouts, self.build_objective(batch))
        if not wanted.any():
            return batch
        return replace(batch, old=self._score(self.policy, rollouts, _indices(wanted)))

    def updates(self) -> Iterator[Update]:
        return updates(self.spec.train)

    def build_objective(self, batch: Batch) -> Objective:
        entropy = batch.old.entropy
        if self.spec.algo.top_entropy_quantile < 1 and not batch.update.on_policy:
            entropy = self._score(self.policy, batch.rollouts, _indices(batch.members)).entropy
        return weights.objective_of(self.spec, batch, entropy)

    def backward(
        self,
        batch: Batch,
        objective: Objective,
        lr: float,
        announce: Callable[[list[MicroBatch]], None] = lambda _: None,
    ) -> Outcome:
        """Give the engine the gradient."""
        rollouts, trained = batch.rollouts, _with_gradient(batch.rollouts, objective)
        mine = self.my_micro_batches(rollouts, _indices(trained))
        mine, idle = self._in_lockstep(mine) if self.engine.lockstep else (mine, [])
        announce(mine)
        self.policy.attention_taken.clear()  # of what sampling and scoring took
        for _ in self.engine.attempts(lr, len(mine) + len(idle)):
            losses, parts = self._accumulate(mine, objective)
        nothing = torch.zeros_like(objective.advantage)
        self._accumulate(
            idle, replace(objective, advantage=nothing, kl_weight=nothing, entropy_weight=None)
        )
        loss, parts = _on_cpu(losses, parts)
        stats = self.gather_stats(rollouts, parts)
        largest = max((micro_batch.size for micro_batch in mine), default=0)
        shares, sizes = zip(*self.world.gather([(loss, largest)]), strict=True)
        clipped = objective.is_clipped(stats.logp)[batch.members[rollouts.sequence_of_token]]
        share, old = float(clipped.float().mean()), _completed(batch.old, stats)
        taken = self.policy.attention_taken | {"chunks" for x in mine if x.is_split}
        attention = taken if self.policy.packed else {self.policy.model.config._attn_implementation}
        return Outcome(sum(shares), share, trained, max(sizes), batch.update.epoch, old, attention)

    def _accumulate(
        self, mine: list[MicroBatch], objective: Objective
    ) -> tuple[list[Tensor], list[_Part]]:
        losses, parts = [], []
        for micro_batch in mine:
            with self.offload():
                value, logp, entropy = self.engine.accumulate(micro_batch, objective)
            losses.append(value.detach())
            parts.append((micro_batch.tokens, logp, entropy))
        return losses, parts

    def _in_lockstep(self, mine: list[MicroBatch]) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """These, and idle ones to follow them, so that every process takes passes of one kind.

        ZeRO adds up the processes' gradients in the order in which they arrive. A split pass has
        another order than a whole one, so a pass that is split anywhere is split everywhere.
        """
        counts, splits = zip(
            *self.world.gather([(len(mine), sum(batch.is_split for batch in mine))]), strict=True
        )
        passes = sorted(mine, key=lambda batch: not batch.is_split)
        passes += [MicroBatch.of_one_token()] * (max(1, *counts) - len(mine))
        passes = [replace(batch, is_split=n < max(splits)) for n, batch in enumerate(passes)]
        return passes[: len(mine)], passes[len(mine) :]

    @torch.no_grad()
    def _score(
        self, policy: Policy, rollouts: Rollouts, sequences: Iterable[int], entropy: bool = True
    ) -> TokenStats:
        parts = []
        with policy.placement.model():
            for micro_batch in self.my_micro_batches(rollouts, list(sequences)):
                stats = policy.score(micro_batch, entropy)
                parts.append((micro_batch.tokens, stats.logp, stats.entropy))
        return self.gather_stats(rollouts, _on_cpu([], parts)[1])

    def my_micro_batches(self, rollouts: Rollouts, sequences: list[int]) -> list[MicroBatch]:
        mine, policy = self.world.share(sequences), self.policy
        return micro_batches(
            self.spec, rollouts, mine, self.micro_batch_tokens, policy.packed, policy.can_split
        )

    def gather_stats(self, rollouts: Rollouts, parts: list[_Part]) -> TokenStats:
        """Every process's parts as per-token tensors, with NaN where there is none."""
        stats = self.unknown_stats(rollouts)
        for tokens, logp, entropy in self.world.gather(parts):
            stats.logp[tokens] = logp
            if stats.entropy is not None and entropy is not None:
                stats.entropy[tokens] = entropy
        return stats

    def unknown_stats(self, rollouts: Rollouts) -> TokenStats:
        logp, entropy = torch.full((2, rollouts.starts[-1]), torch.nan)
        return TokenStats(logp, None if self.spec.entropy.name == "none" else entropy)


def _with_gradient(rollouts: Rollouts, objective: Objective) -> Tensor:
    """Which sequences have a token with a weight."""
    found = torch.zeros_like(rollouts.truncated)
    found[rollouts.sequence_of_token[objective.live()]] = True
    return found


def _completed(old: TokenStats, new: TokenStats) -> TokenStats:
    missing = old.logp.isnan()
    if old.entropy is None or new.entropy is None:
        return TokenStats(new.logp.where(missing, old.logp), old.entropy)
    return TokenStats(new.logp.where(missing, old.logp), new.entropy.where(missing, old.entropy))


def _indices(mask: Tensor) -> list[int]:
    return mask.nonzero()[:, 0].tolist()


@torch.no_grad()
def _on_cpu(losses: list[Tensor], parts: list[_Part]) -> tuple[float, list[_Part]]:
    """The losses' sum, and the parts as one. This copy is a pass's only wait for the device."""
    if not parts:
        return 0.0, []
    tokens, logps, entropies = zip(*parts, strict=True)
    known = [entropy for entropy in entropies if entropy is not None]
    values = torch.cat([*(loss[None] for loss in losses), *logps, *known]).float().cpu()
    places = torch.cat(tokens)
    logp, *entropy = values[len(losses) :].view(-1, len(places))
    return float(values[: len(losses)].double().sum()), [(places, logp, next(iter(entropy), None))]
