"""Loss heads and statistics for any GRPO trainer: tensors in, tensors out."""

from grpo_frontier.ops.entropy import TokenStats
from grpo_frontier.ops.heads import head_loss, token_stats
from grpo_frontier.ops.percentiles import quantiles

__all__ = ["TokenStats", "head_loss", "quantiles", "token_stats"]
