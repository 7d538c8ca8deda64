"""Common GPUs: the memory that each really offers, its compute capability, and its rates."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from grpo_frontier.errors import BadInput
from grpo_frontier.spec.fields import suggest

CONTEXT_GIB = 1.3  # the most that CUDA takes outside torch's allocator
# By the size that a card is sold as, the GiB that the smallest common one offers.
OFFERED_GIB = {8: 7.6, 12: 11.6, 16: 14.5, 24: 21.9, 32: 31.3, 40: 39.3, 48: 44.3, 80: 79.1}
_LEAST_SHARE = 0.9  # that a card offers of the size that it is sold as
AMPERE = (8, 0)  # the first compute capability with bfloat16 and flash attention


class Rates(NamedTuple):
    """As the maker publishes them."""

    half_tflops: float  # dense 16-bit products that are summed in float32
    float32_tflops: float
    memory_gb_s: float
    link_gb_s: float = 32  # PCIe, in one direction


@dataclass(frozen=True)
class Card:
    gib: float  # the "total capacity" of torch's out-of-memory message
    capability: tuple[int, int] = AMPERE
    name: str = "GPU"
    rates: Rates | None = None

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= AMPERE


CARDS = (
    Card(14.5, (7, 5), "T4", Rates(65, 8.1, 320, 16)),
    Card(15.7, (7, 0), "V100-16GB", Rates(112, 14, 900, 16)),
    Card(31.7, (7, 0), "V100-32GB", Rates(112, 14, 900, 16)),
    Card(11.6, (8, 6), "RTX 3060", Rates(25, 12.7, 360)),
    Card(23.5, (8, 6), "RTX 3090", Rates(71, 35.6, 936)),
    Card(7.6, (8, 9), "RTX 4060", Rates(30, 15.1, 272, 16)),
    Card(11.6, (8, 9), "RTX 4070", Rates(58, 29.1, 504)),
    Card(15.5, (8, 9), "RTX 4080", Rates(97, 48.7, 717)),
    Card(23.5, (8, 9), "RTX 4090", Rates(165, 82.6, 1008)),
    Card(15.4, (12, 0), "RTX 5080", Rates(112, 56.3, 960, 64)),
    Card(31.3, (12, 0), "RTX 5090", Rates(209, 104.8, 1792, 64)),
    Card(47.4, (8, 6), "RTX A6000", Rates(155, 38.7, 768)),
    Card(21.9, (8, 6), "A10", Rates(125, 31.2, 600)),
    Card(21.9, (8, 6), "A10G", Rates(70, 31.5, 600)),
    Card(44.3, (8, 6), "A40", Rates(150, 37.4, 696)),
    Card(21.9, (8, 9), "L4", Rates(121, 30.3, 300)),
    Card(44.3, (8, 9), "L40S", Rates(362, 91.6, 864)),
    Card(39.3, (8, 0), "A100-40GB", Rates(312, 19.5, 1555)),
    Card(79.1, (8, 0), "A100-80GB", Rates(312, 19.5, 1935)),
    Card(79.1, (9, 0), "H100", Rates(989, 67, 3350, 64)),
    Card(139.7, (9, 0), "H200", Rates(989, 67, 4800, 64)),
    Card(178.3, (10, 0), "B200", Rates(2250, 75, 7700, 64)),
)
# Any other card is timed as the one of these that is nearest in size.
_TYPICAL = ("RTX 4060", "RTX 4070", "RTX 4080", "RTX 4090", "RTX 5090", "A100-40GB", "A40", "H100")


def timed_as(card: Card) -> Card:
    """A card whose rates are known."""
    with suppress(BadInput):
        if (named := card if card.rates else find_card(card.name)).rates:
            return named
    typical = (known for known in CARDS if known.name in _TYPICAL)
    return min(typical, key=lambda known: abs(known.gib - card.gib))


def find_card(text: str) -> Card:
    """By name; by the size that it is sold as, 24GB; or by the memory that it offers, 21.9GiB."""
    by_name = {_plain(card.name): card for card in CARDS}
    name = re.sub(r"(?i)\b(sxm\d?|pcie|hbm\d\w?)\b", " ", text)
    if card := by_name.get(_plain(name)):
        return card
    if sized := re.fullmatch(r"(?i)(.*\w)[\W_]+(\d+) ?GB\W*", name):  # as in H100 80GB
        card = by_name.get(_plain(sized[1]))
        if card and _LEAST_SHARE <= card.gib / int(sized[2]) <= 1:
            return card
    if sizes := [card.name for key, card in by_name.items() if _is_sized(key, _plain(name))]:
        raise BadInput(f"--gpu {text} comes in several sizes. Name one: {' or '.join(sizes)}.")
    size = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(gib|mib|gb|g|)", text.strip().lower())
    if not size:
        raise BadInput(
            f"--gpu {text} is not a card that is known here. "
            f"{suggest(text, [card.name for card in CARDS])} Or give its size, as in --gpu 24GB."
        )
    number, is_exact = float(size[1]) / (1024 if size[2] == "mib" else 1), size[2].endswith("ib")
    offered = number if is_exact else _offered(number)
    if offered <= CONTEXT_GIB:
        raise BadInput(
            f"--gpu {text} leaves no memory beside CUDA's own {CONTEXT_GIB:g} GiB. Give the card's "
            "size in GB, or its name: --gpu 24GB, --gpu 'RTX 4090'."
        )
    if number > 1000 and not size[2]:
        raise BadInput(f"--gpu {text} is neither a known card nor a size. Write a size as 24GB.")
    return Card(round(offered, 2), name=f"{number:g} {'GiB' if is_exact else 'GB'} GPU")


def budget_for(offered_gib: float) -> float:
    """The `budget.device_gib` that stands for a card which offers that much."""
    return math.floor(round(10 * (offered_gib - CONTEXT_GIB), 6)) / 10


def _offered(sold_as: float) -> float:
    """The share of the next smaller common size, and never more than the next larger one."""
    below = max((size for size in OFFERED_GIB if size <= sold_as), default=min(OFFERED_GIB))
    larger = (offered for size, offered in OFFERED_GIB.items() if size >= sold_as)
    return min([sold_as * OFFERED_GIB[below] / below, *larger])


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|gb|[\W_]", "", name.lower())


def _is_sized(key: str, given: str) -> bool:
    return len(given) == 4 and key.startswith(given) and key[4:].isdecimal()
