"""The kernels that a run took in place of its device's fastest."""

from collections.abc import Sequence

from grpo_frontier.records import RunResult

_KEYS = ("update.attention", "rollout.attention", "head.kernel", "optimizer.kernel")
_SLOWER = {
    "cpu": {"plain", "eager"},
    "cuda": {
        "plain",
        "eager",
        "sdpa",
        "memory_efficient",
        "torch",
        "triton_attn",
        "flex_attention",
    },
}


def slower_kernels(results: Sequence[RunResult]) -> list[str]:
    """Such as `update.attention=sdpa`, for any of these runs."""
    found = (
        f"{key}={name}"
        for result in results
        for key in _KEYS
        for name in str(result.effective.get(key)).split()
        if name in _SLOWER.get(str(result.effective.get("device")), ())
    )
    return list(dict.fromkeys(found))
