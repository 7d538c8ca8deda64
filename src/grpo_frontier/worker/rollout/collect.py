"""From prompts to scored rollouts, with the work shared among the processes."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.rollout.samplers.native.sampler import StaticSampler
from grpo_frontier.worker.rollout.samplers.requests import Draft, Sampler, Stopping
from grpo_frontier.worker.rollout.samplers.transformers_generate import EagerSampler
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.tasks.types import Prompt, Scores, Task
from grpo_frontier.worker.types import Rollouts


class Collector:
    def __init__(
        self,
        spec: RunSpec,
        policy: Policy,
        tokenizer: Any,
        task: Task,
        world: World,
        notice: Callable[[str], None],
    ) -> None:
        self._task, self._world, self._seed = task, world, spec.seed
        self.stopping = Stopping(spec.rollout, tokenizer, policy.model, task.fixed_length)
        batch = -(-spec.train.prompts // world.size) * spec.train.group_size
        slots = min(spec.rollout.max_sequences or batch, batch)
        self.sampler: Sampler = (
            StaticSampler(policy, spec, slots, task.longest_prompt, notice)
            if policy.packed
            else EagerSampler(policy, spec.rollout, slots)
        )

    def collect(
        self, prompts: Sequence[Prompt], group_size: int, stream: str
    ) -> tuple[Rollouts, dict[str, float]]:
        """Every process gets all the rollouts. The same `stream` gives the same random draws."""

        def draft(prompt: int, member: int) -> Draft:
            noise = random.Random(f"{self._seed}/{stream}/{prompt}/{member}")
            return Draft(prompts[prompt].ids, self.stopping, noise)

        mine = self._world.share(range(len(prompts)))
        groups = [[draft(i, member) for member in range(group_size)] for i in mine]
        start = time.perf_counter()
        self.sampler.complete(groups)
        seconds = time.perf_counter() - start
        self.sampler.release()

        drafts = [draft for group in groups for draft in group]
        completions = [draft.completion() for draft in drafts]
        asked = [prompts[i] for i in mine for _ in range(group_size)]
        scores = self._task.score(asked, completions) if asked else Scores([], {})
        report = (
            completions,
            scores,
            self.sampler.take_metrics(),
            seconds,
            sum(d.kept_mass for d in drafts),
        )
        shares, scored, counted, times, masses = zip(*self._world.gather([report]), strict=True)

        rollouts = Rollouts(
            [prompt for prompt in prompts for _ in range(group_size)],
            [completion for share in shares for completion in share],
            _joined(scored),
            group_size,
        )
        tokens = int(rollouts.lengths.sum())
        metrics = {name: max(c.get(name, 0) for c in counted) for each in counted for name in each}
        metrics["rollout/tokens_per_s"] = tokens / max(times)
        metrics["rollout/kept_mass"] = sum(masses) / tokens
        return rollouts, metrics


def _joined(shares: Sequence[Scores]) -> Scores:
    joined = Scores([], {})
    for share in shares:
        joined.total.extend(share.total)
        for name, values in share.parts.items():
            joined.parts.setdefault(name, []).extend(values)
    return joined
