"""Imported once by the server that forks the tests' workers: a second a run, and not ten."""

import importlib.util

import peft  # noqa: F401
import torch
import transformers.models.llama.modeling_llama  # noqa: F401

import grpo_frontier.worker.train  # noqa: F401
import tests.runs  # noqa: F401
from grpo_frontier.worker.engines.deepspeed_setup import import_deepspeed

# DeepSpeed takes its device as it is imported, and CUDA does not survive a fork.
if not torch.cuda.device_count() and importlib.util.find_spec("deepspeed"):
    import_deepspeed(torch.device("cpu"))
