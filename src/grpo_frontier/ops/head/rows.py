"""The two passes over a chunk of logits, in torch: statistics, then the gradient in place."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_frontier.ops.entropy import LOG_FLOOR
from grpo_frontier.ops.logit_transform import LogitTransform


@dataclass(frozen=True)
class RowStats:
    """log p = (z − shift) − log_sum. Kept apart, they lose no digits to large logits. Each [n]."""

    shift: Tensor
    log_sum: Tensor
    entropy: Tensor  # zeros when not asked for

    def __getitem__(self, rows: Tensor | slice) -> "RowStats":
        return RowStats(self.shift[rows], self.log_sum[rows], self.entropy[rows])


def block_rows(buffer: Tensor) -> int:
    """Rows to work on at a time: on a CPU, few enough to stay in cache between operations."""
    elements = 2**23 if buffer.is_cuda else 2**18
    return max(2, round(elements / buffer.shape[1]))


def statistics(buffer: Tensor, transform: LogitTransform, with_entropy: bool) -> RowStats:
    """Reduce raw outputs [n, V] of a wide type, leaving exp(z − shift) in their place."""
    shift, total, weighted = buffer.new_zeros(3, len(buffer))
    step = block_rows(buffer)
    scratch = torch.empty_like(buffer[:step])
    for start in range(0, len(buffer), step):
        rows = slice(start, start + step)
        z = transform.apply_(buffer[rows])
        torch.amax(z, 1, out=shift[rows])
        shifted = torch.sub(z, shift[rows, None], out=scratch[: len(z)]).clamp_(min=LOG_FLOOR)
        torch.sum(torch.exp(shifted, out=z), 1, out=total[rows])
        if with_entropy:
            torch.sum(shifted.mul_(z), 1, out=weighted[rows])
    log_sum = total.log()
    return RowStats(shift, log_sum, log_sum - weighted / total if with_entropy else weighted)


def gradient_(
    buffer: Tensor,
    transform: LogitTransform,
    stats: RowStats,
    d_log_sum: Tensor,
    d_entropy: Tensor | None,
) -> None:
    """Turn what `statistics` left into the raw outputs' gradient, by `dense_gradient`'s formula."""
    if d_entropy is None and not transform.softcap:
        buffer.mul_((d_log_sum * transform.inner * (-stats.log_sum).exp())[:, None])
        return
    d_entropy = torch.zeros_like(d_log_sum) if d_entropy is None else d_entropy
    per_exp = (-stats.log_sum).exp()
    base = (d_log_sum - d_entropy * (stats.entropy - stats.log_sum)) * per_exp
    per_shifted = -d_entropy * per_exp
    step = block_rows(buffer)
    for start in range(0, len(buffer), step):
        rows = slice(start, start + step)
        shifted = buffer[rows].log()
        slope = transform.slope(shifted + stats.shift[rows, None] if transform.softcap else shifted)
        buffer[rows].mul_(shifted.mul_(per_shifted[rows, None]).add_(base[rows, None]).mul_(slope))


def dense_gradient(
    raw: Tensor,
    transform: LogitTransform,
    stats: RowStats,
    d_log_sum: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    """p · (d_log_sum − d_entropy · (ln p + H)) · dz/draw, for some columns [n, m] of each row."""
    z = transform(raw)
    logp = (z - stats.shift[:, None]).clamp(min=LOG_FLOOR) - stats.log_sum[:, None]
    factor = d_log_sum[:, None]
    if d_entropy is not None:
        factor = factor - d_entropy[:, None] * (logp + stats.entropy[:, None])
    return logp.exp() * factor * transform.slope(z)


def top_columns(buffer: Tensor, k: int) -> Tensor:
    """Columns [n, k] of each row's k largest values, largest first.

    Folds each row into `depth` layers. The k largest lie under the k largest maxima across the
    layers, so two small selections replace one over the whole vocabulary.
    """
    vocab = buffer.shape[1]
    depth = math.isqrt(vocab // k) if k else 0
    if depth < 4:
        return buffer.topk(k).indices
    width = vocab // depth
    layers = torch.arange(0, depth * width, width, device=buffer.device)[:, None]
    rest = torch.arange(depth * width, vocab, device=buffer.device)
    columns = []
    for block in buffer.split(8 * block_rows(buffer)):
        maxima = block[:, : depth * width].unflatten(1, (depth, width)).amax(1)
        under = maxima.topk(k, sorted=False).indices[:, None] + layers
        candidates = torch.cat([under.flatten(1), rest.expand(len(block), -1)], 1)
        columns.append(candidates.gather(1, block.gather(1, candidates).topk(k).indices))
    return torch.cat(columns)


def compact_(buffer: Tensor, live: Tensor) -> Tensor:
    """Move the live rows to the front, copying as few as possible. Returns where each came from."""
    count = int(live.sum())
    order = torch.arange(count, device=live.device)
    holes, movers = (~live[:count]).nonzero()[:, 0], live[count:].nonzero()[:, 0] + count
    step = block_rows(buffer)
    for start in range(0, len(holes), step):
        buffer.index_copy_(0, holes[start : start + step], buffer[movers[start : start + step]])
    return order.index_copy_(0, holes, movers)
