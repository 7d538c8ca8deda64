"""Imported once by the server that forks these tests' workers."""

from grpo_frontier.worker.rollout.samplers.vllm.engine import import_vllm

import_vllm(on_cuda=False).LLM  # noqa: B018 (it is imported on first use)
import vllm.model_executor.models.llama  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402, F401
