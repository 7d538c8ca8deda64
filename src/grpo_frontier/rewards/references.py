"""The texts that a row's answer stands for, however a table or a float has spelt it."""

import math
import re
import struct
from decimal import Decimal
from typing import Any

from grpo_frontier.rewards.cells import structured

_FLOAT = re.compile(r"-?\d+(?:\.\d+)?(?:e-\d+)?")
_ONE_NUMBER = re.compile(r"\[\s*(-?\d[\d.]*(?:e[-+]?\d+)?)\s*\]")


def accepted(answer: Any) -> list[str]:
    """Any of these is right. The first is what a model would write."""
    items = structured(answer)
    if isinstance(answer, str) and not _lists_answers(items):
        # One number in brackets keeps its spelling, so that [007] is 007.
        items = alone[1] if (alone := _ONE_NUMBER.fullmatch(answer.strip())) else answer
    items = items if isinstance(items, list | tuple) else [items]
    return [text for item in items for text in _spellings(item)]


def _lists_answers(cell: Any) -> bool:
    """Several bare numbers, as in [0, 1], are more often one interval or vector."""
    kinds = set(map(type, cell)) if isinstance(cell, list) else set()
    return str in kinds and kinds <= {str, int, float}


def float_spellings(value: float) -> list[str]:
    """Without an exponent. A float32's 0.1 reaches Python as 0.10000000149011612: it has both."""
    texts = [repr(value)]
    narrow = _as_float32(value) if abs(value) < 1e38 else 0.0
    # pandas and `datasets` write JSON to ten places, which makes that 0.1000000015.
    if narrow and value in (narrow, round(narrow, 10)):
        # A whole number such as 2^40 fits a float32 by nature, and a rounded one may by chance.
        for digits in range(1, 6 if value.is_integer() else 9 if value == narrow else 7):
            if _as_float32(float(short := f"{value:.{digits}g}")) == narrow:
                texts.insert(0, short)
                break
    return list(dict.fromkeys(f"{Decimal(text).normalize():f}" for text in texts))


def _spellings(item: Any) -> list[str]:
    if item is None or item != item:
        return []
    text = str(item)
    if isinstance(item, float) and math.isfinite(item):
        return list(dict.fromkeys([*float_spellings(item), text]))
    if _FLOAT.fullmatch(text) and repr(value := float(text)) == text and not value.is_integer():
        return _spellings(value)  # a float that was written to a file
    return [text]


def _as_float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
