"""One chunk of tokens in the fused and sparse heads, from its logits to its gradients.

The logits are reduced to a few numbers per token: the normaliser, the exact entropy, and the raw
outputs at the top columns and the target. Autograd differentiates the estimator over those alone,
and the result is spread back over the logits in place.
"""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from grpo_frontier.ops.entropy import Estimator, entropy_of
from grpo_frontier.ops.head import rows as torch_rows
from grpo_frontier.ops.head.products import Gradients, project
from grpo_frontier.ops.logit_transform import LogitTransform, wide

_FP16_TOP = 1024.0  # float16 gradients are scaled so that the largest is about this


@dataclass(frozen=True)
class Recipe:
    transform: LogitTransform
    estimator: Estimator
    chunk_tokens: int
    sparse_k: int = 0  # 0 sends gradient through every logit
    passes: ModuleType = torch_rows  # or triton_rows
    sync_free: bool = False  # rows without gradient are not looked for

    def buffer(self, weight: Tensor, tokens: int) -> Tensor:
        dtype = wide(weight.dtype) if self.passes is torch_rows else weight.dtype
        return weight.new_empty(min(tokens, self.chunk_tokens), len(weight), dtype=dtype)

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Chunks of even size: a small last one would read the whole weight for little work."""
        return rows.tensor_split(-(-len(rows) // self.chunk_tokens)) if len(rows) else ()


class Chunk:
    def __init__(
        self,
        recipe: Recipe,
        buffer: Tensor,
        inputs: tuple[Tensor, Tensor, Tensor | None, Tensor],
        rows: Tensor,
    ) -> None:
        hidden, weight, bias, targets = inputs
        estimator = recipe.estimator
        self._recipe, self._rows = recipe, rows
        self._buffer = project(hidden[rows], weight, bias, buffer[: len(rows)])
        top = torch_rows.top_columns(self._buffer, max(estimator.top, recipe.sparse_k))
        self._columns = torch.cat([top, targets[rows, None]], 1)  # the target comes last
        self._raw = self._buffer.gather(1, self._columns).to(wide(weight.dtype))
        self._row_stats = recipe.passes.statistics(self._buffer, recipe.transform, estimator.exact)

        self._leaves = [
            tensor.detach().requires_grad_()
            for tensor in (self._raw, self._row_stats.log_sum, self._row_stats.entropy)
        ]
        raw, log_sum, entropy = self._leaves
        with torch.enable_grad():
            logp = recipe.transform(raw) - self._row_stats.shift[:, None] - log_sum[:, None]
            self._stats = estimator(logp[:, -1], entropy if estimator.exact else None, logp[:, :-1])
        # Copies, so that the statistics do not keep [n, k] tensors alive as views of them.
        self.stats = self._stats.cat([self._stats.detach()])

    def backward(self, upstream: tuple[Tensor | None, ...], into: Gradients) -> None:
        """Add the gradients, given those at `stats.columns()`. Overwrites the logits."""
        live = live_rows(upstream)
        if live is None:
            return
        count = len(live) if self._recipe.sync_free else int(live.sum())  # the chunk's one wait
        if not count:
            return
        if self._recipe.sparse_k:
            self._backward_sparse(upstream, live if count < len(live) else slice(None), into)
        else:
            self._backward_dense(upstream, live, count, into)

    def _backward_dense(
        self, upstream: tuple[Tensor | None, ...], live: Tensor, count: int, into: Gradients
    ) -> None:
        transform = self._recipe.transform
        d_raw, d_log_sum, d_entropy = _pull(self._stats.columns(), upstream, self._leaves)
        d_raw = torch.zeros_like(self._raw) if d_raw is None else d_raw
        d_log_sum = torch.zeros_like(self._raw[:, 0]) if d_log_sum is None else d_log_sum

        kept: Tensor | slice = slice(None)
        buffer = self._buffer
        if count < len(live):
            kept, buffer = torch_rows.compact_(buffer, live), buffer[:count]
        # Entropy that is only logged must not change even the gradient's last bit: over many
        # steps that would change a draw, and then the reward curve.
        used = slice(-1, None) if all(g is None for g in upstream[1:]) else slice(None)
        columns, raw, d_raw = (t[:, used][kept] for t in (self._columns, self._raw, d_raw))
        stats = self._row_stats[kept]
        in_fp16 = torch.float16 in (buffer.dtype, into.product_type)
        gain = _fp16_gain(d_raw, d_log_sum, d_entropy) if in_fp16 else 1.0
        d_raw, d_log_sum = d_raw * gain, d_log_sum[kept] * gain
        d_entropy = None if d_entropy is None else d_entropy[kept] * gain

        # At the picked columns two large terms nearly cancel, so they are added before rounding.
        # A target among the top columns appears twice, and both places get the same total.
        twice = columns[:, :-1] == columns[:, -1:]
        direct = d_raw + torch.cat(
            [twice * d_raw[:, -1:], (twice * d_raw[:, :-1]).sum(1, keepdim=True)], 1
        )
        picked = torch_rows.dense_gradient(raw, transform, stats, d_log_sum, d_entropy)
        self._recipe.passes.gradient_(buffer, transform, stats, d_log_sum, d_entropy)
        buffer.scatter_(1, columns, (picked + direct).to(buffer.dtype))
        into.add_dense(self._rows[kept], buffer, 1 / gain)

    def _backward_sparse(
        self, upstream: tuple[Tensor | None, ...], live: Tensor | slice, into: Gradients
    ) -> None:
        """The statistics' gradient if the kept logits were the whole vocabulary."""
        k, estimator = self._recipe.sparse_k, self._recipe.estimator
        columns, raw = (torch.cat([t[:, :k], t[:, -1:]], 1) for t in (self._columns, self._raw))
        twice = torch.zeros_like(columns, dtype=torch.bool)
        twice[:, :-1] = columns[:, :-1] == columns[:, -1:]
        with torch.enable_grad():
            z = self._recipe.transform(raw.requires_grad_())
            logp = z.masked_fill(twice, -torch.inf).log_softmax(1)
            if estimator.name == "topk" and estimator.top:
                entropy = entropy_of(z[:, : min(k, estimator.top)].log_softmax(1))
            else:
                entropy = entropy_of(logp)
            statistics = (logp[:, -1], entropy, entropy, entropy)
        (d_raw,) = _pull(statistics, upstream, [raw])
        assert d_raw is not None
        into.add_sparse(self._rows[live], columns[live], d_raw[live])


def live_rows(upstream: tuple[Tensor | None, ...]) -> Tensor | None:
    """Which rows receive any gradient; None if no statistic was used."""
    given = [gradient != 0 for gradient in upstream if gradient is not None]
    return torch.stack(given).any(0) if given else None


def _pull(
    outputs: tuple[Tensor | None, ...], upstream: tuple[Tensor | None, ...], leaves: list[Tensor]
) -> tuple[Tensor | None, ...]:
    pairs = [
        (o, g) for o, g in zip(outputs, upstream, strict=False) if o is not None and g is not None
    ]
    used, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(used, leaves, gradients, allow_unused=True)


def _fp16_gain(*gradients: Tensor | None) -> float:
    largest = max(float(gradient.abs().max()) for gradient in gradients if gradient is not None)
    return _FP16_TOP / max(largest, 1e-30)
