"""The probability that top-k and top-p leave to sample from, which vLLM does not report."""

from torch import Tensor

from grpo_frontier.spec import RolloutSpec

_TOP_TOKENS = 1024  # where these fall short of top-p, the kept mass is within 1 / 1,024 of it


def kept_mass(logits: Tensor, rollout: RolloutSpec) -> Tensor:
    """For each row, with no sort of the vocabulary and no wait for the device."""
    count = min(rollout.top_k or _TOP_TOKENS, logits.shape[1])
    top = logits.float().softmax(1).topk(count).values
    wanted = rollout.top_p * (top.sum(1) if rollout.top_k else top.new_ones(len(top)))
    is_kept = top.cumsum(1) - top < wanted[:, None]
    return (top * is_kept).sum(1).maximum(wanted)
