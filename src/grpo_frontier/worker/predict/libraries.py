"""Stand-ins for what torch and other libraries would do to a GPU or a disk, during a trace.

This is the only place where the predictor replaces another program's attributes. The trainer's
own parts are handed to it, through `build.Factories`.
"""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.attention.bias
import transformers.modeling_utils
from torch import Tensor

from grpo_frontier.spec.prediction import CACHE
from grpo_frontier.worker.predict.fake_tensors import GPU, HOST
from grpo_frontier.worker.predict.gpu_kernels import GpuKernels
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.runtime import machine


def nothing(*args: Any, **kwargs: Any) -> None:
    """In place of reading, writing, or a kernel that works in place."""


class StandIns(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        """Fails at once if the library has no such name, so none silently stops taking effect."""
        getattr(owner, name)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def for_a_short_run(self, with_deepspeed: bool) -> None:
        self.set(gc, "freeze", nothing)  # or the run's objects would never be collected
        if with_deepspeed:
            self.set(dist.ProcessGroup, "set_timeout", nothing)
        elif "deepspeed" not in sys.modules:
            machine.keep_out("deepspeed")
            self.callback(sys.modules.pop, "deepspeed")

    def for_fake_tensors(self, trace: Trace) -> None:
        def save_file(
            tensors: dict[str, Tensor], file: str | Path, *_: Any, **options: Any
        ) -> None:
            on_host = [tensor.cpu() for tensor in tensors.values()]  # safetensors holds them all
            Path(file).touch()
            del on_host

        self.set(safetensors.torch, "save_file", save_file)
        self.set(transformers.modeling_utils, "safe_save_file", save_file)
        self.set(os, "pwrite", lambda file, data, offset: len(data))  # for scratch files
        self.set(os, "preadv", lambda file, buffers, offset: len(buffers[0]))
        self.set(transformers.Cache, "update", trace.labelling(CACHE, transformers.Cache.update))

    def for_a_gpu(self, kernels: GpuKernels) -> None:
        self.set(Tensor, "is_cuda", property(lambda tensor: tensor.device == GPU))
        self.set(Tensor, "is_cpu", property(lambda tensor: tensor.device == HOST))
        self.set(Tensor, "pin_memory", Tensor.clone)
        self.set(Tensor, "__deepcopy__", lambda tensor, memo: tensor.detach().clone())
        self.set(torch.cuda, "get_device_capability", lambda device=None: kernels.card.capability)
        self.set(torch.nn.attention.bias, "causal_lower_right", _causal_bias)
        self.set(torch.backends.cuda, "SDPAParams", lambda *arguments: arguments)
        self.set(
            torch.backends.cuda,
            "can_use_flash_attention",
            lambda given: kernels.has_flash(given[0].dtype, given[1].shape[3], given[2].shape[3]),
        )

    def for_deepspeed_on_a_gpu(self, free_bytes: Callable[[], int]) -> None:
        from deepspeed.accelerator import get_accelerator

        accelerator = get_accelerator()
        self.set(Tensor, "__repr__", lambda tensor: "tensor")  # it logs some, which reads them
        self.set(accelerator, "current_device_name", lambda: str(GPU))
        self.set(
            accelerator, "device_name", lambda index=None: str(GPU.type if index is None else GPU)
        )
        self.set(accelerator, "on_accelerator", lambda tensor: tensor.device == GPU)
        self.set(accelerator, "available_memory", lambda index=None: free_bytes())


def _causal_bias(queries: int, keys: int) -> Tensor:
    """CUDA's kernels take it as a flag, so it holds no memory. It is no plain tensor either."""
    return torch.nn.Parameter(torch.zeros((), device=GPU).expand(queries, keys), False)
