"""A pass over more tokens than a micro-batch may hold, with the exact gradient.

The model's own forward pass stays in charge, and goes through its layers as always. Each layer
takes its tokens a chunk at a time, and keeps only its input for the backward pass. There it
computes its keys and values again, and then takes the chunks from the last to the first. A chunk's
keys get gradient only from itself and from later chunks, so theirs is complete by its turn.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from grpo_frontier.worker.model.attention import Call, Layout
from grpo_frontier.worker.model.chunks import Chunk, KeysAndValues
from grpo_frontier.worker.model.fused_layers import Prepared


class CannotSplit(ValueError):
    """Why a model's layers cannot take a row in chunks, as a clause that follows "because"."""


def in_chunks(model: nn.Module, chunks: Sequence[Chunk]) -> AbstractContextManager[None]:
    """Inside, each of the model's layers takes a row in these chunks."""
    layers = layers_of(model)
    return Prepared([(x, "forward", partial(_forward, x, chunks)) for x in layers]).in_use()


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its activations are not kept, but computed again in the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        determinism_check="none",  # ZeRO-3 empties a saved weight until it is needed
    )


def layers_of(module: nn.Module) -> Iterator[Any]:
    """The members of the outermost module lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


def _forward(
    layer: nn.Module, chunks: Sequence[Chunk], hidden: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    call = _LayerCall(_WithoutHooks(layer), chunks, args, kwargs, hidden.shape[1])
    return _SplitLayer.apply(call, hidden, *call.trained().values())


class _WithoutHooks(nn.Module):
    """A layer's hooks run once for the whole row, and must not run again for each chunk."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.layer).forward(self.layer, *args, **kwargs)


@dataclass(frozen=True)
class _LayerCall:
    """What the model gave a layer beside its hidden states, such as the rotary embeddings."""

    layer: _WithoutHooks
    chunks: Sequence[Chunk]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tokens: int

    def trained(self) -> dict[str, Tensor]:
        return {name: w for name, w in self.layer.named_parameters() if w.requires_grad}

    def run(
        self, hidden: Tensor, chunk: Chunk, layout: Layout, weights: dict[str, Tensor] | None = None
    ) -> Tensor:
        """On one chunk's hidden states. `weights` stand in for the layer's own of those names."""
        args = hidden, *self._part_of(self.args, chunk)
        kwargs = {name: self._part_of(value, chunk) for name, value in self.kwargs.items()}
        kwargs["layout"] = layout
        if weights:
            output = functional_call(self.layer, weights, args, kwargs)
        else:
            output = self.layer(*args, **kwargs)
        if not isinstance(output, Tensor):
            raise CannotSplit("its layers return more than their hidden states")
        return output

    def _part_of(self, value: Any, chunk: Chunk) -> Any:
        """The tokens' dimension is the one after the batch's, or the only one."""
        if type(value) is tuple:
            return tuple(self._part_of(item, chunk) for item in value)
        if not isinstance(value, Tensor):
            return value
        if value.requires_grad:
            raise CannotSplit("its layers take more than the last one's hidden states")
        for dim, size in enumerate(value.shape):
            if size == self.tokens and (value.shape[dim - 1] == 1 if dim else value.ndim == 1):
                return value.narrow(dim, chunk.rows.start, chunk.rows.stop - chunk.rows.start)
        return value


class _SplitLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _LayerCall, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(hidden)
        output, cache = torch.empty_like(hidden), KeysAndValues(call.tokens)
        for chunk in call.chunks:
            rows = chunk.rows
            output[:, rows] = call.run(hidden[:, rows], chunk, partial(cache.attend, chunk))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, (hidden,) = ctx.call, ctx.saved_tensors
        cache = KeysAndValues(call.tokens)
        for chunk in call.chunks[:-1]:
            with suppress(_HasKeys):
                call.run(hidden[:, chunk.rows], chunk, partial(_store_and_stop, cache.store, chunk))

        # Engines act when a weight's gradient arrives, so the chunks sum theirs on stand-ins.
        weights = {name: w.detach().requires_grad_() for name, w in call.trained().items()}
        for weight in weights.values():
            weight.grad_dtype = torch.promote_types(weight.dtype, torch.float32)
        downstream = torch.empty_like(hidden)
        for chunk in reversed(call.chunks):
            part = hidden[:, chunk.rows].detach().requires_grad_()
            with torch.enable_grad(), _kept_on_the_device():
                output = call.run(part, chunk, partial(cache.attend, chunk), weights)
            output.backward(upstream[:, chunk.rows], inputs=[part, *weights.values()])
            downstream[:, chunk.rows] = part.grad
        return None, downstream, *(weight.grad for weight in weights.values())


class _HasKeys(Exception):
    """Ends a layer's forward pass at its attention, when only the keys and values are wanted."""


def _store_and_stop(store: Callable[[Chunk, Call], None], chunk: Chunk, call: Call) -> Tensor:
    store(chunk, call)
    raise _HasKeys


def _kept_on_the_device() -> AbstractContextManager[object]:
    """A chunk's activations are needed again at once, so `offload.activations` must leave them."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
