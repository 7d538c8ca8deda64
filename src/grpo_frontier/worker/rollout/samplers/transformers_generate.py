"""The transformers fallback: the model's own `generate` and cache, with our draws and stops."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.rollout.samplers.requests import Draft
from grpo_frontier.worker.rollout.samplers.sampling import choose


class EagerSampler:
    def __init__(self, policy: Policy, spec: RolloutSpec, slots: int) -> None:
        self._policy, self._spec, self._slots = policy, spec, slots
        self._rows = self._idle_rows = 0

    @property
    def effective(self) -> dict[str, Any]:
        return {"rollout.sampler": "eager", "cuda_graph.name": "none", "cuda_graph.captured": 0}

    def complete(self, groups: Sequence[list[Draft]]) -> None:
        # Only prompts of one length share a batch: not every architecture ignores left padding.
        drafts = sorted(itertools.chain(*groups), key=lambda draft: draft.length)
        for same in [list(same) for _, same in itertools.groupby(drafts, lambda d: d.length)]:
            for start in range(0, len(same), self._slots):
                self._generate(same[start : start + self._slots])

    def release(self) -> None:
        """Its cache lasts only as long as each batch."""

    def take_metrics(self) -> dict[str, float]:
        metrics = {"rollout/padding_share": self._idle_rows / self._rows} if self._rows else {}
        self._rows = self._idle_rows = 0
        return metrics | {"cuda_graph/captured": 0}

    @torch.no_grad()
    def _generate(self, drafts: list[Draft]) -> None:
        model, device = self._policy.model, self._policy.device

        def force_our_choice(ids: Tensor, logits: Tensor) -> Tensor:
            noise = torch.tensor([[draft.noise()] for draft in drafts], device=device)
            chosen = choose(logits / self._spec.temperature, noise, self._spec)[:, 0]
            self._rows += len(drafts)
            for draft, row in zip(drafts, chosen.tolist(), strict=True):
                if draft.done:
                    self._idle_rows += 1
                else:
                    draft.add(*row)
            return torch.zeros_like(logits).scatter_(1, chosen[:, :1].long(), 1.0)

        def are_done(ids: Tensor, logits: Tensor, **_: Any) -> Tensor:
            return torch.tensor([draft.done for draft in drafts], device=device)

        prompts = torch.tensor([draft.prompt for draft in drafts], device=device)
        # generate takes whatever is not given from the saved config: penalties, beams, top-k.
        saved, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=self._spec.max_new_tokens,
                logits_processor=LogitsProcessorList([force_our_choice]),
                stopping_criteria=StoppingCriteriaList([are_done]),
            )
        finally:
            model.generation_config = saved
