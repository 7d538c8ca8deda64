"""The ways to write one number, and its exact value."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction

_MOST_DIGITS = 1000  # converting digits takes quadratic time
_LARGEST_EXPONENT = 9999

# Between groups of three digits: a comma, its LaTeX spellings, an apostrophe or a narrow space.
_GROUP = r"(?:,\\!|\{,\}|\\,|[,'’\u00a0\u2009\u202f])"
_SPACE = r"(?:[ ~\u00a0\u2009\u202f]|\\[,;! ]){0,3}"
_CURRENCY = r"(?:\\?[$€£¥₹][ ]?)?"
_TIMES = rf"{_SPACE}(?:\\times|\\cdot|[x×*·⋅]){_SPACE}"
_POWER_OF_TEN = (
    r"10[ ]?(?:\^|\*\*)[ ]?(?:\{[ ]?[-−+]?\d+[ ]?\}|\([-−+]?\d+\)|[-−+]?\d+(?!\.?\d))(?!\^)"
)
_DIGITS = (
    rf"(?:{_POWER_OF_TEN}|"
    rf"(?:(?:\d{{1,3}}(?:{_GROUP}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)"
    rf"(?:\.?[eE][-−+]?\d+|{_TIMES}{_POWER_OF_TEN})?)"
)
_NUMERAL = re.compile(
    rf"""
    (?P<unit_power>\^\{{?-?\d+)  # as in m^2: matched to be passed over
    | (?P<minus>(?<![A-Za-z0-9)\]}}%-])[-−–])? {_CURRENCY}
      (?P<root>(?:\\sqrt|√)[{{(]?)?
      (?: (?P<whole>\d{{1,9}}{_SPACE})?
          \\[dt]?frac[ ]?(?P<top>\{{[ ]?-?{_DIGITS}[ ]?\}}|\d)
                     [ ]?(?P<bottom>\{{[ ]?-?{_DIGITS}[ ]?\}}|\d)
        | (?:(?P<mixed>\d{{1,9}})[ ](?=\d{{1,2}}/\d))?
          (?P<plain>{_DIGITS}) (?:/(?P<over>{_DIGITS}))? )
      (?P<factor>\^\{{?-?\d+ | [ ]?(?:\\pi(?![a-z])|π))?
    """,
    re.VERBOSE,
)
_SCIENTIFIC = re.compile(rf"(.*?)(?:\.?[eE]|(?:{_TIMES})?10[ ]?(?:\^|\*\*))(.*)")
_PERCENT = re.compile(rf"{_SPACE}(?:\\text\{{ ?)?(?:\\?[%％]|per ?cent\b)")
_SUPERSCRIPTS = re.compile("[⁻⁺]?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile(r"(?:(?<=\d) ?)?[¼-¾⅐-⅞]")


@dataclass(frozen=True)
class Numeral:
    start: int
    end: int
    value: Fraction | None  # None for 2^10, 4π, 1/0 and what is too long to convert
    percent: bool


def in_ascii(text: str) -> str:
    """`10⁻³` as `10^{-3}`, and `2½` as `2 1/2`."""

    def plain(match: re.Match[str]) -> str:
        text = unicodedata.normalize("NFKC", match[0].strip())
        return text.replace("−", "-").replace("⁄", "/")

    def fraction(match: re.Match[str]) -> str:
        return (" " if match.string[match.start() - 1 : match.start()].isdigit() else "") + plain(
            match
        )

    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{plain(match)}}}", text)
    return _VULGAR_FRACTION.sub(fraction, text)


def numerals(text: str, last: int) -> list[Numeral]:
    """The `last` last numbers of a text that `in_ascii` gave."""
    found = [match for match in _NUMERAL.finditer(text) if not match["unit_power"]]
    return [
        Numeral(*match.span(), _value(match), bool(_PERCENT.match(text, match.end())))
        for match in found[-last:]
    ]


def same_value(given: Fraction, wanted: Fraction) -> bool:
    """Exactly, unless `wanted` has more digits than a float keeps, as 0.1 + 0.2 and 1/3 have."""
    if given.denominator == wanted.denominator == 1 or is_short_decimal(wanted):
        return given == wanted
    return abs(given - wanted) <= abs(wanted) / 10**14


def is_short_decimal(value: Fraction) -> bool:
    return Fraction(Context(prec=14).divide(value.numerator, value.denominator)) == value


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MOST_DIGITS or match["root"] or match["factor"]:
        return None
    top = _exact(match["top"] or match["plain"])
    bottom = _exact(match["bottom"] or match["over"] or "1")
    if top is None or not bottom:
        return None
    value = top / bottom + int(re.sub(r"\D", "", match["whole"] or match["mixed"] or "0"))
    return -value if match["minus"] else value


def _exact(digits: str) -> Fraction | None:
    digits = re.sub(_GROUP, "", digits).strip("{ }").replace("−", "-")
    if not (parts := _SCIENTIFIC.fullmatch(digits)):
        return Fraction(Decimal(digits))
    mantissa = parts[1] + "1" if parts[1] in ("", "-") else parts[1]
    exponent = int(parts[2].strip("{( )}"))
    if abs(exponent) > _LARGEST_EXPONENT:
        return None
    return Fraction(Decimal(mantissa)) * Fraction(10) ** exponent
