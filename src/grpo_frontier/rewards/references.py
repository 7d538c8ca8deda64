"""The texts that a row's answer stands for, however a table or a float has spelt it."""

import ast
import math
import re
import struct
import warnings
from decimal import Decimal
from typing import Any

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_ITEM = re.compile(rf"{_QUOTED}|-?\d[\d.]*(?:e[-+]?\d+)?")
# As JSON and Python write a list, and as NumPy does, with no commas.
_LIST = re.compile(rf"\[\s*(?:(?>{_ITEM.pattern})(?:\s*,\s*|\s+|(?=\])))+\]")
_FLOAT = re.compile(r"-?\d+(?:\.\d+)?(?:e-\d+)?")


def accepted(answer: Any) -> list[str]:
    """Any of these is right. The first is what a model would write."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, str) and (items := listed(answer)):
        # Several bare numbers, as in [0, 1], are more often an interval or a vector.
        answer = items if len(items) == 1 or re.search(_QUOTED, answer) else answer
    if isinstance(answer, list | tuple):
        return [text for item in answer for text in _spellings(item)]
    return _spellings(answer)


def listed(cell: str) -> list[str] | None:
    """The items of a list that a table holds as text."""
    if not _LIST.fullmatch(cell := cell.strip()):
        return None
    try:
        return [_unquoted(item) if item[0] in "'\"" else item for item in _ITEM.findall(cell)]
    except (SyntaxError, ValueError):
        return None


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


def _unquoted(item: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
        text: str = ast.literal_eval(item.replace("\\/", "/"))
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON's pairs of escapes
