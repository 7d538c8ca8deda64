"""Imported once by the server that forks the tests' workers: a second a run, and not ten."""

import functools
import gc
import importlib.util

import peft  # noqa: F401
import torch
import transformers.models.llama.modeling_llama  # noqa: F401

import grpo_frontier.worker.train  # noqa: F401
import tests.runs  # noqa: F401
from grpo_frontier.worker.engines.deepspeed_setup import import_deepspeed
from grpo_frontier.worker.model.quantized import import_bitsandbytes

import_bitsandbytes()

# DeepSpeed takes its device as it is imported, and CUDA does not survive a fork.
if not torch.cuda.device_count() and importlib.util.find_spec("deepspeed"):
    import_deepspeed(torch.device("cpu"))
    import cpuinfo
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (imported by `initialize`)

    # Describing the CPU takes a second, and DeepSpeedCPUAdam asks every time.
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    cpuinfo.get_cpu_info()

gc.freeze()  # or each full collection in a worker would walk, and so copy, all of the above
