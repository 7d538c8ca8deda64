"""From prompts to scored rollouts, with the work shared among the processes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from grpo_frontier.spec import RunSpec
from grpo_frontier.worker.rollout.dynamic import without_flat_groups
from grpo_frontier.worker.rollout.samplers import Request, Sampler
from grpo_frontier.worker.rollout.turns import take_turns
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.tasks import Task
from grpo_frontier.worker.types import Completion, Prompt, Rollouts, Scores


@dataclass(frozen=True)
class _Share:
    """This process's completions of a batch, before they are scored."""

    groups: Sequence[Prompt]  # of all processes
    group_size: int
    prompts: Sequence[Prompt]  # one for each completion
    completions: list[Completion]
    environments: Sequence[Any] = ()


@dataclass
class _Clock:
    sampling: float = 0.0
    tools: float = 0.0


@dataclass
class Collector:
    spec: RunSpec
    sampler: Sampler
    task: Task
    world: World
    cursor: int = 0  # how many training prompts have been drawn

    def next_batch(self, step: int) -> tuple[Rollouts, dict[str, float]]:
        """Rollouts of the next training prompts, and the metrics of sampling them."""
        count, size, stream = self.spec.train.prompts, self.spec.train.group_size, f"step {step}"

        def sample_round(number: int) -> Rollouts:
            prompts = self.task.prompts(self.cursor + number * count, count)
            share = self._sample(clock, prompts, size, stream, first=(number * count, 0))
            return self._score(share, step - 1)

        if self.spec.algo.dynamic_sampling:
            rounds, by_main = self.spec.algo.max_sampling_rounds, bool(self.spec.task.main_reward)
            with self._sampling() as clock:
                batch, extra = without_flat_groups(sample_round, rounds, by_main)
            metrics = self._metrics(batch.all_sampled, clock) | extra
        else:
            prompts = self.task.prompts(self.cursor, count)
            batch, metrics = self.collect(prompts, size, stream, step - 1)
        self.cursor += len(batch.all_sampled.rewards)
        return batch, metrics

    def collect(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        stream: str,
        steps_done: int = 0,
        first: tuple[int, int] = (0, 0),
        **how: Any,
    ) -> tuple[Rollouts, dict[str, float]]:
        """Every process gets all the rollouts. The same `stream` gives the same random draws.

        For a stream that is collected in parts, `first` numbers this one's first group and member.
        `how` sets the optional fields of each `Request`.
        """
        with self._sampling() as clock:
            share = self._sample(clock, prompts, group_size, stream, first, **how)
        rollouts = self._score(share, steps_done)
        return rollouts, self._metrics(rollouts, clock)

    @contextmanager
    def _sampling(self) -> Iterator[_Clock]:
        start = time.perf_counter()
        self.sampler.sync_weights()
        yield _Clock(sampling=time.perf_counter() - start)
        self.sampler.release()

    def _sample(
        self,
        clock: _Clock,
        prompts: Sequence[Prompt],
        group_size: int,
        stream: str,
        first: tuple[int, int],
        **how: Any,
    ) -> _Share:
        seeds = [f"{self.spec.seed}/{stream}/{first[0] + group}" for group in range(len(prompts))]
        limit = self.spec.rollout.max_new_tokens
        requests = [
            Request(prompts[group].ids, f"{seeds[group]}/{member}", limit, group, **how)
            for group in self.world.share(range(len(prompts)))
            for member in range(first[1], first[1] + group_size)
        ]
        asked = [prompts[request.group] for request in requests]

        def generate(requests: Sequence[Request]) -> list[Completion]:
            start = time.perf_counter()
            completions = self.sampler.generate(requests)
            clock.sampling += time.perf_counter() - start
            return completions

        if not self.spec.is_multi_turn:
            return _Share(prompts, group_size, asked, generate(requests))
        start, sampled = time.perf_counter(), clock.sampling
        episodes = self.task.begin(asked, [seeds[request.group] for request in requests])
        completions = take_turns(generate, requests, episodes)
        clock.tools += time.perf_counter() - start - (clock.sampling - sampled)
        return _Share(prompts, group_size, episodes.prompts, completions, episodes.environments)

    def _score(self, share: _Share, steps_done: int) -> Rollouts:
        scores = Scores([], {})
        if share.completions:
            given = share.prompts, share.completions, steps_done, share.environments
            scores = self.task.score(*given)
        # Each process has the rows already, and their columns may be large.
        own = [(p.ids, p.content) for p in share.prompts] if self.spec.is_multi_turn else []
        shares, scored, opened = zip(
            *self.world.gather([(share.completions, scores, own)]), strict=True
        )
        prompts = [prompt for prompt in share.groups for _ in range(share.group_size)]
        for row, (ids, content) in enumerate(pair for pairs in opened for pair in pairs):
            prompts[row] = replace(prompts[row], ids=ids, content=content)
        completions = [completion for each in shares for completion in each]
        return Rollouts(prompts, completions, Scores.concat(scored), share.group_size)

    def _metrics(self, rollouts: Rollouts, clock: _Clock) -> dict[str, float]:
        report = self.sampler.take_metrics(), clock
        counted, clocks = zip(*self.world.gather([report]), strict=True)
        tokens = int(rollouts.lengths.sum())
        metrics = {name: max(c.get(name, 0) for c in counted) for each in counted for name in each}
        metrics["rollout/tokens_per_s"] = tokens / max(each.sampling for each in clocks)
        metrics["rollout/kept_mass"] = sum(c.kept_mass for c in rollouts.completions) / tokens
        if self.spec.task.has_tools:
            metrics["tools/wait_s"] = max(each.tools for each in clocks)
        return metrics
