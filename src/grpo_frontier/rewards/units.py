"""A value with the unit that follows it, and whether two units are the same."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

Unit = tuple[str, ...]

_SPELLINGS = (
    "mm/millimeter cm/centimeter m/meter km/kilometer inch/in/inche ft/foot/feet yd/yard mi/mile "
    "mg/milligram g/gram kg/kilogram lb/pound/£/gbp oz/ounce ml/milliliter l/liter gal/gallon "
    "ms/millisecond s/sec/second min/minute h/hr/hour day week month yr/year am pm $/dollar/usd/us "
    "¢/cent €/euro/eur %/percent °/degree/deg rad/radian c/celsius f/fahrenheit k/kelvin j/joule "
    "n/newton w/watt v/volt square/sq cubic/cu inverse"
)
_MEASURES = {name: same.split("/")[0] for same in _SPELLINGS.split() for name in same.split("/")}
_RESPELT = {"mph": "mi/h", "kph": "km/h", "per cent": "%", "metre": "meter", "litre": "liter"}
_END = re.compile(
    r"[,;:()\n]|\b(?:in(?= (?!square|cubic)\w)|for|on|of|at|to|or|and|is|are|each|left|more)\b"
)


class Value(NamedTuple):
    value: Any  # a Fraction, a set of letters, or None for 1/0 and what is too long to convert
    unit: Unit = ()

    def is_said_by(self, other: "Value") -> bool:
        """Whether that is this value, or it rounded, as a percentage or in another measure."""
        if not isinstance(self.value, Fraction):
            return self == other
        value = self.value * Fraction(100) ** (("%" in other.unit) - ("%" in self.unit))
        rounded = {round(value, places) for places in range("%" not in other.unit, 10)}
        are_measures = all(unit and unit[0] in _MEASURES for unit in (self.unit, other.unit))
        converts = are_measures and not same_unit(self.unit, other.unit)
        return converts or other.value in {self.value, value, *rounded}


def unit_of(label: str) -> Unit:
    """`km/h` and `kilometres per hour` are both ("km", "h"), and `apples left` is ("apple",)."""
    label = re.sub("|".join(_RESPELT), lambda match: _RESPELT[match[0]], label[:80].lower())
    label = re.sub(r"(?:°|degrees?) ?(?=[cf]\b|cel|fah)|\b(?:per|an?)\b|(?<=us)\$", " ", label)
    words = re.findall(r"[^\W\d_]+|[$¢€£¥₹%°]", _END.split(label)[0])
    singular = (word if word in _MEASURES else word.removesuffix("s") for word in words)
    return tuple(_MEASURES.get(word, word) for word in singular)


def same_unit(one: Unit, other: Unit) -> bool:
    """A value without a unit may have any."""
    ours, theirs = (sorted(word for word in unit if word in _MEASURES) for unit in (one, other))
    return not one or not other or (ours == theirs and (one[0] in other or other[0] in one))
