import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_frontier.worker.model.linear import WidenedLinear
from tests.models import accumulate, fixed_rollouts, make_trainer
from tests.tensors import relative


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "bias"), [(4, True), (40, False)])
def test_a_widened_layer_rounds_only_its_results(dtype, rows, bias):
    torch.manual_seed(0)
    layer = WidenedLinear(600, 1000, bias=bias, dtype=dtype)  # two tiles
    leaves = [torch.randn(2, rows, 600, dtype=dtype, requires_grad=True), *layer.parameters()]
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    upstream = torch.randn(2, rows, 1000, dtype=dtype)
    ours, exact = layer(leaves[0]), F.linear(*wide)
    got = [ours, *torch.autograd.grad(ours, leaves, upstream)]
    expected = [exact, *torch.autograd.grad(exact, wide, upstream.double())]
    for one, other in zip(got, expected, strict=True):
        assert one.dtype == dtype
        assert relative(one.double(), other) < torch.finfo(dtype).eps / 2


class ProductTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(word in str(operator) for word in ("mm", "attention")):
            self.seen.add(args[0].dtype)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("changes", [{}, {"lora.rank": 2}, {"head.name": "full"}], ids=str)
def test_without_instructions_for_bfloat16_no_product_takes_it(tmp_path, monkeypatch, changes):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    trainer = make_trainer(tmp_path, {"model.dtype": "bfloat16"} | changes)
    with ProductTypes() as products:
        trainer.collector.next_batch(1)
        accumulate(trainer, fixed_rollouts())
    assert products.seen == {torch.float32}
