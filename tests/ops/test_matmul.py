"""Each kernel is forced in turn, since a machine would choose only one."""

import os

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from grpo_frontier.ops import head_loss, matmul
from grpo_frontier.worker.model.linear import Linear, use_our_linears
from tests.models import make_trainer
from tests.tensors import relative


@pytest.fixture(params=["mkl", "onednn"], autouse=True)
def kernel(request, monkeypatch):
    if request.param == "onednn" and not matmul._has_onednn():
        pytest.skip("this torch or processor has no oneDNN")
    monkeypatch.setattr(matmul, "_mkl_is_slow", lambda: request.param == "onednn")
    monkeypatch.setattr(matmul, "_chosen", True)
    torch.manual_seed(0)


def test_a_program_that_has_not_limited_onednns_caches_does_not_get_it(monkeypatch):
    monkeypatch.setattr(matmul, "_chosen", False)
    assert not matmul.prefers_onednn(torch.ones(256, 256))


@pytest.mark.parametrize("rows", [1, 8, 70])
def test_products_of_any_strides_are_float64s(rows):
    wide = torch.randn(300, 600)
    for b in (wide[:, :260].contiguous(), wide[:, :260], wide[:260, :300].contiguous().T):
        for a in (torch.randn(rows, 300), torch.randn(300, rows).T, wide[:rows, 1::2]):
            exact = a.double() @ b.double()
            out, total = torch.empty(rows, 400)[:, :260], torch.ones(rows, 260)
            matmul.product_into(out, a, b)
            matmul.add_product_(total, a, b, 0.5)
            found = [matmul.product(a, b), matmul.times_transposed(a, b.T), out, 2 * (total - 1)]
            if matmul.can_pack(b):
                found.append(matmul.times_transposed(a, matmul.packed(b.T.contiguous(), 32)))
            assert max(relative(one.double(), exact) for one in found) < 1e-6


@pytest.mark.parametrize("rows", [0, 8, 70])
def test_a_linear_layer_keeps_its_output_and_gradients(rows):
    ours, exact = nn.Linear(256, 300), nn.Linear(256, 300).double()
    exact.load_state_dict(ours.state_dict())
    use_our_linears(ours, False)
    assert type(ours) is Linear
    x = torch.randn(1, rows, 256, requires_grad=True)

    def results(layer):
        output = layer(x.to(layer.weight.dtype))
        with torch.no_grad():
            alone = layer(x.to(layer.weight.dtype))
        return output, alone, *torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()])

    for got, expected in zip(results(ours), results(exact), strict=True):
        torch.testing.assert_close(got, expected.float(), atol=2e-5, rtol=1e-5)


def test_the_fused_head_keeps_its_gradients():
    hidden, weight = torch.randn(70, 64), torch.randn(2100, 64) / 8
    targets, inputs = torch.randint(2100, (70,)), (hidden.requires_grad_(), weight.requires_grad_())
    loss, _ = head_loss(*inputs, targets, lambda logp, entropy, rows: -logp)
    exact = nn.functional.cross_entropy(hidden.double() @ weight.double().T, targets) * 70
    for got, expected in zip(*(torch.autograd.grad(x, inputs) for x in (loss, exact)), strict=True):
        assert relative(got, expected) < 1e-5


def test_onednns_caches_are_limited_before_a_run_first_multiplies(tmp_path, monkeypatch):
    """It reads the limit once. Without it, QLoRA in bfloat16 grew by over 500 MiB in ten steps."""
    monkeypatch.delenv(name := "ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    limits = set()
    with register_module_forward_pre_hook(lambda *_: limits.add(os.environ.get(name))):
        make_trainer(tmp_path, {"lora.rank": 4, "model.quantize": "nf4"})
    assert limits == {"32"}
