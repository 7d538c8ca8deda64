import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from grpo_frontier.ops import head_loss, token_stats
from grpo_frontier.ops.head import products
from grpo_frontier.ops.head.rows import top_columns
from tests.tensors import head_inputs, reference_logits, reference_stats, relative, tensor_peak

EXACT = ["fused", "full", "chunked"]
ALL = [*EXACT, "sparse"]
LINKS = [{}, {"logit_scale": 1.5, "temperature": 0.7}, {"softcap": 4.0, "temperature": 1.3}]


def weighted(tokens, bonus=0.3):
    """A loss that is not linear, with no gradient for every third token."""
    weights = torch.linspace(-1, 2, tokens) * (torch.arange(tokens) % 3 != 1)

    def loss(logp, entropy, rows):
        value = logp + 0.05 * logp.square()
        return weights[rows] * (value + bonus * entropy if bonus else value)

    return loss


def through(route, hidden, weight, targets, loss, **options):
    if route == "head_loss":
        return head_loss(hidden, weight, targets, loss, **options)
    stats = token_stats(hidden, weight, targets, **options)
    return loss(stats.logp, stats.entropy, torch.arange(len(targets))).sum(), stats.detach()


@pytest.mark.parametrize("route", ["head_loss", "token_stats"])
@pytest.mark.parametrize("entropy", ["exact", "topk", "topk_tail"])
@pytest.mark.parametrize("head", EXACT)
def test_exact_heads_match_float64_in_value_and_gradient(head, entropy, route):
    *leaves, targets = head_inputs()
    hidden, weight, bias = leaves
    for transform in LINKS:
        for bonus in (0.0, 0.3):
            loss = weighted(len(targets), bonus)
            options = {"head": head, "entropy": entropy, "k": 9, "chunk_tokens": 7, **transform}
            got, stats = through(route, hidden, weight, targets, loss, bias=bias, **options)
            logp, expected = reference_stats(
                reference_logits(*leaves, **transform), targets, entropy, 9
            )
            total = loss(logp, expected, slice(None)).sum()
            torch.testing.assert_close(stats.logp.double(), logp, atol=2e-5, rtol=0)
            torch.testing.assert_close(stats.entropy.double(), expected, atol=2e-5, rtol=0)
            torch.testing.assert_close(got.double(), total, atol=1e-4, rtol=1e-5)
            gradients = (torch.autograd.grad(2.5 * value, leaves) for value in (got, total))
            assert max(relative(a, b) for a, b in zip(*gradients, strict=True)) < 1e-5


@pytest.mark.parametrize("route", ["head_loss", "token_stats"])
@pytest.mark.parametrize(
    ("entropy", "k"), [("exact", 0), ("topk", 5), ("topk", 30), ("topk_tail", 30)]
)
def test_sparse_has_exact_values_and_the_gradient_of_the_kept_logits(entropy, k, route):
    *leaves, targets = head_inputs()
    hidden, weight, bias = leaves
    for transform in LINKS:
        loss = weighted(len(targets))
        options = {"entropy": entropy, "k": k, "head_k": 12, "chunk_tokens": 7, **transform}
        got, stats = through(
            route, hidden, weight, targets, loss, head="sparse", bias=bias, **options
        )
        logits = reference_logits(*leaves, **transform)
        exact = reference_stats(logits, targets, entropy, k)
        kept = torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.topk(12).indices, True)
        kept[torch.arange(len(targets)), targets] = True
        estimator = ("topk", min(k, 12)) if entropy == "topk" else ()
        narrow = reference_stats(logits.masked_fill(~kept, -1e9), targets, *estimator)
        mixed = [e.detach() + n - n.detach() for e, n in zip(exact, narrow, strict=True)]
        total = loss(*mixed, slice(None)).sum()
        assert max(relative(stats.logp, exact[0]), relative(stats.entropy, exact[1])) < 1e-5
        gradients = (torch.autograd.grad(value, leaves) for value in (got, total))
        assert max(relative(a, b) for a, b in zip(*gradients, strict=True)) < 1e-5


def test_sparse_gradient_error_falls_to_nothing_as_k_grows():
    hidden, weight, _, targets = head_inputs()

    def gradient(**options):
        loss, _ = head_loss(hidden, weight, targets, weighted(23), **options)
        return torch.autograd.grad(loss, hidden)[0]

    errors = [relative(gradient(head="sparse", head_k=k), gradient()) for k in (4, 64, 699, 700)]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 0.01
    assert errors[-1] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head", ["fused", "sparse"])
def test_half_inputs_get_float32_statistics_and_sums(head, dtype, monkeypatch):
    monkeypatch.setattr("grpo_frontier.ops.head.products._TILE_ELEMENTS", 16 * 128)
    hidden, weight, _, targets = head_inputs(tokens=300, dtype=dtype)
    loss = weighted(300)
    options = {"head": head, "head_k": 699, "chunk_tokens": 2}
    # Unscaled, these gradients are far below float16's range.
    got, stats = head_loss(hidden, weight, targets, lambda *a: loss(*a) * 2.0**-30, **options)
    logp, entropy = reference_stats(reference_logits(hidden, weight), targets)
    assert stats.logp.dtype == stats.entropy.dtype == got.dtype == torch.float32
    torch.testing.assert_close(stats.entropy.double(), entropy, atol=2e-5, rtol=0)
    expected = torch.autograd.grad(loss(logp, entropy, slice(None)).sum(), (hidden, weight))
    for a, b in zip(torch.autograd.grad(got * 2.0**30, (hidden, weight)), expected, strict=True):
        assert a.dtype == dtype
        assert relative(a, b) < torch.finfo(dtype).eps


@pytest.mark.parametrize("head", ALL)
def test_autocast_equals_casting_the_inputs(head):
    hidden, weight, _, targets = head_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        auto, stats = head_loss(hidden.bfloat16(), weight, targets, weighted(23), head=head)
    cast, _ = head_loss(hidden.bfloat16(), weight.bfloat16(), targets, weighted(23), head=head)
    assert stats.entropy.dtype == torch.float32
    torch.testing.assert_close(*(torch.autograd.grad(v, (hidden, weight)) for v in (auto, cast)))


@pytest.mark.parametrize("entropy", ["exact", "topk", "topk_tail"])
@pytest.mark.parametrize("head", ALL)
def test_an_impossible_token_gives_ln_2_and_a_finite_gradient(head, entropy):
    hidden, weight = torch.ones(1, 2, requires_grad=True), torch.zeros(4, 2, requires_grad=True)
    options = {"head": head, "entropy": entropy, "k": 3, "head_k": 3}
    bias = torch.tensor([0, 0, -math.inf, -math.inf])
    loss, stats = head_loss(
        hidden, weight, torch.tensor([0]), lambda p, h, _: p + h, bias=bias, **options
    )
    loss.backward()
    assert stats.entropy.item() == pytest.approx(math.log(2), abs=1e-6)
    torch.testing.assert_close(weight.grad[:, 0], torch.tensor([0.5, -0.5, 0, 0]))


@pytest.mark.parametrize("entropy", ["topk", "topk_tail"])
@pytest.mark.parametrize("head", ALL)
def test_k_of_0_or_the_whole_vocabulary_is_exact_and_negative_is_refused(head, entropy):
    hidden, weight, _, targets = head_inputs(vocab=40)

    def estimate(k):
        return token_stats(hidden, weight, targets, head=head, entropy=entropy, k=k).entropy

    logits = reference_logits(hidden, weight)
    for k in (0, 40, 41):
        assert relative(estimate(k), reference_stats(logits, targets)[1]) < 1e-6
    expected = reference_stats(logits, targets, entropy, 1)[1]
    torch.testing.assert_close(estimate(1).double(), expected, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="k must be"):
        estimate(-1)


@pytest.mark.parametrize("head", ["fused", "full"])
def test_tail_bounds_always_hold(head):
    generator = torch.Generator().manual_seed(0)
    for _ in range(120):
        vocab = int(2 * 10 ** (4.3 * torch.rand((), generator=generator)))
        k = max(1, int(vocab ** torch.rand((), generator=generator)))
        spreads = torch.tensor([0, 0.01, 1, 3, 10, 100, 3, 3])[:, None]
        logits = torch.randn(8, vocab, generator=generator) * spreads
        logits[6] = logits[6].round() + 60  # ties, far from zero
        logits[7, 1:] = -12  # a flat tail meets the upper bound
        targets = torch.zeros(8, dtype=torch.long)
        stats = token_stats(torch.eye(8), logits.T, targets, head=head, entropy="topk_tail", k=k)
        exact = reference_stats(logits.double(), targets)[1]
        assert (stats.entropy_low <= exact).all(), (vocab, k)
        assert (exact <= stats.entropy_high).all(), (vocab, k)
        torch.testing.assert_close(stats.entropy, (stats.entropy_low + stats.entropy_high) / 2)


def test_two_stage_selection_finds_the_largest_values():
    generator = torch.Generator().manual_seed(0)
    for vocab, k in [(1000, 1), (1003, 7), (5000, 64), (50, 49)]:
        values = torch.randn(5, vocab, generator=generator).mul(4).round()
        values[0, -1] = 99
        columns = top_columns(values, k)
        assert torch.equal(values.gather(1, columns), values.topk(k).values)
        assert all(len(set(row)) == k for row in columns.tolist())


@pytest.mark.parametrize(
    ("frozen", "live", "products"), [(False, 1, 3), (True, 1, 2), (False, 0.5, 2), (False, 0, 1)]
)
def test_fused_takes_only_the_products_it_needs(frozen, live, products):
    hidden, weight, _, targets = head_inputs(tokens=24)
    weight.requires_grad_(not frozen)
    keep = (torch.arange(24) % 2 < 2 * live).float()

    def in_place(total, a, b, **_):
        return 2 * a[0] * a[1] * b[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place}) as count:
        head_loss(hidden, weight, targets, lambda p, _, r: p * keep[r], chunk_tokens=8)[
            0
        ].backward()
    assert count.get_total_flops() == products * 2 * 24 * 16 * 700
    assert (weight.grad is None) == frozen


@pytest.mark.parametrize("route", ["head_loss", "token_stats"])
def test_fused_working_memory_does_not_grow_with_tokens(route):
    def working(tokens, head="fused"):
        hidden, weight, _, targets = head_inputs(2 * tokens, vocab=20_000)
        hidden, targets = hidden.detach()[::2].requires_grad_(), targets[::2]
        loss, options = weighted(tokens, 0), {"head": head, "chunk_tokens": 32}
        peak = tensor_peak(
            lambda: through(route, hidden, weight, targets, loss, **options)[0].backward()
        )
        return peak - hidden.nbytes - weight.nbytes

    assert working(256) == pytest.approx(working(128), rel=0.01)
    assert working(128) < 1.5 * 32 * 20_000 * 4 < working(128, "chunked") / 4


@pytest.mark.parametrize("head", ALL)
def test_returned_statistics_hold_no_graph_and_closed_over_tensors_learn(head):
    hidden, weight, _, targets = head_inputs()
    coefficient = torch.tensor(0.1, requires_grad=True)
    loss, stats = head_loss(
        hidden, weight, targets, lambda _, h, __: coefficient * h, head=head, chunk_tokens=5
    )
    loss.backward()
    assert not stats.entropy.requires_grad
    assert not stats.logp.requires_grad
    torch.testing.assert_close(coefficient.grad, stats.entropy.sum())


@pytest.mark.parametrize("head", ALL)
def test_no_tokens_no_entropy_and_no_grad_modes_work(head):
    hidden, weight, _, targets = head_inputs()
    loss, _ = head_loss(hidden[:0], weight, targets[:0], lambda p, *_: p, head=head)
    loss.backward()
    assert loss == 0
    assert not weight.grad.any()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss, stats = head_loss(
                hidden, weight, targets, lambda p, *_: p, head=head, entropy="none"
            )
        assert stats.entropy is None
        assert (
            relative(loss, reference_stats(reference_logits(hidden, weight), targets)[0].sum())
            < 1e-6
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head": "fast"}, "head must be one of"),
        ({"entropy": "top"}, "entropy must be one of"),
        ({"temperature": 0}, "temperature must be a positive"),
        ({"targets": torch.full((23,), -100)}, "Leave padding out"),
        ({"hidden": torch.zeros(1, 23, 16)}, r"Expected hidden \[N, H\]"),
        ({"hidden": torch.zeros(23, 16).half()}, "Cast one"),
        ({"token_loss": lambda p, *_: p.mean()}, "one loss per row"),
    ],
)
def test_bad_arguments_are_named(change, message):
    hidden, weight, _, targets = head_inputs()
    good = {"hidden": hidden, "weight": weight, "targets": targets, "token_loss": weighted(23)}
    with pytest.raises(ValueError, match=message):
        head_loss(**good | change)


@pytest.mark.parametrize("head", ALL)
def test_weight_grad_gives_the_same_sum_and_refuses_a_late_factor(head):
    hidden, weight, _, targets = head_inputs()

    def loss(**options):
        return head_loss(hidden, weight, targets, weighted(23), head=head, **options)[0]

    loss().backward()
    once = weight.grad.clone()
    loss(weight_grad=weight.grad).backward()
    assert relative(weight.grad, 2 * once) < 1e-6
    if head in ("fused", "sparse"):
        with pytest.raises(RuntimeError, match="inside token_loss"):
            (loss(weight_grad=weight.grad) / 2).backward()


def test_a_second_backward_is_refused_rather_than_wrong():
    hidden, weight, _, targets = head_inputs()
    loss, _ = head_loss(hidden, weight, targets, weighted(23))
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="backpropagated once"):
        loss.backward()


@pytest.mark.parametrize("add", [products.add_by_sparse_product, products.add_by_index])
def test_both_devices_ways_of_adding_a_sparse_gradient_equal_the_dense_product(add, monkeypatch):
    monkeypatch.setattr(products, "_TILE_ELEMENTS", 20)
    torch.manual_seed(0)
    columns, d_raw, hidden = torch.randint(9, (7, 5)), torch.randn(7, 5), torch.randn(7, 4)
    total = torch.ones(9, 4)
    add(total, columns, d_raw, hidden)
    assert relative(total, 1 + torch.zeros(7, 9).scatter_add(1, columns, d_raw).T @ hidden) < 1e-6
