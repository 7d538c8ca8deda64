"""The fused and sparse heads as autograd functions. Both hold one chunk of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpo_frontier.ops.entropy import TokenStats
from grpo_frontier.ops.head.chunk import Chunk, Recipe, live_rows
from grpo_frontier.ops.head.products import Gradients

# (logp [n], entropy [n] or None, rows [n]) -> the loss of each token [n]
TokenLoss = Callable[[Tensor, Any, Tensor], Tensor]

_ALREADY_ADDED = (
    "With weight_grad, the weight's gradient is already added and cannot be scaled now. "
    "Put the factor inside token_loss."
)


def summed(token_loss: TokenLoss, logp: Tensor, entropy: Tensor | None, rows: Tensor) -> Tensor:
    losses = token_loss(logp, entropy, rows)
    if not isinstance(losses, Tensor) or losses.shape != rows.shape:
        got = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
        raise ValueError(
            f"token_loss must return one loss per row, shape [{len(rows)}], not {got}."
        )
    return losses.sum()


def one_pass_loss(
    recipe: Recipe,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    token_loss: TokenLoss,
    weight_grad: Tensor | None = None,
) -> tuple[Tensor, TokenStats]:
    """Take each chunk's gradient while its logits are at hand, and hand it over in `backward`."""
    training = torch.is_grad_enabled()
    needed = tuple(training and t is not None and t.requires_grad for t in (hidden, weight, bias))
    gradients = Gradients(hidden, weight, bias, needed, weight_grad if needed[1] else None)
    buffer = recipe.buffer(weight, len(hidden))
    losses, parts = [], []
    for rows in recipe.split(torch.arange(len(hidden), device=hidden.device)):
        with torch.no_grad():
            chunk = Chunk(recipe, buffer, (hidden, weight, bias, targets), rows)
        parts.append(chunk.stats)
        statistics = chunk.stats.detach()
        leaves = [t.requires_grad_(any(needed)) for t in statistics.columns()[:2] if t is not None]
        losses.append(summed(token_loss, statistics.logp, statistics.entropy, rows))
        if any(needed) and losses[-1].requires_grad:
            # This small graph is kept, so that tensors which token_loss closes over learn too.
            upstream = torch.autograd.grad(losses[-1], leaves, retain_graph=True, allow_unused=True)
            with torch.no_grad():
                chunk.backward(upstream, gradients)
    loss = torch.stack(losses).sum()
    return _HandOver.apply(loss, recipe, gradients, hidden, weight, bias), TokenStats.cat(parts)


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, recipe: Recipe, gradients: Gradients, *inputs: Tensor | None
    ) -> Tensor:
        ctx.sums, ctx.is_direct = gradients.sums(), gradients.is_direct
        ctx.sync_free = recipe.sync_free
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd adopts a gradient that nothing else refers to, instead of copying it.
        sums, ctx.sums = ctx.sums, None
        if sums is None:
            raise RuntimeError(
                "The loss of a fused or sparse head can be backpropagated once. "
                "To go backward several times, build it from token_stats."
            )
        if ctx.is_direct and ctx.sync_free:
            torch._assert_async(upstream == 1, _ALREADY_ADDED)
        elif ctx.sync_free or float(upstream) != 1:
            if ctx.is_direct:
                raise RuntimeError(_ALREADY_ADDED)
            sums = tuple(total if total is None else total.mul_(upstream) for total in sums)
        return upstream, None, None, *sums


class Recomputed(torch.autograd.Function):
    """Statistics now; the logits again in `backward`, for the tokens that got any gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        recipe: Recipe,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
    ) -> tuple[Tensor | None, ...]:
        ctx.recipe = recipe
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.set_materialize_grads(False)
        buffer = recipe.buffer(weight, len(hidden))
        chunks = recipe.split(torch.arange(len(hidden), device=hidden.device))
        inputs = (hidden, weight, bias, targets)
        return TokenStats.cat([Chunk(recipe, buffer, inputs, r).stats for r in chunks]).columns()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = hidden, weight, bias, _ = ctx.saved_tensors
        gradients = Gradients(hidden, weight, bias, ctx.needs_input_grad[1:4])
        if (live := live_rows(upstream)) is not None:
            every = torch.arange(len(live), device=live.device)
            wanted = every if ctx.recipe.sync_free else every[live]
            buffer = ctx.recipe.buffer(weight, len(wanted))
            with torch.autocast(hidden.device.type, enabled=False):
                for rows in ctx.recipe.split(wanted):
                    here = tuple(g if g is None else g[rows] for g in upstream)
                    Chunk(ctx.recipe, buffer, inputs, rows).backward(here, gradients)
        return None, *gradients.sums(), None
