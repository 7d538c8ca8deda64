"""The work of a step, from which its time follows: products, attention, bytes moved, and calls."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

CALL, LAUNCH = "call", "launch"  # of an operator by Python, and of a kernel on a GPU
LINK, FILE = "link", "file"  # bytes between host and GPU, and to or from a file
FRESH = "fresh"  # bytes of the host's memory that the system must first map and clear
PRODUCT, ATTENTION, PASS = "product", "attention", "pass"

_KINDS_OF_PASS = {
    "exp": "exp log silu silu_backward gelu gelu_backward tanh sigmoid softplus logsumexp _softmax "
    "_log_softmax _softmax_backward_data _log_softmax_backward_data sqrt rsqrt",
    "reduce": "sum mean amax max linalg_vector_norm",
    "random": "random uniform normal exponential",
    "topk": "topk sort",
    "adam": "_fused_adamw",
    "dequantize": "dequantize_4bit",
}
_KIND_OF_PASS = {name: kind for kind, names in _KINDS_OF_PASS.items() for name in names.split()}
_APART = "apart"
_ALWAYS_MAPPED = 2**25  # bytes, from which malloc never reuses its pages
_HUGE_PAGE = 2**21  # bytes, from which torch asks for huge pages
# These touch only a few places of their first argument.
_INDEXING = ("embedding", "_embedding_bag", "index", "gather", "scatter")


class Operation(NamedTuple):
    """A product has the sizes (m, n, k), attention (queries, keys, head size), the rest (bytes)."""

    family: str
    kernel: str = ""
    dtype: torch.dtype = torch.float32
    sizes: tuple[int, ...] = ()
    on_gpu: bool = False


class Work:
    """How often each operation occurs in each phase. What is traced once may stand for many."""

    def __init__(self) -> None:
        self.by_phase: dict[str, Counter[Operation]] = defaultdict(Counter)
        self.phase = ""
        self.packed: set[int] = set()  # the addresses of weights in oneDNN's order
        self._most_held = dict[str, int]()
        self._times, self._attention, self._is_replayed = 1.0, 1.0, False

    def __deepcopy__(self, memo: object) -> "Work":
        return self  # a copy of a policy works in the same step

    @contextmanager
    def times(self, count: float, attention: float = 1, replayed: bool = False) -> Iterator[None]:
        """Attention counts by a further factor. What a graph has `replayed` takes no calls."""
        before = self._times, self._attention, self._is_replayed
        self._times, self._attention = self._times * count, self._attention * attention
        self._is_replayed |= replayed
        try:
            yield
        finally:
            self._times, self._attention, self._is_replayed = before

    @contextmanager
    def set_apart(self) -> Iterator[Counter[Operation]]:
        """What happens inside is counted once, and in no phase."""
        before, self.phase, self._times = (self.phase, self._times), _APART, 1.0
        try:
            yield self.by_phase[_APART]
        finally:
            del self.by_phase[_APART]
            self.phase, self._times = before

    def add(self, operation: Operation, count: float = 1) -> None:
        if not (self._is_replayed and operation.family == CALL):
            count *= self._times * (self._attention if operation.family == ATTENTION else 1)
            self.by_phase[self.phase][operation] += count  # type: ignore[assignment]

    def add_allocation(self, nbytes: int, held: int) -> None:
        """On the host, which then holds so much. Each phase begins with no spare pages."""
        most = self._most_held.setdefault(self.phase, held - nbytes)
        # The optimizer grows by its state, which only the first step makes.
        if held > most and self.phase not in (_APART, "optimizer"):
            size = _HUGE_PAGE * 16 if nbytes >= _HUGE_PAGE else _HUGE_PAGE // 2
            self.by_phase[self.phase][Operation(FRESH, "new", sizes=(size,))] += (
                held - most
            ) / size  # type: ignore[assignment]
            self._most_held[self.phase] = held
        if nbytes >= _ALWAYS_MAPPED:  # its pages are mapped again each time that it stands for
            self.add(Operation(FRESH, sizes=(nbytes,)))

    def add_operator(
        self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor], on_gpu: bool
    ) -> None:
        """One that runs a kernel. `outputs` are those that it allocates."""
        if self._times and self.phase and "empty" not in func.__name__:
            name = func.overloadpacket.__name__
            if name == "_reorder_linear_weight":
                self.packed.add(outputs[0].data_ptr())
            operation, count = self._described(name, args, inputs, outputs, on_gpu)
            self.add(operation._replace(on_gpu=on_gpu), count)
            if on_gpu:
                self.add(Operation(LAUNCH, on_gpu=True))

    def _described(
        self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor], on_gpu: bool
    ) -> tuple[Operation, float]:
        if sparse := [x for x in inputs if hasattr(x.untyped_storage(), "values")]:
            values: Tensor = sparse[0].untyped_storage().values  # type: ignore[attr-defined]
            rows = values.numel() * (inputs[0].shape[-1] if name == "addmm_" else 1)
            return Operation(PASS, sizes=(12 * rows,)), 1
        if name.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
            a, b = args[1:3] if "add" in name else args[:2]
            kernel = "packed" if b.data_ptr() in self.packed else _order(a) + _order(b)
            return _product(a, b, kernel), math.prod(a.shape[:-2])
        if name == "_linear_pointwise":
            a, b = inputs[0], inputs[1].T
            return _product(a, b, "packed" if b.data_ptr() in self.packed else "onednn"), 1
        if name == "_grouped_mm":
            return _of_experts(*inputs[:3])
        if name == "gemm_4bit":
            rows = args[0].numel() // args[2][1]
            return Operation(PRODUCT, "4-bit", args[0].dtype, (rows, *args[2])), 1
        if "attention" in name or "_attn" in name:
            return _attention(name, args, on_gpu)
        return _pass(name.rstrip("_"), inputs, outputs), 1


def _order(factor: Tensor) -> str:
    return "n" if factor.stride(-1) == 1 else "t"


def _product(a: Tensor, b: Tensor, kernel: str) -> Operation:
    return Operation(PRODUCT, kernel, a.dtype, (a.shape[-2], b.shape[-1], a.shape[-1]))


def _of_experts(a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Operation, float]:
    """Tokens are taken to choose their experts at random."""
    experts, tokens = len(offsets), a.shape[0] if b.ndim == 3 else a.shape[-1]
    used = experts * (1 - (1 - 1 / experts) ** tokens)
    each = max(1, round(tokens / used))
    sizes = (each, b.shape[-1], a.shape[-1]) if b.ndim == 3 else (a.shape[-2], b.shape[-1], each)
    return Operation(PRODUCT, _order(a) + _order(b), a.dtype, sizes), used


def _attention(name: str, args: Any, on_gpu: bool) -> tuple[Operation, float]:
    """Counted for each head. A GPU reads keys once for all the heads that share them."""
    is_backward = name.endswith("backward")
    query, key, *rest = args[1:] if is_backward else args
    if "varlen" in name:
        offsets, _, _, longest = rest[3:7] if is_backward else rest[1:5]
        batch, (heads, size), kv_heads = len(offsets) - 1, query.shape[1:], key.shape[1]
        queries, keys = len(query) // batch, min(longest, len(key) // batch)
    else:
        (batch, heads, queries, size), (kv_heads, keys) = query.shape, key.shape[1:3]
    if (on_gpu and keys >= queries) or any(x is True for x in rest):  # it skips what is hidden
        keys -= queries // 2
    group = heads // kv_heads if on_gpu else 1
    kernel = "backward" if is_backward else "forward"
    return Operation(ATTENTION, kernel, query.dtype, (queries * group, keys, size)), (
        batch * heads / group
    )


def _pass(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> Operation:
    if name.startswith(_INDEXING):
        inputs = inputs[1:] + (outputs or inputs[-1:])
    elif name.startswith("new_") or name.endswith("_like"):
        inputs = []
    tensors = inputs + outputs
    if not tensors:
        return Operation(LAUNCH)
    largest = max(tensors, key=_bytes)
    if name in ("copy", "_to_copy") and tensors[0].device != tensors[1].device:
        return Operation(LINK, sizes=(_bytes(largest),))
    if name in ("copy", "_to_copy") and len(pair := {x.dtype for x in tensors}) > 1:
        return Operation(
            PASS, "convert", min(pair - {torch.float32}, key=str), (sum(map(_bytes, tensors)),)
        )
    kernel = _KIND_OF_PASS.get(name, "")
    dtype = largest.dtype if largest.dtype.is_floating_point else torch.float32
    return Operation(PASS, kernel, dtype, (sum(map(_bytes, tensors)),))


def _bytes(tensor: Tensor) -> int:
    """A broadcast is read once."""
    strides: Sequence[int] = tensor.stride()
    if 0 not in strides:
        return tensor.nbytes
    return tensor.itemsize * math.prod(n for n, s in zip(tensor.shape, strides, strict=True) if s)
