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
    ],
)
def test_a_card_is_found_as_people_write_it(text, name):
    assert find_card(text).name == name


def test_a_size_as_sold_offers_less_and_one_in_gib_is_exact():
    assert (find_card("16GB").gib, find_card("16 GiB").gib) == (find_card("T4").gib, 16)
    assert find_card("20").gib < 20 * 1e9 / 2**30


@pytest.mark.parametrize("text", ["", "H1000", "0GB", "-4", "nan", "7900", "V100"])
def test_what_is_neither_a_card_nor_a_size_is_refused(text):
    with pytest.raises(BadInput, match="--gpu"):
        find_card(text)
