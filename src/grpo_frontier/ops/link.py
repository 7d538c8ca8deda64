"""The released name of `LogitTransform`."""

from grpo_frontier.ops.logit_transform import LogitTransform as Link
from grpo_frontier.ops.logit_transform import wide

__all__ = ["Link", "wide"]
