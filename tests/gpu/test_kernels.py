"""The head's Triton kernel and the other operations, on CUDA."""

import numpy as np
import pytest
import torch

from grpo_frontier.ops import head_loss, quantiles, token_stats
from grpo_frontier.ops.head import backend
from tests.gpu.host import DEVICE, HAS_BFLOAT16, ON_DEVICE, needs_bfloat16
from tests.models import make_trainer, save_tiny
from tests.tensors import head_inputs, relative

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=needs_bfloat16), torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_passes_its_own_check_and_matches_float64(dtype):
    from tests import kernel_checks

    kernel_checks.check_self_test("cuda", dtype)
    kernel_checks.check_against_float64("cuda", dtype)
    kernel_checks.check_impossible_tokens_and_nan("cuda")


@pytest.mark.parametrize("head", ["fused", "sparse"])
@pytest.mark.parametrize("entropy", ["exact", "topk", "topk_tail"])
def test_heads_give_the_cpus_gradient(head, entropy):
    def gradients(device):
        *leaves, targets = head_inputs(vocab=9001, device=device)
        options = {"head": head, "entropy": entropy, "bias": leaves[2], "chunk_tokens": 7}
        loss, _ = head_loss(
            *leaves[:2], targets, lambda p, h, rows: (p + h) * (rows % 3), **options
        )
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, leaves)]

    assert max(map(relative, gradients("cuda"), gradients("cpu"))) < 1e-4
    assert backend.passes_for(torch.ones(1, device="cuda")) is not backend.rows


def test_quantiles_equal_numpys_beyond_torchs_limit():
    values = torch.randn(2**25, device="cuda")
    expected = np.quantile(values[values > -1].double().cpu().numpy(), [0, 0.3, 0.5, 1])
    assert (
        quantiles(values, [0, 0.3, 0.5, 1], values > -1).tolist() == expected.astype("f4").tolist()
    )


def test_bfloat16_is_refused_exactly_where_the_gpu_lacks_it():
    hidden, weight, _, targets = head_inputs(dtype=torch.bfloat16, device="cuda")
    if HAS_BFLOAT16:
        assert token_stats(hidden, weight, targets).logp.isfinite().all()
    else:
        with pytest.raises(ValueError, match="Use float16"):
            token_stats(hidden, weight, targets)


def test_without_triton_a_run_plans_half_the_chunk_and_gets_the_same_gradient(
    tmp_path, monkeypatch
):
    name = save_tiny(tmp_path / "model", vocab_size=2**17)

    def chunk_and_gradient():
        trainer = make_trainer(tmp_path, ON_DEVICE | {"model.name": name, "model.dtype": "float16"})
        hidden, weight, _, targets = head_inputs(dtype=torch.float16, device="cuda")
        loss, _ = head_loss(hidden, weight, targets, lambda p, *_: p)
        return trainer.policy.head().options["chunk_tokens"], *torch.autograd.grad(loss, weight)

    chunk, expected = chunk_and_gradient()
    monkeypatch.setattr(backend, "checked_triton", lambda *_: backend.rows)
    smaller, got = chunk_and_gradient()
    assert 2 * smaller == chunk
    assert relative(got, expected) < 0.02


@pytest.mark.rehearsed
def test_a_model_keeps_the_native_sampler_where_tf32_is_allowed(tmp_path):
    name = save_tiny(tmp_path / "model", "qwen3", hidden_size=256, head_dim=64)
    torch.set_float32_matmul_precision("high")
    try:
        policy = make_trainer(tmp_path, ON_DEVICE | {"model.name": name}).policy
        assert (policy.device.type, policy.packed) == (DEVICE, True)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
