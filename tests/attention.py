"""Attention by its definition, in float64."""

import inspect
import itertools

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

needs_grouped_varlen = pytest.mark.skipif(
    "enable_gqa" not in inspect.signature(varlen_attn).parameters,
    reason="this torch's varlen_attn takes no grouped heads, so runs pass it over",
)


def exact_attention(query, key, value, visible, scale):
    """For one sequence: [queries, heads, d], [keys, kv heads, d] twice, and [queries, keys]."""
    repeats = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(repeats, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1)


def varlen_by_definition(query, key, value, starts, key_starts, most, most_keys, **options):
    """What torch documents for `varlen_attn`, which has no kernel for a CPU."""
    assert options["enable_gqa"]
    assert starts.dtype == key_starts.dtype == torch.int32
    (left, right), used = options.get("window_size", (-1, -1)), options.get("seqused_k")
    results = []
    for i, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        count = int(key_starts[i + 1] - key_starts[i] if used is None else used[i])
        assert stop - start <= most
        assert count <= most_keys
        keys = slice(int(key_starts[i]), int(key_starts[i]) + count)
        back = torch.arange(count - (stop - start), count)[:, None] - torch.arange(count)
        visible = ((left < 0) | (back <= left)) & ((right < 0) | (-back <= right))
        inputs = query[start:stop], key[keys], value[keys]
        results.append(exact_attention(*inputs, visible, options["scale"]))
    outputs, sums = zip(*results, strict=True)
    output = torch.cat(outputs).to(query.dtype)
    return (output, torch.cat(sums, 1).float()) if options.get("return_aux") else output


def assert_kernel_is_exact(kernel, dtype, device, within, window=None):
    from grpo_frontier.worker.rollout.samplers.native.kernels import Reach, Window

    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(shape, generator=generator).to(device, dtype)
        for shape in ((3, 5, 2, 3, 64), (3, 50, 2, 64), (3, 50, 2, 64))
    )
    stop, keys = torch.tensor([37, 1, 20], device=device), torch.arange(50, device=device)
    for queries in (query, query[:, :1]):
        newest = stop[:, None] - 1 + torch.arange(queries.shape[1], device=device)
        reach = Reach(37, stop, Window(window, newest) if window else None)
        output, lse = kernel(queries, key[:, :37], value[:, :37], reach, 0.1)
        for i, end in enumerate(stop):
            visible = (keys < end) & (keys > newest[i, :, None] - (window or 99))
            exact = exact_attention(queries[i].flatten(1, 2), key[i], value[i], visible, 0.1)
            got = output[i].flatten(1, 2).double(), lse[i].flatten(1, 2).T.double()
            torch.testing.assert_close(got, exact, atol=within, rtol=0)
