"""A head's three matrix products, and the sums that collect its gradients."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_frontier.ops import matmul
from grpo_frontier.ops.logit_transform import wide
from grpo_frontier.ops.widening import needs_widening

_TILE_ELEMENTS = 2**21
# Columns of logits to a product on a CPU. These are faster than the whole vocabulary, and a kernel
# may take a scratch copy of its whole output.
_CPU_COLUMNS = 1024


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """out = hidden · weightᵀ + bias, summed in the type of `out`."""
    if weight.is_cuda and hidden.dtype == weight.dtype != out.dtype:
        torch.mm(hidden, weight.T, out_dtype=out.dtype, out=out)
    else:
        hidden = hidden.to(out.dtype)
        for columns in _tiles(weight, out.dtype):
            matmul.product_into(out[:, columns], hidden, weight[columns].to(out.dtype).T)
    return out if bias is None else out.add_(bias)


class Gradients:
    """Sums, in at least float32, of the gradients that are needed; the others stay None.

    Given `weight_grad`, the weight's gradient is added to that, and is not among `sums`.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        needed: tuple[bool, ...],
        weight_grad: Tensor | None = None,
    ) -> None:
        self.is_direct = weight_grad is not None
        needed = (needed[0], needed[1] and not self.is_direct, needed[2])
        self._hidden, self._weight, self.product_type = hidden, weight, _product_type(weight)
        self.hidden, self.weight, self.bias = (
            tensor.new_zeros(tensor.shape, dtype=wide(weight.dtype))
            if need and tensor is not None
            else None
            for tensor, need in zip((hidden, weight, bias), needed, strict=True)
        )
        if weight_grad is not None:
            self.weight = weight_grad

    def add_dense(self, rows: Tensor, d_raw: Tensor, alpha: float) -> None:
        """Add the effect of alpha · d_raw [n, V], the gradient at the raw outputs of `rows`."""
        dtype, tiles = self.product_type, [*_tiles(self._weight, d_raw.dtype)]
        if self.hidden is not None:
            d_hidden = self.hidden.new_zeros(len(rows), self.hidden.shape[1])
            for columns in tiles:
                tile = self._weight[columns].to(dtype)
                _add_product(d_hidden, d_raw[:, columns].to(dtype), tile, alpha)
            self.hidden[rows] = d_hidden
        if self.weight is not None:
            dtype = dtype if d_raw.is_cuda else self.weight.dtype  # a CPU would round each term
            hidden = self._hidden[rows].to(dtype)
            for columns in tiles:
                _add_product(self.weight[columns], d_raw[:, columns].to(dtype).T, hidden, alpha)
        if self.bias is not None:
            self.bias.add_(d_raw.sum(0, dtype=self.bias.dtype), alpha=alpha)

    def add_sparse(self, rows: Tensor, columns: Tensor, d_raw: Tensor) -> None:
        """The same for a gradient that is zero outside `columns` [n, m]."""
        if self.hidden is not None:
            size = d_raw.abs().amax(1, keepdim=True).clamp(min=1e-30)  # half types would underflow
            shares = (d_raw / size).to(self._weight.dtype)
            summed = F.embedding_bag(columns, self._weight, per_sample_weights=shares, mode="sum")
            self.hidden[rows] = summed * size
        if self.weight is not None:
            # CUDA's sparse product would copy the whole of its result, twice.
            add = add_by_index if self.weight.is_cuda else add_by_sparse_product
            add(self.weight, columns, d_raw, self._hidden[rows].to(d_raw.dtype))
        if self.bias is not None:
            self.bias.index_add_(0, columns.flatten(), d_raw.flatten())

    def sums(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.hidden, None if self.is_direct else self.weight, self.bias


def add_by_sparse_product(total: Tensor, columns: Tensor, d_raw: Tensor, hidden: Tensor) -> None:
    """total[columns[i, j]] += d_raw[i, j] · hidden[i]"""
    tokens = torch.arange(len(hidden), device=hidden.device)[:, None].expand_as(columns)
    places, shape = torch.stack([columns.flatten(), tokens.flatten()]), (len(total), len(hidden))
    matrix = torch.sparse_coo_tensor(places, d_raw.flatten(), shape, check_invariants=False)
    total.addmm_(matrix, hidden)


def add_by_index(total: Tensor, columns: Tensor, d_raw: Tensor, hidden: Tensor) -> None:
    """The same sum, from the products of a few tokens at a time."""
    step = max(1, 4 * _TILE_ELEMENTS // (columns.shape[1] * hidden.shape[1]))
    for at, d, h in zip(columns.split(step), d_raw.split(step), hidden.split(step), strict=True):
        total.index_add_(0, at.flatten(), (d[:, :, None] * h[:, None]).flatten(0, 1))


def _tiles(weight: Tensor, dtype: torch.dtype) -> Iterator[slice]:
    """Spans of the vocabulary: what must change its type is never copied whole."""
    step = _CPU_COLUMNS if weight.is_cpu else len(weight)
    if weight.dtype != dtype:
        step = min(step, max(1, _TILE_ELEMENTS // weight.shape[1]))
    return (slice(start, start + step) for start in range(0, len(weight), step))


def _product_type(weight: Tensor) -> torch.dtype:
    """Of the gradients' factors. A CPU's float16 product would overflow, having no wider sum."""
    is_narrow = weight.is_cuda or (weight.dtype == torch.bfloat16 and not needs_widening(weight))
    return weight.dtype if is_narrow else wide(weight.dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float) -> None:
    if a.dtype == total.dtype:
        matmul.add_product_(total, a, b, alpha)
    elif total.is_cuda:  # cuBLAS sums half products in float32
        torch.addmm(total, a, b, out_dtype=total.dtype, alpha=alpha, out=total)
    else:
        total.add_(a @ b, alpha=alpha)
