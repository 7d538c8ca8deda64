import pytest
import torch

from grpo_frontier.errors import is_out_of_memory
from grpo_frontier.worker.runtime.torch_settings import pin_exact_sizes
from tests.runs import run, stored

OURS = "pinned_max_cached_size_mb:256"


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="the limit came with torch 2.13")
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", OURS),
        ("max_split_size_mb:128", f"max_split_size_mb:128,{OURS}"),
        ("pinned_max_cached_size_mb:8", "pinned_max_cached_size_mb:8"),
    ],
)
def test_the_limit_on_pinned_memory_joins_the_users_allocator_settings(given, expected):
    read, write = (getattr(torch._C, f"_accelerator_{v}AllocatorSettings") for v in ("get", "set"))
    before = read()
    try:
        write(given)
        pin_exact_sizes()
        assert read() == expected
    finally:
        write(before)


def is_deterministic(completions, **_):
    """A reward that is 10 more under deterministic kernels, which leaves the advantages alone."""
    return [
        10 * torch.are_deterministic_algorithms_enabled() + n % 2 for n in range(len(completions))
    ]


def test_deterministic_reaches_torch_and_changes_no_weight_on_a_cpu(tmp_path):
    changes = {"task.name": "arithmetic", "task.max_prompt_tokens": 64, "train.checkpoint_every": 2}
    changes["task.rewards"] = [f"{__file__}:is_deterministic"]
    usual, strict = (
        run(tmp_path / str(on), changes | {"deterministic": on}) for on in (False, True)
    )
    assert [folder.curves()[1]["reward/mean"] for folder in (usual, strict)] == [0.5, 10.5]
    assert (stored(strict, "weight") == stored(usual, "weight")).all()


@pytest.mark.parametrize(
    ("cause", "is_memory"),
    [
        ("Cuda failure 2 'out of memory'", True),
        ("Failed to CUDA calloc 6291456 bytes", True),
        ("Cuda failure 1 'invalid argument'", False),
    ],
)
def test_nccl_names_a_lack_of_memory_only_in_its_last_line(cause, is_memory):
    error = torch.distributed.DistBackendError(
        "NCCL error in: NCCLUtils.hpp:275, unhandled cuda error (run with NCCL_DEBUG=INFO for "
        f"details)\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{cause}"
    )
    assert is_out_of_memory(error) == is_memory
    assert not is_out_of_memory(RuntimeError(f"A reward failed.\n{cause}"))
