"""The ways to write a number, and text as an outline in which each number is `#`."""

import functools
import re
import unicodedata
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from grpo_frontier.rewards.units import Value, unit_of

_MOST_DIGITS = 1000  # converting digits takes quadratic time
_LARGEST_EXPONENT = 9999

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "grand": 1000, "k": 1000, "lakh": 10**5}
_SCALES |= {"million": 10**6, "mil": 10**6, "mn": 10**6, "m": 10**6, "crore": 10**7, "ten": 10}
_SCALES |= {"billion": 10**9, "bn": 10**9, "b": 10**9, "trillion": 10**12, "quadrillion": 10**15}
_SCALES |= {"万": 10**4, "亿": 10**8}
_SCALE = rf"(?i:tenths?|(?:{'|'.join(n for n in _SCALES if n[1:] and n != 'ten')})(?:th)?s?)\b"
_CURRENCY = r"(?:[$€£¥₹]|\b(?:US\$|USD|EUR|GBP|Rs\.?))"
_DECIMAL = r"(?:10\^[-+]?\d+(?![.^]\d)|(?:\d+(?:\.\d+)?|(?<![\w.)])\.\d+)(?:\.?[eE][-+]?\d+)?)"
_NUMERAL = re.compile(
    rf"""(?P<sign>(?<![A-Za-z\d)%-])[-+]|\b(?i:negative|minus)[ ])?
    (?:(?P<currency>{_CURRENCY})[ ]?(?P<late_sign>-)?)? (?<![A-Za-z_\d])
    (?:(?P<whole>\d{{1,9}})[ ](?=\d{{1,2}}/\d))?
    (?P<top>{_DECIMAL}) (?:[ ]?[×*][ ]?(?P<power>10\^[-+]?\d+(?![.^]\d)))?
    (?:[ ]?/[ ]?(?P<bottom>-?{_DECIMAL}))?
    (?P<scale>(?:[ -]?{_SCALE}|[kKMB]\b|[万亿]|(?(currency)[mb]\b|(?!))){{0,3}})""",
    re.VERBOSE,
)
_FONT = re.compile(r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf)|mbox)\s?\{([^{}]*)\}")
_ARGUMENT = r"(?:\{ ?(-?[\d.]+|10\^-?\d+|[a-z]{1,3}) ?\}|(\d))"
_THOUSANDS = r"(?:(?:,\d\d){1,3},\d{3}|(?:(?:,\\!|\{,\}|\\[,; ]|[,' ~])\d{3})+)"
_POWERS = {"2": " square", "3": " cubic"}
_SIGNS = {"\\div": "÷", "\\approx": "≈", "\\pmod": " for ", "–": "-"}
_RESPELLINGS: list[tuple[re.Pattern[str], Any]] = [  # in this order
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*>>|</?[a-z]+>|<\|\w+\|>|\\(?:begin|end|color)\{\w+\*?\}", ""),
        (r"(?<![\\\d])\$\$?(?!\s)([^$\n]{1,200})(?<![\s\\])\$\$?(?!\d)|\$\$", r" \1 "),
        (r"’", "'"),
        (rf"(?<![\d.])(?<!\d,)\d{{1,3}}{_THOUSANDS}(?!\d)", lambda n: re.sub(r"\D", "", n[0])),
        (r"(?<=\d)\{,\}", "."),  # 2{,}5
        (r"(?<=Answer) [-–] ", ": "),  # "Answer - 9"
        (r"\^\{?\\circ\}?|\\degree", "°"),  # 90^\circ
        (r"(?<=\d)\*\*(?=[-(]?\d)| ?\^ ?", "^"),  # 10**3
        (r"\^[{(] ?([-+]?\d+) ?[})]", r"^\1"),  # 10^{3}
        (r"(?<=\d)(?=\\[dt]?frac)", " "),  # 2\frac12
        (rf"\\[dt]?frac ?{_ARGUMENT} ?{_ARGUMENT}", r"\1\2/\3\4"),  # \frac{3}{4}
        (r"(?<=[A-Za-z])\^(2|3|-[123])(?!\d)", lambda n: _POWERS.get(n[1], " inverse")),
        (r"\^ ?(?=st|nd|rd|th)|\\(?:mu|Omega)\b|(?<=[A-Za-z]) ?_\{?\d{1,3}\}?|\\(?=[$%])", ""),
        (r"\\times|\\cdot(?!s)|[·⋅]|(?<=\d) ?x ?(?=\d)", "×"),  # "3 x 4"
        (r"\\(?:div|approx|pmod)\b|–", lambda sign: _SIGNS[sign[0]]),
        (r"\\(?:\w*ightarrow|implies|therefore|to|equiv)\b|[-=]>|→", "="),  # "2x = 6 => 3"
        (r"(?<![A-Za-z\\])(?i:([ap])\.? ?m)\b\.?", lambda time: f"{time[1].lower()}m"),
        (r"(?<![\w*)])\*([^*\s][^*\n]{0,40}(?<! ))\*(?![\w*(])", r"\1"),  # italics
        (r"^ {0,8}(?:[-*>] (?![$\d])|•|\d{1,2}[.)] (?=.*\n+ {0,8}\d{1,2}[.)] ))", ""),  # a list
        (r"\\(?:left|right|displaystyle|q?quad|bold\w*|bf|rm|underline|[lL]arge|boxed)\b", " "),
        (r'\\(?:text|math)[a-z]*|\\[][(),;:! \\]|\*\*|__|\$(?! ?-?\.?\d)|[#&~`{}"“”\t\r]', " "),
        (r"(?<= ) ++| ++(?=[.,!?](?![\d=]))", ""),  # spare spaces, as in "9 ."
        (r"(?:(?<=[.!?]) (?![a-z])|(?<=\d[.!?]) |(?<=。)| ?\n)[ \n]*", "\n"),  # a sentence's end
    )
]


def without_fonts(text: str) -> str:
    r"""`\text{Lyon}` as `Lyon`."""
    return _FONT.sub(r"\1", _FONT.sub(r"\1", text))


def in_ascii(text: str) -> str:
    """`10⁻³` as `10^{-3}`, and `2½` as `2 1/2`."""
    text = re.sub("[⁻⁺]?[⁰¹²³⁴-⁹]+", r"^{\g<0>}", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
    return unicodedata.normalize("NFKC", text).replace("−", "-").replace("⁄", "/")


@functools.lru_cache(maxsize=256)  # a group shares its answer, and a span is read several times
def plain(text: str) -> str:
    """Without typesetting and separators of thousands, and with a line for each sentence."""
    text = without_fonts(in_ascii(text).replace("\\text", " \\text"))
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def outline(text: str) -> tuple[str, list[Value]]:
    """Plain text with each number as `#`, and the numbers."""
    found = list(_NUMERAL.finditer(text := plain(text)))
    text = _NUMERAL.sub("#", text)
    labels = zip(found, text.split("#")[1:], strict=True)
    return text, [Value(_value(n[0]), unit_of(n["currency"] or label)) for n, label in labels]


def same_value(given: Fraction, wanted: Fraction) -> bool:
    """Exactly, unless `wanted` has more digits than a float keeps, as 0.1 + 0.2 and 1/3 have."""
    if given.denominator == wanted.denominator == 1 or is_short_decimal(wanted):
        return given == wanted
    return abs(given - wanted) <= abs(wanted) / 10**14


def is_short_decimal(value: Fraction) -> bool:
    return Fraction(Context(prec=14).divide(value.numerator, value.denominator)) == value


@functools.lru_cache(maxsize=1024)  # 1e9999 is slow to convert
def _value(text: str) -> Fraction | None:
    if len(text) > _MOST_DIGITS or not (numeral := _NUMERAL.fullmatch(text)):
        return None
    parts = [(numeral[n] or "1").lower().replace("10^", "1e") for n in ("top", "power", "bottom")]
    if any(abs(int(part.partition("e")[2] or 0)) > _LARGEST_EXPONENT for part in parts):
        return None
    top, power, bottom = (Fraction(Decimal(part)) for part in parts)
    if not bottom:
        return None
    value = top * power / bottom + int(numeral["whole"] or 0)
    for name, th in re.findall(r"(\w+?)(th)?s?\b", numeral["scale"].lower()):
        value *= Fraction(_SCALES.get(name, 0)) ** (-1 if th else 1)
    return -value if numeral["sign"] not in (None, "+") or numeral["late_sign"] else value
