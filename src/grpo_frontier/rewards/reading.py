"""Reading an answer's whole span as one value."""

import re
from collections.abc import Callable
from fractions import Fraction

from grpo_frontier.rewards.answers import Span, find_answer, stated_answer
from grpo_frontier.rewards.numerals import outline
from grpo_frontier.rewards.statements import is_linked, is_operand, only_describes
from grpo_frontier.rewards.units import Value

Outliner = Callable[[str], tuple[str, list[Value]]]  # text with each value as `#`, and the values

_LONGEST = 2000  # characters of a span that are read
# The end of a sentence that only says how its value came about: "# apples because he had #".
_REASON = re.compile(
    r"(?: ?(?!and|so)[\w%]++){0,3}"  # its label
    r"(?:,? (?:because|since|(?!.*=)(?:after|when|to|by \w+ing)) [^,]*| \([^()]*\)[\w .!]*)"
)
_PREPOSITION = re.compile(r"(?i)(?:(?<!#),|\b(?:in|for|at|with|after|into)) \Z")  # "done in #"
# Working that is all there, and so can be checked: "So # + # = ".
_ARITHMETIC = re.compile(r"(?i)(?:\A|[\n=:]|\b(?:is|so|are)) ?(#(?: ?[-+×*/÷] ?#)*) ?[=≈] ?\Z")
# The same words once more, with another value: "It is #. It is #", "#, #", "x = #, y = #".
_REPEATED = re.compile(
    r"(?i)(?:\A|\n|#,) ?(?:([^#\n]{0,30}?) ?#[ .,;\n]+(?:and )?\1|\w ?= ?#(?:,|;| and)+ \w ?=) ?\Z"
)
_THAT_IS = re.compile(r"[ ,]{0,3}(?:\(?(?:\bor|[=≈]|that is)|\()[ ,]{0,3}\Z")  # "# hours, or #"
# A second word or expression looks like any remark, so a remark must begin as ", the capital" does.
_SECOND_WORD = re.compile(
    r" ?(?:/|and (?!we)|(?:\w+ )?[A-Z]\w*\W*(?:\n|\Z))"
    r"|[^,;(\n]*[,;(](?! ?(?:\n|(?:the|an?|and we|so|as|because|since|which|where|for|in)\b))"
)
_FIRST_NAME = re.compile(r"[A-Z]\w*(?<!ly)(?:,| and| to) \Z")  # "Lyon, " but not "Finally, "
_PROSE = re.compile(r"(?:(?<!\S)[^\W\d_]{2,20} \S{0,20}? ?){5}")  # five words, as no formula has


def read_value(span: Span, outliner: Outliner = outline) -> Value | None:
    """The one value that a span states. In prose, that is in the last sentence that has any."""
    stated = stated_answer(span)
    return (stated and _read(stated, outliner)) or _read(span, outliner)


def reference_number(text: str) -> Value | None:
    """A worked solution does not hedge, so whatever its wording, its last number may count."""
    if re.fullmatch(r"\s*\([^()]*\)\s*", text):  # accountants write −7 as (7)
        return None
    span = find_answer(text)
    if (found := read_value(span)) or span.mark or "\\" in text or not _PROSE.search(span.text):
        return found
    return next((last for last in outline(span.text)[1][-1:] if last.value is not None), None)


def stands_alone(span: Span) -> bool:
    """Whether the text around an answer of any kind neither changes it nor offers another."""
    rest, (one, *_) = outline(f"1 {span.after[:800]}")
    if one.value != 1:  # "million" or "/2" follows
        return False
    if outline(span.text)[0].strip() == "#":
        return _read(span, outline) is not None
    lead = outline(span.before[-200:])[0]
    is_second = span.text.istitle() and _FIRST_NAME.search(lead) and not is_linked(lead)
    is_listed = is_second or _SECOND_WORD.match(rest, 1)
    return not is_listed and not is_operand(lead) and only_describes(rest[1:])


def _read(span: Span, outliner: Outliner) -> Value | None:
    text = span.text.strip()[:_LONGEST] if span.mark == "stated" else span.text.strip()[-_LONGEST:]
    inside, values = outliner(text)
    if not values or inside == "#!":  # a factorial, where "It is 9!" is only glad
        return None
    index = _stated_index(inside, values, after_answer=span.mark == "stated")
    # What surrounds a mark counts too, as in "-\boxed{9}" and "\boxed{9} million".
    outer, earlier = outliner(span.before[-200:])
    whole, values = outliner(f"{text} {span.after[:800]}") if span.after else (inside, values)
    if index is None or index >= len(values) or (found := values[index]).value is None:
        return None
    gaps = whole.split("#")
    lead, earlier = "#".join(gaps[: index + 1]), earlier + values[:index]
    follows = all(_follows(found, earlier, one[-200:]) for one in {lead, outer + lead})
    rest = _without_restatements(found, values[index + 1 :], gaps[index + 1 :])
    return found if follows and only_describes(rest) else None


def _stated_index(text: str, values: list[Value], after_answer: bool) -> int | None:
    """In the last sentence that has values, the last one that a link leads to, reasons apart."""
    gaps, found = text.split("#"), None
    if after_answer:  # "Answer:" gives its first value, unless working begins: "First, x = #"
        return 0 if is_linked(gaps[0]) and not re.search(r"\n|\w{2}.*=", gaps[0]) else None
    first = text.count("#", 0, text.rfind("\n", 0, text.rfind("#")) + 1)
    for index in range(first, len(values))[-50:]:
        lead, tail = "#".join(gaps[: index + 1]), "#".join(gaps[index + 1 :]).partition("\n")[0]
        has_label = bool(values[index].unit or re.match(r" ?[^\W\d]", tail))
        if is_linked(lead, has_label):
            found = index
            if _REASON.fullmatch(tail[:200]):
                break
    # "It is done in 9 days" states 9, but "She earns $3 in 9 days" does not.
    return index if found is None and has_label and _PREPOSITION.search(lead[-10:]) else found


def _follows(found: Value, earlier: list[Value], lead: str) -> bool:
    """Whether the value agrees with the arithmetic before it, and is no second guess."""
    if (sums := _ARITHMETIC.search(lead)) and isinstance(found.value, Fraction):
        return _is_result(found, ["+", *re.findall(r"[-+×*/÷]", sums[1])], earlier)
    if re.search(r"[-+×*/÷] ?#,? or ?\Z", lead) or ("#" in lead and earlier[-1].is_said_by(found)):
        return not is_operand(re.sub(r"\bor\b", "is", lead))  # "3 × 3, or 9"
    return not is_operand(lead) and not _REPEATED.search(lead)


def _is_result(found: Value, signs: list[str], earlier: list[Value]) -> bool:
    """Whether the last values, each after its sign, come to the one found, but for rounding."""
    terms: list[Fraction] = []
    for sign, (value, _) in zip(signs, earlier[-len(signs) :], strict=True):
        if not isinstance(value, Fraction) or (sign in "/÷" and not value):
            return False
        if sign in "+-":
            terms.append(value if sign == "+" else -value)
        else:
            terms[-1] *= value if sign in "×*" else 1 / value
    # "1/2 = 50%" and "2 + 3 = 5 million" leave the scale out of the working.
    scales = (1, 100) if {"%", "¢"} & set(found.unit) else (1, 10**6, 10**9)
    return any(abs(sum(terms) * one - found.value) * found.value.denominator < 1 for one in scales)


def _without_restatements(found: Value, values: list[Value], gaps: list[str]) -> str:
    """The outline after the value, less those that say it again: "9 hours, or 540 minutes"."""
    rest = gaps[0]
    for other, gap in zip(values[:20], gaps[1:], strict=False):
        if (joiner := _THAT_IS.search(rest[-20:])) and found.is_said_by(other):
            rest = f"{rest.removesuffix(joiner[0])}, said again{gap}"
        elif other.value == found.value and ("\n" in rest or rest.endswith("not ")):
            rest += f"the same value{gap}"
        else:
            rest += f"#{gap}"
    return rest
