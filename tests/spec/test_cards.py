import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.spec.cards import find_card


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Tesla T4", "T4"),
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("a100_80gb", "A100-80GB"),
        ("A10", "A10"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("H100-80GB", "H100"),
        ("T4 16GB", "T4"),
    ],
)
def test_a_card_is_found_as_people_write_it(text, name):
    assert find_card(text).name == name


def test_a_size_as_sold_offers_less_and_one_in_gib_is_exact():
    assert (find_card("16GB").gib, find_card("16 GiB").gib) == (find_card("T4").gib, 16)
    assert find_card("20").gib < 20 * 1e9 / 2**30
    assert find_card("24576MiB").gib == 24
    offered = [find_card(f"{size}GB").gib for size in range(4, 200)]
    assert offered == sorted(offered)


@pytest.mark.parametrize("text", ["", "H1000", "0GB", "-4", "nan", "7900", "V100", "RTX 3060 8GB"])
def test_what_is_neither_a_card_nor_a_size_is_refused(text):
    with pytest.raises(BadInput, match="--gpu"):
        find_card(text)
