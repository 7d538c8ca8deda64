"""The sampler seam over vLLM, with the checks that its weights are the trainer's."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

from grpo_frontier.errors import BadInput, is_out_of_memory
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.sampler import cannot_honour
from grpo_frontier.worker.model.policy import Policy
from grpo_frontier.worker.rollout.samplers.requests import RequestState, Stopping
from grpo_frontier.worker.rollout.samplers.types import Request
from grpo_frontier.worker.rollout.samplers.vllm import arguments, truncation, weights
from grpo_frontier.worker.rollout.samplers.vllm.engine import Engine
from grpo_frontier.worker.runtime.machine import MIB
from grpo_frontier.worker.types import Completion, MicroBatch

_CHECKED_PROMPT, _CHECKED_TOKENS = 4, 16
# In nats. Rounding stays far below these, and a weight in the wrong place goes far above.
# On a GPU, its Triton kernels multiply float32 in TF32, which has 3 bits more than bfloat16.
_MOST_GAP_FLOAT32, _MOST_GAP_TF32, _MOST_GAP_ROUNDED = 0.01, 0.1, 0.5


class StaleWeights(RuntimeError):
    """vLLM would not sample from the policy that is being trained."""


@contextmanager
def _as_refusal(spec: RunSpec) -> Iterator[None]:
    """Until it has sampled once, a failure of vLLM means that it cannot take this model."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, BadInput):
            raise
        traceback.print_exc()  # for the run's log
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise BadInput(
            f"sampler=vllm cannot run model.name={spec.model.name} with these settings: {cause}. "
            "Use sampler=native."
        ) from error


def sizes_of(policy: Policy, spec: RunSpec, longest_prompt: int) -> arguments.Sizes:
    total = psutil.virtual_memory().total // spec.train.processes
    if policy.on_cuda:
        total = torch.cuda.get_device_properties(policy.device).total_memory
    held = sum(getattr(w, "ds_numel", w.numel()) * w.itemsize for w in policy.parameters())
    config = policy.model.config.get_text_config()
    return arguments.Sizes(config, held, longest_prompt, policy.on_cuda, total)


class VllmSampler:
    def __init__(
        self, policy: Policy, spec: RunSpec, stopping: Stopping, longest_prompt: int
    ) -> None:
        if policy.origin.is_quantized:
            raise cannot_honour("A quantised checkpoint", "is given plain weights")
        self._policy, self._spec, self._stopping = policy, spec, stopping
        self._arguments = arguments.engine_arguments(spec, sizes_of(policy, spec, longest_prompt))
        config = weights.plain_config(policy.model)
        with _as_refusal(spec):
            self._engine = Engine(config, self._arguments, policy.on_cuda)
        self._engine.transform_logits(self._tempered)
        self._scale = 1.0  # of the logits
        self._kept: list[Tensor] = []  # by top-k and top-p, for each row of logits
        self._sync_s, self._has_synced = 0.0, False
        self._engine.sleep()

    @property
    def effective(self) -> dict[str, Any]:
        given, (decodes, prefills) = self._arguments, arguments.capture_sizes(self._spec)
        layers = (x for x in self._engine.model.modules() if hasattr(x, "get_attn_backend"))
        kernels = {layer.get_attn_backend().get_name().lower() for layer in layers}
        return {
            "rollout.sampler": "vllm",
            "rollout.attention": " ".join(sorted(kernels)),
            "rollout.max_sequences": given["max_num_seqs"],
            "rollout.keep_cache": not given["enable_sleep_mode"],
            "sampler.version": self._engine.version,
            "sampler.cache_mib": round(given["kv_cache_memory_bytes"] / MIB, 1),
            "cuda_graph.planned": " ".join(
                [*(f"d{n}" for n in decodes), *(f"t{n}" for n in prefills)]
            ),
        }

    def sync_weights(self) -> None:
        start = time.perf_counter()
        with nullcontext() if self._has_synced else _as_refusal(self._spec):
            self._sync()
        self._sync_s, self._has_synced = self._sync_s + time.perf_counter() - start, True

    @torch.no_grad()
    def _sync(self) -> None:
        sent: dict[str, Tensor] = {}

        def counted() -> Iterator[tuple[str, Tensor]]:
            for name, weight in weights.plain_weights(self._policy.model):
                sent[name] = weights.checksum(weight)
                yield name, weight

        stream = counted()
        self._engine.load(stream)
        for _ in stream:  # whatever it did not take must count too
            pass
        if problem := self._checksum_problem(sent) or self._logp_problem():
            raise StaleWeights(f"After it was given the trainer's weights, vLLM {problem}.")

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        states = [RequestState(request, self._stopping) for request in requests]
        for temperature in dict.fromkeys(request.temperature for request in requests):
            self._sample([state for state in states if state.request.temperature == temperature])
        return [state.completion() for state in states]

    def release(self) -> None:
        self._engine.sleep()

    def take_metrics(self) -> dict[str, float]:
        seconds, self._sync_s = self._sync_s, 0.0
        planned = sum(map(len, arguments.capture_sizes(self._spec)))
        # vLLM does not start unless it has captured every planned graph.
        captured = 0 if self._arguments["enforce_eager"] else planned
        graphs = {"cuda_graph/planned": planned, "cuda_graph/captured": captured}
        return graphs | {"rollout/sync_s": seconds}

    def _sample(self, states: list[RequestState]) -> None:
        """Stop strings are looked for here, by the rule of every sampler, so vLLM sees no text."""
        rollout = self._spec.rollout
        ends = {i for i in self._stopping.end_ids if self._stopping.is_finished([i], 2)}
        self._scale, self._kept = states[0].inverse_temperature(rollout) / rollout.temperature, []
        prompts = [state.request.prompt for state in states]
        settings = [arguments.sampling_arguments(s.request, rollout, ends) for s in states]
        for number, new in self._engine.run(prompts, settings, streams=bool(rollout.stop)):
            state = states[number]
            for token, logps in zip(new.token_ids, new.logprobs, strict=True):
                if not state.done:
                    state.add(token, logps[token].logprob, 1.0)
            if state.done and new.finish_reason is None:
                self._engine.stop(number)
        if unfinished := sum(not state.done for state in states):
            raise RuntimeError(f"vLLM ended {unfinished} completions before their time.")
        # On a GPU this includes a row past each completion's end, as vLLM schedules a step ahead.
        mean = torch.cat(self._kept).mean().item() if self._kept else 1.0
        for state in states:  # only the batch's mean is known, and only that is reported
            state.kept_mass *= mean

    def _tempered(self, logits: Tensor) -> Tensor:
        """vLLM's raw log-probs are then at the temperature, and before top-k and top-p."""
        if self._scale != 1:
            logits = logits.float()
            logits = (logits - logits.amax(1, keepdim=True)).mul_(self._scale)
        if (rollout := self._spec.rollout).top_k or rollout.top_p < 1:
            self._kept.append(truncation.kept_mass(logits, rollout))
        return logits

    def _checksum_problem(self, sent: dict[str, Tensor]) -> str | None:
        dtype = getattr(torch, self._spec.model.dtype)  # vLLM widens a few, such as routers
        held = [weights.checksum(w.to(dtype)) for w in self._engine.model.parameters()]
        is_same = weights.agree(
            list(sent.values()), held, sent[weights.head_name(self._policy.model)]
        )
        return None if is_same else "holds weights with another checksum"

    def _logp_problem(self) -> str | None:
        """The checksum cannot see a weight in the wrong place, or a stale copy made from one."""
        length = min(_CHECKED_PROMPT, self._arguments["max_model_len"] - 1)
        prompt, temperature = list(range(100, 100 + length)), self._spec.rollout.temperature
        self._scale = 1.0
        ask = {
            "max_tokens": 1,
            "temperature": 0.0,
            "logprobs": _CHECKED_TOKENS,
            "detokenize": False,
        }
        ((_, answer),) = self._engine.run([prompt], [ask], streams=False)
        theirs = {token: entry.logprob for token, entry in answer.logprobs[0].items()}
        last = MicroBatch([prompt], [[length - 1]], [0], torch.arange(1), length)
        logits = self._policy.logits(self._policy.features(last)[0])[0] * temperature
        ours = logits.log_softmax(0).cpu()
        gap = (ours[list(theirs)] - torch.tensor(list(theirs.values()))).abs().mean().item()
        is_exact = self._spec.model.dtype == "float32" and self._spec.rollout.cache_dtype == "same"
        exact_gap = _MOST_GAP_TF32 if self._policy.on_cuda else _MOST_GAP_FLOAT32
        if gap <= (exact_gap if is_exact else _MOST_GAP_ROUNDED) or ours.isnan().any():
            return None  # a model that has diverged is reported as that, by its first token
        return f"gives log-probs that are {gap:.2g} from the trainer's"
