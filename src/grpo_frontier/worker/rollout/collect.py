"""From prompts to scored rollouts, with the work shared among the processes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.rollout.samplers import Request, Sampler
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.tasks import Task
from grpo_frontier.worker.types import Prompt, Rollouts, Scores


@dataclass
class Collector:
    spec: RunSpec
    sampler: Sampler
    task: Task
    world: World
    cursor: int = 0  # how many training prompts have been drawn

    def next_batch(self, step: int) -> tuple[Rollouts, dict[str, float]]:
        """Rollouts of the next training prompts, and the sampler's metrics."""
        prompts = self.task.prompts(self.cursor, self.spec.train.prompts)
        self.cursor += len(prompts)
        return self.collect(prompts, self.spec.train.group_size, f"step {step}", step - 1)

    def collect(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        stream: str,
        steps_done: int = 0,
        temperature: float | None = None,
        first: tuple[int, int] = (0, 0),
        repeatable: bool = False,
    ) -> tuple[Rollouts, dict[str, float]]:
        """Every process gets all the rollouts. The same `stream` gives the same random draws.

        For a stream that is collected in parts, `first` numbers this one's first group and member.
        """
        seed, limit = f"{self.spec.seed}/{stream}", self.spec.rollout.max_new_tokens
        requests = [
            Request(
                prompts[group].ids,
                f"{seed}/{first[0] + group}/{member}",
                limit,
                group,
                temperature,
                repeatable,
            )
            for group in self.world.share(range(len(prompts)))
            for member in range(first[1], first[1] + group_size)
        ]
        start = time.perf_counter()
        self.sampler.sync_weights()
        completions = self.sampler.generate(requests)
        seconds = time.perf_counter() - start
        self.sampler.release()

        asked = [prompts[request.group] for request in requests]
        scores = self.task.score(asked, completions, steps_done) if asked else Scores([], {})
        # Each process has the prompts already, and their columns may be large.
        report = (completions, scores, self.sampler.take_metrics(), seconds)
        shares, scored, counted, times = zip(*self.world.gather([report]), strict=True)
        rollouts = Rollouts(
            [prompt for prompt in prompts for _ in range(group_size)],
            [completion for share in shares for completion in share],
            Scores.concat(scored),
            group_size,
        )
        tokens = int(rollouts.lengths.sum())
        metrics = {name: max(c.get(name, 0) for c in counted) for each in counted for name in each}
        metrics["rollout/tokens_per_s"] = tokens / max(times)
        metrics["rollout/kept_mass"] = sum(c.kept_mass for c in rollouts.completions) / tokens
        return rollouts, metrics
