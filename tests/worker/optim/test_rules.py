"""Each update rule against an implementation that shares no code with it."""

import threading
from functools import partial

import pytest
import torch
from transformers.optimization import Adafactor

from grpo_frontier.worker.model.quantized import import_bitsandbytes
from grpo_frontier.worker.optim import make_optimizer
from grpo_frontier.worker.optim.storage import MemoryStorage, OnDisk, OnHost, StreamedStorage
from grpo_frontier.worker.optim.types import Gradients
from tests.models import quick_spec
from tests.tensors import relative

CPU = torch.device("cpu")
# More than one run of elements, a last block that is not full, a stack of matrices, and a scalar.
SHAPES = {"wide": (700, 401), "vector": (70,), "experts": (3, 5, 9), "scalar": ()}
RULES = ["adamw", "adamw_8bit", "adafactor", "sgd"]


def attached(name, weights, changes=None, place=None):
    optimizer = make_optimizer(quick_spec({"optimizer.name": name} | (changes or {})))
    optimizer.attach(weights, lambda state: (place or in_memory)(state, optimizer))
    return optimizer


def in_memory(state, optimizer):
    return MemoryStorage(state, CPU)


def streamed(backing, state, optimizer):
    granule = optimizer.granule if optimizer.elementwise else None
    return StreamedStorage(state, CPU, backing, 1, granule)


def random_tensors(seed, shapes=SHAPES, dtype=torch.float32, size=0.1):
    """Heavy-tailed, as gradients are."""
    generator = torch.Generator().manual_seed(seed)
    draw = partial(torch.randn, generator=generator)
    return {name: (size * draw(s) * draw(s).exp()).to(dtype) for name, s in shapes.items()}


def changes_beside(name, reference, steps, shapes=SHAPES, decay=0.1, gradients=random_tensors):
    """By tensor: what our rule changed, and what the reference did."""
    start, ours = random_tensors(-1, shapes), random_tensors(-1, shapes)
    theirs = {key: torch.nn.Parameter(weight.clone()) for key, weight in start.items()}
    optimizer = attached(name, ours, {"train.weight_decay": decay})
    other = reference(list(theirs.values()), lr=0.01, weight_decay=decay)
    for step in range(steps):
        given = gradients(step, shapes)
        for key, parameter in theirs.items():
            parameter.grad = given[key] / 4
        other.step()
        optimizer.step(Gradients(given, 4.0), 0.01)
    return {key: (ours[key] - start[key], theirs[key].detach() - start[key]) for key in start}


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sgd", torch.optim.SGD),
        ("adafactor", partial(Adafactor, scale_parameter=False, relative_step=False)),
    ],
)
def test_a_rule_makes_its_references_update(name, reference):
    for ours, theirs in changes_beside(name, reference, steps=4).values():
        assert relative(ours, theirs) < 2e-5


def test_adafactor_takes_a_convolutions_channels_together():
    shapes = {"convolution": (50, 1, 4), "column": (7, 1)}
    reference = partial(Adafactor, scale_parameter=False, relative_step=False)
    for ours, theirs in changes_beside("adafactor", reference, 4, shapes).values():
        assert relative(ours, theirs) < 2e-5
    assert list(attached("adafactor", {}).state_for((50, 1, 4))) == ["exp_avg_sq"]


def test_8bit_adam_is_as_near_to_adamw_as_bitsandbytes_is():
    import_bitsandbytes()
    from bitsandbytes.optim import AdamW8bit

    shapes = {"matrix": (100, 101)}
    ours, exact = changes_beside("adamw_8bit", torch.optim.AdamW, 20, shapes)["matrix"]
    _, theirs = changes_beside("adamw_8bit", AdamW8bit, 20, shapes)["matrix"]
    assert 0 < relative(ours, exact) < min(0.03, relative(theirs, exact))


def test_8bit_adam_is_right_in_every_shape_and_block():
    for ours, theirs in changes_beside("adamw_8bit", torch.optim.AdamW, steps=3).values():
        assert relative(ours, theirs) < 0.03


def test_an_8bit_second_moment_follows_changes_that_are_smaller_than_its_steps():
    weights = {"w": torch.zeros(64, 64)}
    optimizer, exact = attached("adamw_8bit", weights), torch.zeros(64, 64)
    for step in range(600):
        gradient = torch.ones(64, 64)
        gradient[:, 1:] = step < 300  # the first of each block keeps its scale up
        exact.lerp_(gradient.square(), 0.001)
        optimizer.step(Gradients({"w": gradient}), 0.0)
    codes, scales = (optimizer.storage.read("w", f"exp_avg_rms_{n}") for n in ("codes", "scales"))
    stored = (scales[:, None] * (codes / 255) ** 2) ** 2
    assert float(stored[:, 1:].mean()) == pytest.approx(float(exact[:, 1:].mean()), rel=0.02)


@pytest.mark.parametrize("name", RULES)
def test_a_gradient_of_zero_moves_nothing(name):
    shapes = {"matrix": (9, 11), "vector": (5,)}
    weights = random_tensors(0, shapes, torch.bfloat16)
    optimizer = attached(name, weights, {"model.dtype": "bfloat16", "model.master_weights": False})
    optimizer.step(Gradients({key: torch.zeros_like(w) for key, w in weights.items()}), 0.1)
    torch.testing.assert_close(weights, random_tensors(0, shapes, torch.bfloat16), rtol=0, atol=0)


@pytest.mark.parametrize("name", RULES)
def test_16_bit_weights_take_the_float32_update_rounded(name):
    narrow, gradients = (random_tensors(n, dtype=torch.bfloat16) for n in (0, 1))
    wide = {key: weight.float() for key, weight in narrow.items()}
    changes = {"model.dtype": "bfloat16", "model.master_weights": False}
    nearest = attached(name, narrow, changes | {"optimizer.rounding": "nearest"})
    nearest.step(Gradients(gradients, 2.0), 0.01)
    attached(name, wide).step(Gradients({k: g.float() for k, g in gradients.items()}, 2.0), 0.01)
    for key, weight in narrow.items():
        assert float((weight != wide[key].bfloat16()).float().mean()) < 1e-4


@pytest.mark.parametrize("name", RULES)
def test_where_state_is_kept_and_in_what_order_weights_step_changes_no_bit(name, tmp_path):
    def trained(place, one_by_one=False):
        weights = random_tensors(0, dtype=torch.bfloat16)
        changes = {"model.dtype": "bfloat16", "model.master_weights": False}
        optimizer = attached(name, weights, changes, place)
        for gradients in given:
            for only in reversed(SHAPES) if one_by_one else [None]:
                optimizer.apply(Gradients(gradients), 1e-3, only)
            optimizer.updates += 1
        return weights

    given = [random_tensors(step, dtype=torch.bfloat16) for step in (1, 2)]
    usual = trained(in_memory)
    assert not torch.equal(usual["wide"], random_tensors(0, dtype=torch.bfloat16)["wide"])
    for backing, one_by_one in ((partial(OnDisk, tmp_path), False), (OnHost, True)):
        other = trained(partial(streamed, backing), one_by_one)
        torch.testing.assert_close(other, usual, rtol=0, atol=0)


def test_the_next_window_is_read_while_one_is_updated_and_a_failed_write_is_raised():
    second_is_read = threading.Event()

    class Watched(OnHost):
        def read(self, into, offset):
            super().read(into, offset)
            if offset:
                second_is_read.set()

        def write(self, values, offset):
            if offset:
                raise OSError("the disk is full")

    weights = {"w": torch.zeros(2**17)}  # its moments fill both halves
    windows = attached("adamw", weights, place=partial(streamed, Watched)).storage.windows()
    next(windows)
    assert second_is_read.wait(30)
    next(windows)
    with pytest.raises(OSError, match="full"):
        next(windows)


def test_8bit_state_passes_through_the_buffer_in_parts():
    optimizer = attached("adamw_8bit", {"w": torch.zeros(2**21)}, place=partial(streamed, OnHost))
    sizes = [sum(t.nbytes for t in w[0].state.values()) for w in optimizer.storage.windows()]
    assert max(sizes) <= 2**20 / 2
    assert sum(sizes) == 2.125 * 2**21
