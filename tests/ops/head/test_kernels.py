import pytest
import torch

from grpo_frontier.ops.head import backend, rows
from tests.interpreter import assert_checks_pass_in_the_interpreter

triton = pytest.importorskip("triton")
triton_rows = pytest.importorskip("grpo_frontier.ops.head.triton_rows")


def test_kernels_match_float64_in_the_interpreter():
    assert_checks_pass_in_the_interpreter("tests.kernel_checks")


@pytest.mark.parametrize(
    ("dtype", "options"), [("bf16", False), ("bf16", True), ("fp16", True), ("fp32", False)]
)
@pytest.mark.parametrize("name", ["statistics_kernel", "gradient_kernel"])
def test_kernels_compile_for_sm_90(name, dtype, options):
    from triton.backends.compiler import GPUTarget

    kernel = getattr(triton_rows, name)
    constants = {
        "VOCAB": 151_936,
        "FLOOR": -50.0,
        "CAPPED": options,
        "ENTROPY": options,
        "BLOCK": triton_rows.BLOCK,
    }
    types = {"buffer": f"*{dtype}", "inner": "fp32", "outer": "fp32"} | dict.fromkeys(
        constants, "constexpr"
    )
    signature = {argument: types.get(argument, "*fp32") for argument in kernel.arg_names}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": triton_rows.WARPS},
    )
    assert ".target sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


@pytest.mark.parametrize("fault", ["wrong", "cannot run"])
def test_a_kernel_that_fails_its_first_check_gives_way_to_torch(fault, monkeypatch):
    if fault == "wrong":
        monkeypatch.setattr(triton_rows, "statistics", rows.statistics)
        monkeypatch.setattr(triton_rows, "gradient_", lambda buffer, *_: buffer.zero_())
    with pytest.warns(
        RuntimeWarning, match="differs from torch" if fault == "wrong" else "not used"
    ):
        assert backend.checked_triton.__wrapped__(torch.device("cpu"), torch.float32) is rows


def test_bfloat16_on_an_old_gpu_is_refused_and_triton_is_not_blamed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(ValueError, match=r"has 7\.5\. Use float16"):
        backend.checked_triton.__wrapped__(torch.device("cuda"), torch.bfloat16)
    backend.check_capability(torch.float16, (7, 5))
    backend.check_capability(torch.bfloat16, (8, 0))
