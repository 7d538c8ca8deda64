"""A step's time on this CPU, from each kernel's time at a few sizes.

A size is measured when it is first needed, and is then kept for a day. Between sizes, time is
linear in each dimension, and beyond the largest it is proportional.
"""

import bisect
import hashlib
import itertools
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import cached_assets_path
from torch import Tensor
from transformers import AutoModelForCausalLM

from grpo_frontier.ops import matmul
from grpo_frontier.records.files import replace_file
from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.model import shapes
from grpo_frontier.worker.optim.adamw import AdamW
from grpo_frontier.worker.optim.types import ParameterChunk
from grpo_frontier.worker.predict import work
from grpo_frontier.worker.predict.fake_tensors import FakeTensors
from grpo_frontier.worker.predict.trace import Trace
from grpo_frontier.worker.predict.work import Operation
from grpo_frontier.worker.runtime import machine

Run = Callable[[], object]

_KEPT_S = 24 * 3600
_MEASURED_S = 0.03  # for each size
_BEYOND_CACHE = 2**26  # bytes
_SIZES: dict[str, list[tuple[int, ...]]] = {  # for each dimension
    work.PRODUCT: [(1, 8, 32, 160, 960)] * 3,
    work.ATTENTION: [(1, 16, 256), (1, 64, 512), (32, 128)],
    work.PASS: [(2**10, 2**20, 2**23, 2 * _BEYOND_CACHE)],
    work.FILE: [(2**24,)],
    work.FRESH: [(2**20, _BEYOND_CACHE // 2)],
    work.CALL: [],
}


class CpuRates:
    def __init__(self, processes: int) -> None:
        shared = processes > 1 and "OMP_NUM_THREADS" not in os.environ  # as the worker's ranks do
        self._threads = max(1, machine.usable_cores() // processes) if shared else 0
        hardware = machine.describe_hardware(torch.device("cpu"))
        which = [hardware, machine.describe_versions(), self._threads or torch.get_num_threads()]
        name = hashlib.sha256(json.dumps(which).encode()).hexdigest()[:16]
        self._name = f"{name}.json"
        self._known: dict[str, float] = {"measured at": time.time()}
        with suppress(OSError, ValueError, KeyError):
            stored = json.loads((cached_assets_path("grpo-frontier") / self._name).read_bytes())
            self._known = stored if time.time() < stored["measured at"] + _KEPT_S else self._known

    def seconds(self, operations: Mapping[Operation, float]) -> list[float]:
        known, threads = len(self._known), torch.get_num_threads()
        torch.set_num_threads(self._threads or threads)
        total = sum(
            count * share * self._measured(corner)
            for operation, count in operations.items()
            if count and operation.family in _SIZES
            for corner, share in _corners(operation)
        )
        torch.set_num_threads(threads)
        if len(self._known) > known:
            with suppress(OSError):  # it is then measured again
                file = cached_assets_path("grpo-frontier") / self._name
                replace_file(file, json.dumps(self._known).encode())
        return [total]

    def _measured(self, operation: Operation) -> float:
        if (key := str(operation[:4])) not in self._known:
            with torch.random.fork_rng(devices=[]):
                runs, count = _KERNELS[operation.family](*operation[1:3], *operation.sizes)
                self._known[key] = _mean_seconds(runs) / count
        return self._known[key]


def _corners(operation: Operation) -> Iterator[tuple[Operation, float]]:
    """The measured sizes around it, each with its share."""

    def around(size: int, grid: tuple[int, ...]) -> list[tuple[int, float]]:
        above = bisect.bisect_left(grid, size)
        if above in (0, len(grid)):
            nearest = grid[min(above, len(grid) - 1)]
            return [(nearest, size / nearest)]
        low, high = grid[above - 1 : above + 1]
        return [(low, (high - size) / (high - low)), (high, (size - low) / (high - low))]

    for corner in itertools.product(*map(around, operation.sizes, _SIZES[operation.family])):
        if share := math.prod(share for _, share in corner):
            yield operation._replace(sizes=tuple(size for size, _ in corner)), share


def _mean_seconds(runs: list[Run]) -> float:
    """They are alike, but for their memory."""
    runs[0]()
    times: list[float] = []
    for run in itertools.cycle(runs[1:] + runs[:1]):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        if len(times) >= 3 and (sum(times) > _MEASURED_S or len(times) > 50):
            break
    return statistics.fmean(times)


def _some(dtype: torch.dtype, *shape: int) -> Tensor:
    count = math.prod(shape)
    return torch.rand(4099).to(dtype).repeat(-(-count // 4099))[:count].view(shape)


def _copies(nbytes: int) -> range:
    """Weights and cached keys have left the CPU's cache by the time that they are used again."""
    return range(min(32, _BEYOND_CACHE // nbytes) if nbytes > 2**19 else 1)


def _product(kernel: str, dtype: torch.dtype, m: int, n: int, k: int) -> tuple[list[Run], int]:
    def one() -> Run:
        a = _some(dtype, k, m).T if kernel[0] == "t" else _some(dtype, m, k)
        b = _some(dtype, k, n) if kernel[1] == "n" and len(kernel) == 2 else _some(dtype, n, k).T
        if kernel == "packed":
            return partial(matmul.by_onednn, a, matmul.packed(b.T, 32))
        return partial(matmul.by_onednn, a, b.T) if kernel == "onednn" else partial(torch.mm, a, b)

    is_narrow = min(m, n) < 64  # otherwise arithmetic takes far longer than reading
    return [one() for _ in _copies(dtype.itemsize * max(m, n) * k * is_narrow)], 1


def _attention(
    kernel: str, dtype: torch.dtype, queries: int, keys: int, size: int
) -> tuple[list[Run], int]:
    heads = 8 if queries > 16 else 32

    def one() -> Run:
        states = [_some(dtype, 1, n, heads, size).transpose(1, 2) for n in (queries, keys, keys)]
        attend = partial(F.scaled_dot_product_attention, attn_mask=_some(dtype, queries, keys))
        if kernel == "forward":
            return partial(attend, *states)
        output = attend(*(x.requires_grad_() for x in states))
        return partial(torch.autograd.grad, output, states, output.detach(), retain_graph=True)

    return [
        one() for _ in _copies(2 * dtype.itemsize * heads * keys * size * (queries < 64))
    ], heads


def _pass(kernel: str, dtype: torch.dtype, nbytes: int) -> tuple[list[Run], int]:
    """Its inputs and outputs have so many bytes in all."""

    def tensors(count: int) -> list[Tensor]:
        return [_some(dtype, nbytes // count // dtype.itemsize) for _ in range(count)]

    run: Run
    if kernel == "adam":
        weight, gradient, mean, square = tensors(4)
        chunk = ParameterChunk(weight, gradient, {"exp_avg": mean, "exp_avg_sq": square})
        run = partial(AdamW(TrainSpec()).update, [chunk], 0.0, 2.0)
    elif kernel == "dequantize":
        count = 64 * int(nbytes / (dtype.itemsize + 0.5625) / 64)
        codes, scales = torch.ones(count // 2, 1, dtype=torch.uint8), torch.ones(count // 64)
        expand = torch.ops.bitsandbytes.dequantize_4bit
        run = partial(expand, codes, scales, 64, "nf4", (count // 64, 64), dtype)
    elif kernel == "topk":
        run = partial(tensors(1)[0].view(-1, 128).topk, 16)
    elif kernel == "exp":
        run = partial(F.silu, tensors(2)[0])
    elif kernel == "reduce":
        run = partial(tensors(1)[0].view(-1, 64).amax, 1)
    elif kernel == "random":
        run = tensors(1)[0].uniform_
    elif kernel == "convert":
        run = _some(dtype, nbytes // (dtype.itemsize + 4)).float
    else:
        run = partial(torch.add, *tensors(3)[:2])
    return [run], 1


def _fresh(kernel: str, dtype: torch.dtype, nbytes: int) -> tuple[list[Run], int]:
    """Pages that were just given back can be far cheaper than `new` ones, on a virtual machine."""
    held: list[Tensor] = []

    def map_and_clear() -> None:
        pages = torch.zeros(nbytes, dtype=torch.uint8)
        held.extend([pages] * (kernel == "new"))

    while kernel == "new" and len(held) * nbytes < 2 * _BEYOND_CACHE:  # past what was just freed
        map_and_clear()
    return [map_and_clear], 1


def _file(kernel: str, dtype: torch.dtype, nbytes: int) -> tuple[list[Run], int]:
    """Through the page cache. Mapping a page is taken to be as fast as copying it."""
    buffer, file = bytearray(nbytes), tempfile.TemporaryFile()  # noqa: SIM115

    def write_and_read() -> None:
        os.pwrite(file.fileno(), buffer, 0)
        os.preadv(file.fileno(), [buffer], 0)

    return [write_and_read], 2


def _call(kernel: str, dtype: torch.dtype) -> tuple[list[Run], int]:
    """A pass of the tiny model is all Python and dispatching."""
    model = AutoModelForCausalLM.from_config(shapes.built_in_config("tiny"))
    run = partial(model, torch.zeros(1, 1, dtype=torch.long))
    with FakeTensors(trace := Trace()):
        run()
    return [run], trace.work.by_phase[""][Operation(work.CALL)]


_KERNELS: dict[str, Callable[..., Any]] = {
    work.PRODUCT: _product,
    work.ATTENTION: _attention,
    work.PASS: _pass,
    work.FILE: _file,
    work.FRESH: _fresh,
    work.CALL: _call,
}
