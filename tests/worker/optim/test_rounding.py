import pytest
import torch

from grpo_frontier.worker.optim.rounding import Draws, Nearest, Stochastic

TYPES = [torch.bfloat16, torch.float16]


def rounded(values, dtype, update=0, seed=0):
    weights = torch.empty_like(values, dtype=dtype)
    Stochastic(seed, dtype).store(weights, values.clone(), update, 0)
    return weights


@pytest.mark.parametrize("dtype", TYPES)
def test_a_value_that_the_type_holds_is_never_moved(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    held = every[every.isfinite() & ((every.abs() > 1e-35) | (every == 0))].float().repeat(8)
    assert torch.equal(rounded(held, dtype).float(), held)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("value", [1.0001, 0.9999, -0.0203, 3.1e-6, -1e-8, 255.9])
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(dtype, value):
    exact = torch.tensor(value)
    near = exact.to(dtype)
    other = near.nextafter(
        torch.tensor(torch.inf if near < exact.double() else -torch.inf, dtype=dtype)
    )
    weights = rounded(exact.repeat(200_000), dtype)
    assert set(weights.tolist()) == {float(near), float(other)}
    gap = abs(float(near) - float(other))
    assert float(weights.double().mean()) == pytest.approx(float(exact), abs=0.004 * gap)


def test_draws_follow_from_the_seed_the_update_and_the_index():
    def draws(seed, update, first=0, count=600_000):
        return Draws(seed, 16).like(torch.empty(count), update, first)

    usual = draws("0", 3)
    assert torch.equal(draws("0", 3, 250_000, 20_000), usual[250_000:270_000])
    for other in (draws("1", 3), draws("0", 4)):
        assert abs(float(torch.corrcoef(torch.stack([usual, other]))[0, 1])) < 0.01


def test_rounding_to_nearest_reports_the_share_that_it_loses():
    rounding, weights = Nearest(), torch.ones(6100, dtype=torch.bfloat16)
    values = torch.full((6100,), 1 + 2.0**-9)  # a quarter of the gap, which is lost
    values[:610] = 1 + 2.0**-7  # the whole gap
    rounding.store(weights, values, 0, 0)
    lost = 0.9 / 16 / (0.9 / 16 + 0.1)
    assert rounding.take_metrics() == {"update/rounded_away_share": pytest.approx(lost)}
    assert rounding.take_metrics() == {}
