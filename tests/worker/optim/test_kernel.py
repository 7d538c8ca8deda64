"""8-bit Adam's Triton kernel against its torch code. Run as a module, it needs the interpreter."""

import pytest
import torch

from grpo_frontier.spec import TrainSpec
from grpo_frontier.worker.optim import adamw_8bit
from grpo_frontier.worker.optim.rounding import PERIOD, Stochastic
from grpo_frontier.worker.optim.storage import MemoryStorage
from grpo_frontier.worker.optim.types import Gradients
from tests.interpreter import assert_checks_pass_in_the_interpreter
from tests.tensors import relative

triton = pytest.importorskip("triton")
CPU = torch.device("cpu")


def test_the_kernel_gives_torchs_weights_and_codes_in_the_interpreter():
    assert_checks_pass_in_the_interpreter("tests.worker.optim.test_kernel")


def test_the_kernel_compiles_for_sm_90():
    from triton.backends.compiler import GPUTarget

    from grpo_frontier.worker.optim.adamw_8bit_kernel import BLOCKS, step_kernel

    constants = {"EPSILON": 1e-8, "PERIOD": PERIOD, "BLOCK": 64, "BLOCKS": BLOCKS}
    types = {"mean_codes": "*i8", "root_codes": "*u8", "count": "i32", "first": "i32"}
    types |= dict.fromkeys(["mean_share", "square_share", "decay", "rate", "correction"], "fp32")
    types |= dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, "*fp32") for argument in step_kernel.arg_names}
    source = triton.compiler.ASTSource(step_kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize(("fault", "cause"), [("wrong", "differs from torch"), ("", "not used")])
def test_a_kernel_that_fails_its_first_check_gives_way_to_torch(fault, cause, monkeypatch):
    if fault:
        monkeypatch.setattr(adamw_8bit, "launch", lambda *_: None)
    with pytest.warns(RuntimeWarning, match=cause):
        assert adamw_8bit.checked_kernel.__wrapped__(CPU) is None


def trained(kernel, dtype):
    """The first tensor is never stepped. It puts the end of the draws inside the second."""
    torch.manual_seed(0)
    shapes = {"before": (PERIOD - 700,), "matrix": (21, 101), "scalar": (), "idle": (70,)}
    weights = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    rule = adamw_8bit.AdamW8bit(TrainSpec(weight_decay=0.1), seed=0)
    rule.choose_kernel, rule.rounding = lambda _: kernel, Stochastic(0, torch.float16)
    rule.attach(weights, lambda layout: MemoryStorage(layout, CPU))
    for divisor in (4.0, torch.tensor(0.5), torch.tensor(torch.inf)):
        for name in list(shapes)[1:]:
            gradient = (
                torch.randn(shapes[name]) * torch.randn(shapes[name]).exp() * (name != "idle")
            )
            rule.apply(Gradients({name: gradient.to(dtype)}, divisor), 0.01, only=name)
        rule.updates += 1
    found = {"weights": torch.cat([weights[name].flatten() for name in list(shapes)[1:]])}
    for key in rule.layout["matrix"]:
        parts = (rule.storage.read(n, key).flatten()[: w.numel()] for n, w in weights.items())
        found[key] = torch.cat(list(parts)[1:])
    return found


if __name__ == "__main__":
    assert adamw_8bit.checked_kernel(CPU) is adamw_8bit.launch
    for dtype in (torch.float32, torch.float16):
        got, expected = trained(adamw_8bit.launch, dtype), trained(None, dtype)
        for key in expected:
            if key.endswith("codes"):  # the last bit of a sum may take a draw across a boundary
                assert (got[key] != expected[key]).sum() <= 2, key
            else:
                assert relative(got[key], expected[key]) < 1e-5, key
    print("checked")
