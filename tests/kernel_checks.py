"""The Triton passes against float64. Triton picks its interpreter at import, hence a program."""

import itertools
import math

import torch

from grpo_frontier.ops.entropy import Estimator
from grpo_frontier.ops.head import backend, rows, triton_rows
from grpo_frontier.ops.head.chunk import Recipe
from grpo_frontier.ops.head.fused import one_pass_loss
from grpo_frontier.ops.logit_transform import LogitTransform
from tests.tensors import head_inputs, reference_logits, reference_stats, relative


def check_against_float64(device, dtype):
    vocab = triton_rows.BLOCK + 809
    # Multiples of 1/4 make the logits exact in every type, so that the passes alone are judged.
    *leaves, targets = head_inputs(5, 8, vocab, device=device)
    leaves = [
        (t.detach().clamp(-2, 2) * 4).round().div(4).to(dtype).requires_grad_() for t in leaves
    ]
    weights = torch.tensor([1, 0, -2, 0.5, 0], device=device) * 2.0**-20
    links = [{}, {"logit_scale": 1.5, "softcap": 30.0, "temperature": 0.7}]
    for transform, (entropy, bonus) in itertools.product(
        links, [("exact", 0), ("exact", 0.3), ("topk_tail", 0.3)]
    ):

        def loss(logp, h, at, bonus=bonus):
            return weights[at] * (logp + bonus * h if bonus else logp)

        shape = LogitTransform(
            *(
                transform.get(k, d)
                for k, d in (("logit_scale", 1), ("softcap", None), ("temperature", 1))
            )
        )
        recipe = Recipe(shape, Estimator(entropy, 1, vocab), 3, passes=triton_rows)
        got, stats = one_pass_loss(recipe, *leaves, targets, loss)
        logp, expected = reference_stats(
            reference_logits(*leaves, **transform), targets, entropy, 1
        )
        assert max(relative(stats.logp, logp), relative(stats.entropy, expected)) < 1e-5
        if entropy == "exact":  # with ties, which of them is the top one is arbitrary
            totals = (got, loss(logp, expected, slice(None)).sum())
            for a, b in zip(
                *(torch.autograd.grad(t * 2.0**20, leaves) for t in totals), strict=True
            ):
                assert relative(a, b) < max(1e-5, 2 * torch.finfo(dtype).eps), (
                    dtype,
                    transform,
                    bonus,
                )


def check_impossible_tokens_and_nan(device):
    raw = torch.full((2, triton_rows.BLOCK + 2), -math.inf, device=device)
    raw[:, -2:] = 0  # the whole first block is impossible
    raw[1, 5] = math.nan
    stats = triton_rows.statistics(raw, LogitTransform(), True)
    assert abs(stats.entropy[0] - math.log(2)) < 1e-6
    assert (stats.shift + stats.log_sum)[1].isnan()
    triton_rows.gradient_(raw, LogitTransform(), stats, *torch.ones(2, 2, device=device))
    assert raw[0].isfinite().all()


def check_self_test(device, dtype):
    assert backend.checked_triton(torch.device(device), dtype) is triton_rows is not rows


if __name__ == "__main__":
    check_impossible_tokens_and_nan("cpu")
    for kind in (torch.float32, torch.float16):  # the interpreter rounds bfloat16 wrongly
        check_against_float64("cpu", kind)
        check_self_test("cpu", kind)
    print("checked")
