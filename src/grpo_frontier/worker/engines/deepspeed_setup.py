"""Importing DeepSpeed for a device, building its CPU optimizer, and writing its config."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.spec import RunSpec


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    # ninja lies beside this interpreter, in an environment that nobody may have activated.
    os.environ["PATH"] = os.pathsep.join(
        [os.environ.get("PATH", ""), str(Path(sys.executable).parent)]
    )
    try:
        import deepspeed
    except ImportError as error:
        raise BadInput(
            f"DeepSpeed cannot be imported ({error}). It needs Linux; without it, use "
            "offload=none, host or disk, and train.processes=1."
        ) from error
    # Its shared-memory collectives take two minutes to compile on any CPU start; gloo does as well.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def limit_free_memory(gib: float) -> None:
    """Have DeepSpeed see a card of that size.

    ZeRO-1 and 2 copy all weights on the device if it has room for them, and else go through the
    host. They ask the driver, which knows nothing of the allocator's cap.
    """
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    on_the_card = accelerator.available_memory

    def available_memory(device_index: int | None = None) -> int:
        in_budget = int(gib * 2**30) - accelerator.memory_reserved(device_index)
        return int(max(0, min(on_the_card(device_index), in_budget)))

    accelerator.available_memory = available_memory


def as_cpu_adam(adamw: torch.optim.Optimizer, notice: Callable[[str], None]) -> Any:
    """DeepSpeed's faster stand-in for torch's AdamW on the host."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    if not isinstance(adamw, torch.optim.AdamW):
        raise BadInput(f"offload.cpu_adam replaces AdamW only, and not {type(adamw).__name__}.")
    _build_cpu_adam(notice)
    settings = {name: adamw.defaults[name] for name in ("betas", "eps", "weight_decay")}
    return DeepSpeedCPUAdam(adamw.param_groups[0]["params"], adamw_mode=True, **settings)


def _build_cpu_adam(notice: Callable[[str], None]) -> None:
    import deepspeed
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from torch.utils.cpp_extension import _get_build_directory

    folder = Path(_get_build_directory("cpu_adam", verbose=False))
    # torch's own lock is a file that outlives a killed build and hangs the next. Ours dies with
    # its process, so while we hold it, torch's can only be stale.
    with FileLock(folder / "grpo-frontier.lock"):
        (folder / "lock").unlink(missing_ok=True)
        built = folder / "grpo-frontier.built"
        # Every environment shares the folder, and rebuilds in it when another has built there.
        builder = f"{deepspeed.__file__} {deepspeed.__version__} {torch.__version__}"
        if not built.exists() or built.read_text() != builder:
            built.unlink(missing_ok=True)
            (folder / "cpu_adam.so").unlink(missing_ok=True)  # it may be half written
            notice("Compiling DeepSpeedCPUAdam. This takes a minute or two, and only once.")
        try:
            CPUAdamBuilder().load()
        except Exception as error:  # compilers, ninja and CUDA checks each raise their own
            raise BadInput(
                f"DeepSpeedCPUAdam did not compile ({first_line(error)}). Install a C++ compiler, "
                "or use torch's AdamW: offload.cpu_adam=false offload.force_ds_cpu_optimizer=false."
            ) from error
        built.write_text(builder)


def deepspeed_config(spec: RunSpec, stage: int, device: torch.device) -> dict[str, Any]:
    offload = spec.offload
    host = {"device": "cpu", "pin_memory": offload.pin_memory and device.type == "cuda"}
    reduced, gathered = (
        mib * 2**20 // 4 for mib in (offload.reduce_bucket_mib, offload.gather_bucket_mib)
    )
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": reduced,
        "allgather_bucket_size": gathered,
    }
    if stage == 3:
        # By default it holds on to a billion parameters that it expects to use again soon.
        sizes = ("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance")
        zero |= {f"stage3_{name}": gathered for name in sizes} | {"sub_group_size": 4 * reduced}
    if offload.optimizer_to_cpu:
        zero["offload_optimizer"] = host
    if offload.params_to_cpu:
        zero["offload_param"] = host
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # the number of micro-batches varies by step
        "gradient_clipping": spec.train.max_grad_norm,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,  # it has not tested SGD; we have
        "zero_force_ds_cpu_optimizer": offload.force_ds_cpu_optimizer,
        "bf16": {"enabled": spec.model.dtype == "bfloat16", "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
    }
