"""Which floating-point type a run takes on a device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import ModelSpec, RunSpec
from grpo_frontier.spec.cards import AMPERE


def with_dtype_for(device: torch.device, spec: RunSpec) -> RunSpec:
    """The spec with `model.dtype=auto` replaced by what it means here."""
    # Not `is_bf16_supported`, which counts emulation.
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return with_dtype_at(capability, spec)


def with_dtype_at(capability: tuple[int, int] | None, spec: RunSpec) -> RunSpec:
    dtype = choose_dtype(spec.model, capability)
    return spec if dtype == spec.model.dtype else spec.with_values({"model.dtype": dtype})


@contextmanager
def highest_precision() -> Iterator[None]:
    """Float32 products are not rounded to TF32 or bfloat16, whatever the process has allowed.

    That rounding is larger than what the checks at load allow between two routes through a model.
    """
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    own = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # only a backend's own switch was set, and torch will not sum those up
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, own, strict=True):
            backend.fp32_precision = precision


def choose_dtype(model: ModelSpec, capability: tuple[int, int] | None) -> str:
    """For a GPU of that compute capability, or with None for a CPU."""
    if capability is None:
        automatic = "float32" if model.master_weights else "bfloat16"
    elif capability >= AMPERE:
        automatic = "bfloat16"
    elif model.dtype == "bfloat16":
        raise BadInput(
            "model.dtype=bfloat16 needs a GPU of compute capability 8.0 or more, and this one has "
            f"{capability[0]}.{capability[1]}. Use model.dtype=float16, or auto."
        )
    else:
        automatic = "float16"
    return automatic if model.dtype == "auto" else model.dtype
