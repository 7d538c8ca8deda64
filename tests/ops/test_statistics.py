"""Quantiles, advantages, the entropy mask and the sampler-against-trainer metrics."""

import math

import numpy as np
import pytest
import torch

from grpo_frontier.ops import quantiles
from grpo_frontier.ops.advantages import group_advantages
from grpo_frontier.ops.mismatch import mismatch
from grpo_frontier.ops.objective import high_entropy_mask
from tests.tensors import tensor_peak

QS = [0, 0.001, 0.25, 0.5, 0.8, 0.999, 1]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64]
)
def test_quantiles_equal_numpys_for_any_shape_stride_and_mask(dtype):
    generator = torch.Generator().manual_seed(0)
    for shape in [(1,), (2,), (7, 3), (4097,), (3, 1, 9000), (150, 200)]:
        for spread in (1e-3, 3.0, 5e3):
            values = (torch.randn(shape, generator=generator) * spread).to(dtype).transpose(0, -1)
            mask = torch.rand(values.shape[-1], generator=generator) < 0.7
            mask[0] = True
            exact = values.double().numpy()
            for chosen, expected in ((None, exact), (mask, exact[..., mask.numpy()])):
                got = quantiles(values, QS, chosen)
                assert got.tolist() == np.quantile(expected, QS).astype(got.numpy().dtype).tolist()


def test_quantiles_of_special_values():
    values = torch.tensor([-math.inf, -0.0, 0.0, 1e-42, math.inf, math.nan]).repeat(2000)
    assert quantiles(values, QS).isnan().all()
    got = quantiles(values, [0, 0.5, 0.7, 1], ~values.isnan())
    assert got.tolist() == [-math.inf, 0, values[3].item(), math.inf]
    assert quantiles(torch.tensor(3.0), 0.5).shape == ()
    with pytest.raises(ValueError, match="no values"):
        quantiles(values, 0.5, torch.zeros(1))
    with pytest.raises(ValueError, match="between 0 and 1"):
        quantiles(values, 50)


def test_quantiles_take_less_than_one_copy():
    values = torch.randn(512, 1024).T
    mask = values > -1
    assert tensor_peak(lambda: quantiles(values, QS, mask)) < values.nbytes / 2


def test_padding_does_not_move_the_entropy_threshold():
    entropy = torch.linspace(0, 1, 50)
    padded, active = torch.cat([entropy, torch.full((999,), 9.0)]), torch.arange(1049) < 50
    assert high_entropy_mask(padded, active, 0.2).nonzero()[:, 0].tolist() == list(range(40, 50))
    assert not high_entropy_mask(padded, torch.zeros_like(active), 0.2).any()


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_and_missing_rewards_have_no_advantage(scale):
    nan = math.nan
    assert not group_advantages(torch.full((2, 8), 0.35), scale).any()
    assert not group_advantages(torch.full((1, 3), 0.1, dtype=torch.float64), scale).any()
    rewards = torch.tensor([[1, 1, nan, 1], [nan] * 4, [nan, nan, nan, 5], [0, math.inf, 2, nan]])
    deviation = {
        "group": math.sqrt(2),
        "batch": np.std([1, 1, 1, 5, 0, 2], ddof=1),
        "none": 1 - 1e-4,
    }
    size = 1 / (deviation[scale] + 1e-4)
    expected = torch.tensor([[0.0] * 4] * 3 + [[-size, 0, size, 0]], dtype=torch.float32)
    torch.testing.assert_close(group_advantages(rewards, scale), expected, rtol=1e-6, atol=0)
    with pytest.raises(ValueError, match="at least two"):
        group_advantages(torch.ones(4, 1), scale)


@pytest.mark.parametrize("mode", ["truncate", "mask"])
@pytest.mark.parametrize("level", ["token", "sequence", "geometric"])
def test_mismatch_follows_its_definitions(level, mode):
    rows = [
        np.array(row)
        for row in ([0.1, -0.2, 0.3], [1.5], [-1.0, -0.9], [0.2, -30.0], [0.5, 0.5, 0.1])
    ]
    clamped = [row.clip(-20, 20) for row in rows]
    d, lengths = np.concatenate(clamped), [len(row) for row in rows]
    logs = {
        "token": d,
        "sequence": [r.sum() for r in clamped],
        "geometric": [r.mean() for r in clamped],
    }
    raw, alive = np.exp(logs[level]), np.array([1, 1, 1, 0, 1])
    applied = np.minimum(raw, 2) if mode == "truncate" else raw * (raw <= 2)
    applied = applied * (alive.repeat(lengths) if level == "token" else alive)
    expected = {
        "mean": raw.mean(),
        "std": raw.std(),
        "min": raw.min(),
        "max": raw.max(),
        "above_share": (raw > 2).mean(),
        "below_share": (raw < 0.5).mean(),
        "veto_share": 0.2,
        "ess": 1 / ((applied / applied.mean()) ** 2).mean(),
        "kl": -d.mean(),
        "k3": (np.exp(d) - d - 1).mean(),
        "chi2": np.exp(2 * d).mean() - 1,
    } | {f"p{p}": np.percentile(raw, p) for p in (25, 50, 75, 95, 99)}

    gap = torch.tensor(np.concatenate(rows))
    got = mismatch(gap - 3, torch.full_like(gap, -3), torch.tensor(lengths), level=level, mode=mode)
    assert got.metrics == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(
        got.weights, applied if level == "token" else applied.repeat(lengths), rtol=1e-5
    )


def test_percentiles_are_exact_at_256_sequences_of_128k_tokens():
    gap = torch.randn(2**25, generator=torch.Generator().manual_seed(0)).mul_(0.1)
    metrics = mismatch(gap, torch.zeros(()), torch.full((256,), 2**17)).metrics
    expected = np.quantile(gap.exp_().numpy(), [0.25, 0.5, 0.75, 0.95, 0.99]).astype(np.float32)
    assert [metrics[f"p{p}"] for p in (25, 50, 75, 95, 99)] == expected.tolist()
    assert metrics["mean"] == pytest.approx(math.exp(0.005), rel=1e-4)
