"""The heads' public face: from final hidden states to log-probs, entropy and loss."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from grpo_frontier.ops.entropy import Estimator, TokenStats, entropy_of
from grpo_frontier.ops.head import backend
from grpo_frontier.ops.head.chunk import Recipe
from grpo_frontier.ops.head.fused import Recomputed, TokenLoss, one_pass_loss, summed
from grpo_frontier.ops.logit_transform import LogitTransform, wide
from grpo_frontier.ops.widening import linear

HEADS = ("fused", "full", "chunked", "sparse")


class HeadOptions(TypedDict, total=False):
    """The keywords of `token_stats` and `head_loss`.

    Inputs may be float32, bfloat16 or float16, and autocast is obeyed. Statistics and the sums of
    gradients are float32 in every case.
    """

    head: str  # fused (default), full, chunked or sparse
    entropy: str  # exact (default), topk, topk_tail or none
    k: int  # logits that topk and topk_tail read (256); 0, or the whole vocabulary, is exact
    temperature: float  # divides the logits last (1)
    bias: Tensor | None  # [V], added to hidden · weightᵀ
    logit_scale: float  # multiplies that sum (1)
    softcap: float | None  # then z becomes softcap · tanh(z / softcap)
    chunk_tokens: int | None  # tokens whose logits exist at once; by default, chosen for the device
    sync_free: bool  # never wait for the device, and so skip no token's gradient (False)
    head_k: int  # top logits that carry the sparse head's gradient (256); 0 is all of them
    passes: ModuleType | None  # internal: the kernels; by default, the fastest that run here


def token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor, **options: Unpack[HeadOptions]
) -> TokenStats:
    """Differentiable statistics of `targets` [N], from `hidden` [N, H] and `weight` [V, H].

    The fused and sparse heads keep no logits, and compute them again in the backward pass. Where
    each token's loss depends on that token alone, `head_loss` saves that product.
    """
    call = _prepare(hidden, weight, targets, **options)
    with call.without_autocast():
        return call.stats()


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_loss: TokenLoss,
    *,
    weight_grad: Tensor | None = None,
    **options: Unpack[HeadOptions],
) -> tuple[Tensor, TokenStats]:
    """The sum of `token_loss(logp, entropy, rows)` over all tokens, and their detached statistics.

    `token_loss` is called once per chunk, with `rows` indexing that chunk's tokens, and returns
    one loss for each. The fused and sparse heads do the work of the backward pass right away, and
    skip it for tokens whose gradient is zero. Given `weight_grad` [V, H], such as `weight.grad`,
    those two add the weight's gradient to it directly, which saves a temporary of that size.
    """
    call = _prepare(hidden, weight, targets, **options)
    if weight_grad is not None and (
        weight_grad.shape != weight.shape or weight_grad.dtype != wide(call.inputs[1].dtype)
    ):
        raise ValueError(f"weight_grad must be {wide(weight.dtype)} of shape {list(weight.shape)}.")
    with call.without_autocast():
        if call.is_plain:
            stats = call.stats()
            rows = torch.arange(len(targets), device=targets.device)
            return summed(token_loss, stats.logp, stats.entropy, rows), stats.detach()
        return one_pass_loss(call.recipe, *call.inputs, token_loss, weight_grad)


def logit_stats(
    raw: Tensor, targets: Tensor, transform: LogitTransform, estimator: Estimator
) -> TokenStats:
    """The same under ordinary autograd, from outputs [N, V] that `transform` makes logits."""
    logp = transform(raw).log_softmax(-1)
    top = logp.topk(estimator.top).values
    if estimator.name == "topk_tail":
        # log_softmax adds a long flat tail up to 1e-4 wrong on a CPU: enough to break the bounds.
        top = top - torch.cat([b.logsumexp(-1, keepdim=True) for b in logp.detach().split(64)])
    return estimator(
        logp.gather(1, targets[:, None])[:, 0],
        entropy_of(logp) if estimator.exact else None,
        top,
    )


@dataclass(frozen=True)
class _Call:
    head: str
    recipe: Recipe
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor]  # hidden, weight, bias, targets

    @property
    def is_plain(self) -> bool:
        return self.head in ("full", "chunked") or not len(self.inputs[0])

    def without_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.inputs[0].device.type, enabled=False)

    def stats(self) -> TokenStats:
        if not self.is_plain:
            return TokenStats(*Recomputed.apply(self.recipe, *self.inputs))
        hidden, weight, bias, targets = self.inputs
        size = max(1, len(hidden)) if self.head == "full" else self.recipe.chunk_tokens
        transform, estimator = self.recipe.transform, self.recipe.estimator
        pieces = zip(hidden.split(size), targets.split(size), strict=True)
        return TokenStats.cat(
            [logit_stats(linear(h, weight, bias), t, transform, estimator) for h, t in pieces]
        )


def _prepare(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    head: str = "fused",
    entropy: str = "exact",
    k: int = 256,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_tokens: int | None = None,
    head_k: int = 256,
    sync_free: bool = False,
    passes: ModuleType | None = None,
) -> _Call:
    if head not in HEADS:
        raise ValueError(f"head must be one of {', '.join(HEADS)}, not {head!r}.")
    if head_k < 0 or (chunk_tokens or 0) < 0:
        raise ValueError(f"head_k={head_k} and chunk_tokens={chunk_tokens} cannot be negative.")
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    _check(hidden, weight, bias, targets)
    _check_targets(targets, len(weight), sync_free)

    passes = (passes or backend.passes_for(weight)) if head in backend.FUSED else Recipe.passes
    logit_bytes = backend.logit_bytes(weight, head, passes)
    recipe = Recipe(
        LogitTransform(logit_scale, softcap, temperature),
        Estimator(entropy, k, len(weight)),
        chunk_tokens or backend.chunk_tokens_for(weight, logit_bytes),
        sparse_k=head_k if head == "sparse" and head_k < len(weight) else 0,
        passes=passes,
        sync_free=sync_free,
    )
    bias = None if bias is None else bias.to(weight.dtype)
    return _Call(head, recipe, (hidden, weight, bias, targets.long()))


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> None:
    shapes = [list(tensor.shape) for tensor in (hidden, weight, targets)]
    if [len(shape) for shape in shapes] != [2, 2, 1] or shapes[0] != [len(targets), shapes[1][1]]:
        raise ValueError(
            "Expected hidden [N, H], weight [V, H] and targets [N], not {}, {} and {}.".format(
                *shapes
            )
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"Expected bias [{len(weight)}], not {list(bias.shape)}.")
    if hidden.dtype != weight.dtype:
        raise ValueError(
            f"hidden is {hidden.dtype} and weight is {weight.dtype}. Cast one, or use autocast."
        )


def _check_targets(targets: Tensor, vocab: int, sync_free: bool) -> None:
    message = (
        f"targets must be token ids from 0 to {vocab - 1}. "
        "Leave padding out, as in hidden[mask] and targets[mask]."
    )
    are_ids = ((targets >= 0) & (targets < vocab)).all()
    if targets.is_floating_point() or not (sync_free or are_ids):
        raise ValueError(message)
    torch._assert_async(are_ids, message)
