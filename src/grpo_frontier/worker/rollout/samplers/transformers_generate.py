"""The transformers fallback: the model's own `generate` and cache, with our draws and stops."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.rollout.samplers.requests import RequestState, Stopping
from grpo_frontier.worker.rollout.samplers.sampling import choose
from grpo_frontier.worker.rollout.samplers.types import Request
from grpo_frontier.worker.types import Completion


class TransformersSampler:
    def __init__(self, policy: Policy, spec: RunSpec, stopping: Stopping) -> None:
        self._policy, self._spec, self._stopping = policy, spec.rollout, stopping
        self._slots = sizing.slots(spec.train, spec.rollout)
        self._rows = self._idle_rows = 0

    @property
    def effective(self) -> dict[str, Any]:
        return {
            "rollout.sampler": "eager",
            "rollout.attention": self._policy.model.config._attn_implementation,
            "cuda_graph.name": "none",
            "cuda_graph.captured": 0,
        }

    def sync_weights(self) -> None:
        """It runs the policy's own weights."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        states = [RequestState(request, self._stopping) for request in requests]
        # Only prompts of one length share a batch: not every architecture ignores left padding.
        by_length = sorted(states, key=lambda state: state.length)
        for same in [list(same) for _, same in itertools.groupby(by_length, lambda s: s.length)]:
            count = self.batch_size(same[0].length + max(x.request.max_new_tokens for x in same))
            for start in range(0, len(same), count):
                self._generate(same[start : start + count])
        return [state.completion() for state in states]

    def batch_size(self, longest: int) -> int:
        fitting = max(1, self._spec.cache_tokens // longest)
        return min(self._slots, fitting) if self._spec.cache_tokens else self._slots

    def release(self) -> None:
        """Its cache lasts only as long as each batch."""

    def take_metrics(self) -> dict[str, float]:
        metrics = {"rollout/padding_share": self._idle_rows / self._rows} if self._rows else {}
        self._rows = self._idle_rows = 0
        return metrics | {"cuda_graph/captured": 0}

    @torch.no_grad()
    def _generate(self, states: list[RequestState]) -> None:
        model, device = self._policy.model, self._policy.device
        spec, top_p = self._spec, states[0].request.top_p_under(self._spec)
        factors = torch.tensor([[x.inverse_temperature(spec)] for x in states], device=device)

        def force_our_choice(ids: Tensor, logits: Tensor) -> Tensor:
            noise = torch.tensor([[state.noise()] for state in states], device=device)
            chosen = choose(logits / spec.temperature, noise, spec.top_k, top_p, factors)[:, 0]
            self._rows += len(states)
            for state, row in zip(states, chosen.tolist(), strict=True):
                if state.done:
                    self._idle_rows += 1
                else:
                    state.add(*row)
            return torch.zeros_like(logits).scatter_(1, chosen[:, :1].long(), 1.0)

        def are_done(ids: Tensor, logits: Tensor, **_: Any) -> Tensor:
            return torch.tensor([state.done for state in states], device=device)

        prompts = torch.tensor([state.request.prompt for state in states], device=device)
        # generate takes whatever is not given from the saved config: penalties, beams, top-k.
        saved, model.generation_config = model.generation_config, GenerationConfig()
        # Given the last tokens as a slice, a CPU would copy a frozen 16-bit head for each row.
        hook = model.get_output_embeddings().register_forward_pre_hook(_contiguous)
        try:
            model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=max(state.request.max_new_tokens for state in states),
                logits_processor=LogitsProcessorList([force_our_choice]),
                stopping_criteria=StoppingCriteriaList([are_done]),
            )
        finally:
            model.generation_config = saved
            hook.remove()


def _contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(states.contiguous() for states in inputs)
